import type { ComponentChildren } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import type { Loaded } from "../api";
import { NONE, absolute, relative } from "../format";
import { href } from "../router";
import { Store } from "../store";
import { Icon, type IconName } from "./icon";
import { complain } from "./toast";

interface Parent {
  children?: ComponentChildren;
}

export function useTitle(title: string) {
  useEffect(() => void (document.title = `${title} · Limpet`), [title]);
}

export function Page(props: Parent & { title: string; about?: ComponentChildren; actions?: ComponentChildren }) {
  useTitle(props.title);
  return (
    <div class="page">
      <header>
        <div>
          <h1>{props.title}</h1>
          {props.about && <div class="about">{props.about}</div>}
        </div>
        <div class="buttons">{props.actions}</div>
      </header>
      {props.children}
    </div>
  );
}

export const Card = (props: Parent & { title: string; about?: ComponentChildren; actions?: ComponentChildren }) => (
  <section class="card" aria-label={props.title}>
    <header>
      <div>
        <h2>{props.title}</h2>
        {props.about && <p class="about">{props.about}</p>}
      </div>
      {props.actions && <div class="buttons">{props.actions}</div>}
    </header>
    {props.children}
  </section>
);

export const Empty = ({ title, children }: Parent & { title: string }) => (
  <div class="empty">
    <h2>{title}</h2>
    {children}
  </div>
);

export const Notice = ({ tone = "warn", children }: Parent & { tone?: "good" | "warn" | "bad" }) => (
  <div class={`notice ${tone}`} role={tone === "bad" ? "alert" : "status"}>
    {children}
  </div>
);

export const Loading = () => (
  <p class="loading" role="status">
    Loading…
  </p>
);

/** Shows what has been read so far, and why the last attempt failed. */
export function Await<T>({ for: loaded, children }: { for: Loaded<T>; children: (data: T) => ComponentChildren }) {
  return (
    <>
      {loaded.error && (
        <Notice tone="bad">
          <span>{loaded.error}</span>
          <button onClick={loaded.reload}>Try again</button>
        </Notice>
      )}
      {loaded.data === undefined ? !loaded.error && <Loading /> : children(loaded.data)}
    </>
  );
}

interface ButtonProps extends Parent {
  run: () => unknown;
  class?: string;
  icon?: IconName;
  label?: string;
  disabled?: boolean;
}

/** Ignores clicks while `run` is at work, and reports its failure. */
export function Button({ run, icon, label, children, ...button }: ButtonProps) {
  const [busy, setBusy] = useState(false);
  const click = async () => {
    setBusy(true);
    try {
      await run();
    } catch (error) {
      complain(error);
    }
    setBusy(false);
  };
  return (
    <button
      type="button"
      aria-busy={busy}
      aria-label={label}
      title={label}
      onClick={() => busy || void click()}
      {...button}
    >
      {icon && <Icon name={icon} />}
      {children}
    </button>
  );
}

const TONES = {
  good: "online running ok active updated current committed done accepted",
  warn: "held pending unreachable queued unknown degraded updating requested maintenance clone",
  bad: "disabled crashed failed revoked stopped no-quorum split",
};

export function Status({ of, count }: { of: string; count?: number }) {
  const tone = Object.entries(TONES).find(([, states]) => states.split(" ").includes(of))?.[0];
  return <span class={`status ${tone ?? ""}`}>{count ? `${count.toLocaleString()} ${of}` : of}</span>;
}

export const Tags = ({ tags }: { tags: string[] }) => (
  <>
    {tags.map((tag) => (
      <a key={tag} class="tag" href={href("nodes", { tag })}>
        {tag}
      </a>
    ))}
  </>
);

const clock = new Store(null);
setInterval(() => clock.set(null), 10_000);

export function Time({ at, otherwise = NONE }: { at: string | number | null | undefined; otherwise?: string }) {
  clock.use();
  return at == null ? <>{otherwise}</> : <time title={absolute(at)}>{relative(at)}</time>;
}

/** Leaves out the facts that are not known. */
export const Facts = ({ facts }: { facts: Record<string, ComponentChildren> }) => (
  <dl class="facts">
    {Object.entries(facts)
      .filter(([, value]) => value != null && value !== "" && value !== false)
      .map(([name, value]) => (
        <div key={name}>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </div>
      ))}
  </dl>
);

export function Copyable({ text, label }: { text: string; label: string }) {
  const code = useRef<HTMLElement>(null);
  const [copied, setCopied] = useState<string>();
  const copy = async () => {
    if (code.current) getSelection()?.selectAllChildren(code.current);
    if (!isSecureContext)
      throw new Error("Browsers allow copying only over HTTPS. The text is selected: press Ctrl+C.");
    await navigator.clipboard.writeText(text);
    setCopied(text);
  };
  return (
    <div class="copyable" role="group" aria-label={label}>
      <code ref={code}>{text}</code>
      <Button run={copy}>{copied === text ? "Copied" : "Copy"}</Button>
    </div>
  );
}

export const Tabs = ({ tabs, current }: { tabs: [path: string, label: string][]; current: string }) => (
  <nav class="tabs" aria-label="Sections">
    {tabs.map(([path, label]) => (
      <a key={path} href={href(path)} aria-current={path === current ? "page" : undefined}>
        {label}
      </a>
    ))}
  </nav>
);
