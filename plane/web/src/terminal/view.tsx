import type { ComponentChildren } from "preact";
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { sentence } from "../format";
import { Store } from "../store";
import { Button, Notice } from "../ui/parts";
import { Attachment, type View } from "./attachment";
import { Keys, withControl } from "./keys";
import { useScreen } from "./use-screen";

const WAITING = new Store<View>({ link: "connecting", canType: false, viewers: [] });
const RESIZE_PAUSE_MS = 60;

interface Props {
  pane: string;
  /** A guest's own proof, in place of the session's. */
  proof?: string;
  shown: boolean;
  /** Called for each lost or refused socket, since a browser is never told why. */
  onLost?: () => void;
  /** Goes at the end of the status line. */
  children?: ComponentChildren;
}

function trouble({ link, refusal }: View) {
  if (link === "unreachable") return "Node unreachable. This terminal resumes when the board is back.";
  if (link === "reconnecting") return "The connection to the plane is lost. Reconnecting…";

  return link === "refused" && refusal && sentence(refusal);
}

export function TerminalView({ pane, proof, shown, onLost, children }: Props) {
  const { holder, screen } = useScreen();
  const statusLine = useRef<HTMLDivElement>(null);
  const attachment = useMemo(() => screen && new Attachment(pane, screen, proof), [screen]);
  const view = (attachment?.view ?? WAITING).use();
  const [control] = useState(() => new Store(false));
  const [pinned, setPinned] = useState(false);

  useEffect(() => {
    if (!screen || !attachment || !holder.current) return;
    const { terminal } = screen;
    terminal.onData((keys) => {
      attachment.input(control.value ? withControl(keys) : keys);
      if (control.value) control.set(false);
    });
    terminal.onBinary((keys) => attachment.type(Uint8Array.from(keys, (key) => key.charCodeAt(0))));
    terminal.attachCustomKeyEventHandler((event) => {
      const copies = event.ctrlKey && event.shiftKey && event.code === "KeyC";
      const leaves = event.ctrlKey && event.key === "F6";
      if (!copies && !leaves) return true;
      event.preventDefault();
      if (leaves) statusLine.current?.focus();
      else if (isSecureContext) void navigator.clipboard.writeText(terminal.getSelection());
      return false;
    });
    let timer: number | undefined;
    const resized = new ResizeObserver(() => {
      clearTimeout(timer);
      timer = setTimeout(() => attachment.offer(), RESIZE_PAUSE_MS);
    });
    resized.observe(holder.current);
    attachment.connect();
    return () => {
      clearTimeout(timer);
      resized.disconnect();
      attachment.close();
    };
  }, [attachment]);

  useEffect(() => {
    const offer = () => attachment?.offer({ visible: shown && !document.hidden, pinned: pinned && shown });
    offer();
    if (shown) screen?.terminal.focus();
    document.addEventListener("visibilitychange", offer);
    return () => document.removeEventListener("visibilitychange", offer);
  }, [attachment, shown, pinned]);

  useEffect(() => {
    if (view.link === "reconnecting") onLost?.();
  }, [view]);

  const problem = trouble(view);
  const live = view.link === "running";
  return (
    <div class="terminal-view" data-link={view.link}>
      <div class="glass">
        <div class="screen" ref={holder} />
        {problem && (
          <Notice tone={view.link === "refused" ? "bad" : "warn"}>
            <span>{problem}</span>
            {view.link === "refused" && <Button run={() => location.reload()}>Try again</Button>}
          </Notice>
        )}
      </div>
      {screen && view.canType && <Keys terminal={screen.terminal} control={control} />}
      <div class="status-line" ref={statusLine} tabIndex={-1}>
        <ul class="viewers" aria-label="Viewers">
          {view.viewers.map(({ name, canType }, index) => (
            <li key={index} class={canType ? "status good" : "status"} title={canType ? "Can type" : "Watching"}>
              {name}
            </li>
          ))}
        </ul>
        {view.link === "connecting" && <span>Connecting…</span>}
        {view.link === "exited" && (
          <strong class={view.exitCode ? "status bad" : "status"} role="status">
            {view.exitCode == null ? "This terminal has ended" : `Exited with status ${view.exitCode}`}
          </strong>
        )}
        {live && !view.canType && <strong>View only</strong>}
        {live && view.grid && (
          <span title="All viewers share one grid, which fits the smallest window">
            {view.grid.cols}×{view.grid.rows}
          </span>
        )}
        {live && view.canType && (view.viewers.length > 1 || pinned) && (
          <Button run={() => setPinned(!pinned)}>{pinned ? "Fit everyone" : "Fit my window"}</Button>
        )}
        <span class="hint">Ctrl+F6 leaves the terminal</span>
        <div class="buttons">{children}</div>
      </div>
    </div>
  );
}
