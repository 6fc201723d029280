import type { ComponentChildren } from "preact";
import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { ApiError, messageOf, post, useApi } from "../api";
import { href, replace } from "../router";
import { startSession } from "../session";
import { Field, Form, type Values } from "../ui/form";
import { Icon } from "../ui/icon";
import { Loading, useTitle } from "../ui/parts";

/** The frame of every page that is shown without a session. */
export function Doorway({ title, children }: { title: string; children: ComponentChildren }) {
  useTitle(title);
  useLayoutEffect(() => document.querySelector<HTMLElement>("input:not([readonly])")?.focus(), [title]);
  return (
    <main class="doorway">
      <div class="brand">
        <Icon name="limpet" /> Limpet
      </div>
      <div class="card">
        <h1>{title}</h1>
        {children}
      </div>
    </main>
  );
}

export const CodeField = () => (
  <Field
    label="Code"
    name="code"
    hint="The six digits from your authenticator app."
    inputMode="numeric"
    autocomplete="one-time-code"
    required
  />
);

export const codeOf = (values: Values) => values.words("code").join("");

export const NewPassword = ({ label }: { label: string }) => (
  <Field
    label={label}
    name="password"
    type="password"
    hint="At least 10 characters."
    autocomplete="new-password"
    minLength={10}
    required
  />
);

export function SignIn() {
  const { data } = useApi<{ needsAdmin: boolean }>("auth");
  const [needsCode, setNeedsCode] = useState(false);
  useLayoutEffect(() => document.querySelector<HTMLElement>("[name=code]")?.focus(), [needsCode]);

  if (data?.needsAdmin) {
    return (
      <Doorway title="This plane has no admin yet">
        <p>
          Open the one-time link that <code>limpet serve</code> printed. For a new one, run{" "}
          <code>limpet user link</code> on the plane's host.
        </p>
      </Doorway>
    );
  }
  const submit = async (values: Values) => {
    const credentials = { name: values.text("name"), password: values.raw("password") };
    try {
      await startSession("auth/sign-in", { ...credentials, code: codeOf(values) || undefined });
    } catch (error) {
      if (needsCode || !(error instanceof ApiError && error.code === "TOTP_REQUIRED")) throw error;
      setNeedsCode(true);
    }
  };
  return (
    <Doorway title="Sign in">
      <Form action="Sign in" submit={submit}>
        <Field label="Name" name="name" autocomplete="username" required />
        <Field label="Password" name="password" type="password" autocomplete="current-password" required />
        {needsCode && <CodeField />}
      </Form>
      <small>
        Locked out? Ask an admin for a link, or run <code>limpet user link NAME</code> on the plane's host.
      </small>
    </Doorway>
  );
}

interface Link {
  name: string | null;
  needsPassword: boolean;
}

/** A one-time link: the first admin, an invitation, a password reset or the demo. */
export function Welcome({ token }: { token: string }) {
  const [{ link, error }, setState] = useState<{ link?: Link; error?: string }>({});
  const enter = async (chosen?: object) => {
    await startSession("auth/welcome", { token, ...chosen });
    replace("nodes");
  };
  useEffect(() => {
    post<Link>("auth/link", { token })
      .then((link) => (link.needsPassword ? setState({ link }) : enter()))
      .catch((failure) => setState({ error: messageOf(failure) }));
  }, []);

  if (error) {
    return (
      <Doorway title="This link does not work">
        <p>{error}</p>
        <a href={href("nodes")}>Go to the console</a>
      </Doorway>
    );
  }
  if (!link) return <Loading />;
  return (
    <Doorway title={link.name ? "Choose your password" : "Create the first admin"}>
      <Form
        action="Continue"
        submit={(values) => enter({ name: values.text("name"), password: values.raw("password") })}
      >
        <Field
          label="Name"
          name="name"
          defaultValue={link.name ?? ""}
          readOnly={!!link.name}
          autocomplete="username"
          required
        />
        <NewPassword label="Password" />
      </Form>
    </Doorway>
  );
}
