import { Grants } from "../access";
import { post, put, remove } from "../api";
import { me, refreshMe } from "../session";
import { ask } from "../ui/dialog";
import { Field, type Values } from "../ui/form";
import { Button, Card, Copyable, Page } from "../ui/parts";
import { notify } from "../ui/toast";
import { CodeField, NewPassword, codeOf } from "./sign-in";
import { Tokens } from "./tokens";

const CurrentPassword = () => (
  <Field label="Current password" name="current" type="password" autocomplete="current-password" required />
);

function changePassword(hasOne: boolean) {
  const submit = async (values: Values) => {
    await post("me/password", { current: values.raw("current"), password: values.raw("password") });
    await refreshMe();
    notify("Your password is set");
  };
  ask(
    hasOne ? "Change your password" : "Set a password",
    { action: "Save", submit },
    <>
      {hasOne && <CurrentPassword />}
      <NewPassword label="New password" />
    </>,
  );
}

async function offerSecret(values: Values) {
  const { secret, uri } = await post<{ secret: string; uri: string }>("me/totp", { password: values.raw("current") });
  const { data, size } = (await import("uqr")).encode(uri, { border: 4 });
  const squares = data.flatMap((row, y) => row.map((dark, x) => (dark ? `M${x} ${y}h1v1h-1z` : "")));
  ask(
    "Scan this with your authenticator app",
    { action: "Turn on", submit: (values) => put("me/totp", { code: codeOf(values) }).then(refreshMe) },
    <>
      <svg class="qr" viewBox={`0 0 ${size} ${size}`} role="img" aria-label="The secret as a QR code">
        <path d={squares.join("")} />
      </svg>
      <Copyable label="Secret" text={secret} />
      <CodeField />
    </>,
  );
}

const startTotp = () =>
  ask("Turn on two-step sign-in", { action: "Continue", submit: offerSecret }, <CurrentPassword />);

const stopTotp = () =>
  ask(
    "Turn off two-step sign-in",
    {
      action: "Turn off",
      danger: true,
      submit: (values) => remove("me/totp", { password: values.raw("current") }).then(refreshMe),
    },
    <CurrentPassword />,
  );

export function Account() {
  const user = me.use();
  if (!user) return null;
  return (
    <Page title="Your account" about={`${user.name}, ${user.role}`}>
      <div class="columns">
        <Card
          title="Password"
          about={
            user.hasPassword
              ? "Changing it ends your other sessions."
              : "You have none, so you can sign in only by a link."
          }
          actions={<Button run={() => changePassword(user.hasPassword)}>{user.hasPassword ? "Change" : "Set"}</Button>}
        />
        <Card
          title="Two-step sign-in"
          about={
            user.totp ? "On: signing in takes a code from your app." : "Also ask for a code from an authenticator app."
          }
          actions={
            <Button disabled={!user.hasPassword} run={user.totp ? stopTotp : startTotp}>
              Turn {user.totp ? "off" : "on"}
            </Button>
          }
        />
      </div>
      {user.role === "member" && (
        <Card title="Your grants">
          <Grants />
        </Card>
      )}
      <Tokens />
    </Page>
  );
}
