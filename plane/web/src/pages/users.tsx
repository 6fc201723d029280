import { Grants, accessChanged, askGrant } from "../access";
import { patch, post, remove, useApi } from "../api";
import { type User, me } from "../session";
import { ask, confirm, show } from "../ui/dialog";
import { Check, Choice, Field, type Options, type Values } from "../ui/form";
import { Await, Button, Card, Copyable, Page, Status, Time } from "../ui/parts";
import { Table } from "../ui/table";
import { Tokens } from "./tokens";

const ROLES: Options = [
  ["member", "Member: only what is granted"],
  ["admin", "Admin: every node and setting"],
];

const showLink = (name: string, link: string) =>
  show(
    `Send this link to ${name}`,
    <>
      <p>It works once, and lets them choose a password. It is shown only now.</p>
      <Copyable label="Link" text={link} />
    </>,
  );

const pathOf = (user: User) => `users/${encodeURIComponent(user.name)}`;
const changed = () => accessChanged.set(null);

function add() {
  const submit = async (values: Values) => {
    const user = await post<User & { link: string }>("users", { name: values.text("name"), role: values.text("role") });
    changed();
    showLink(user.name, user.link);
  };
  ask(
    "Add a user",
    { action: "Add", submit },
    <>
      <Field label="Name" name="name" required />
      <Choice label="Role" name="role" options={ROLES} />
    </>,
  );
}

function edit(user: User) {
  const submit = (values: Values) =>
    patch(pathOf(user), {
      role: values.text("role"),
      disabled: values.checked("disabled"),
      totp: values.checked("dropTotp") ? false : undefined,
    }).then(changed);
  ask(
    `Edit ${user.name}`,
    { action: "Save", submit },
    <>
      <Choice label="Role" name="role" options={user.role === "admin" ? ROLES.toReversed() : ROLES} />
      <Check
        label="Disabled"
        name="disabled"
        initial={user.disabled}
        hint="Ends their sessions and terminals at once."
      />
      {user.totp && <Check label="Turn off two-step sign-in" name="dropTotp" hint="For a lost phone." />}
    </>,
  );
}

const newLink = async ({ name }: User) => showLink(name, (await post<{ url: string }>("links", { user: name })).url);

const drop = (user: User) =>
  confirm(`Delete ${user.name}?`, "Their sessions, tokens and grants end at once.", "Delete", () =>
    remove(pathOf(user)).then(changed),
  );

export function Users() {
  const users = useApi<User[]>("users", { on: accessChanged });
  return (
    <Page
      title="Users"
      actions={
        <Button class="primary" icon="plus" run={add}>
          Add a user
        </Button>
      }
    >
      <Await for={users}>
        {(all) => (
          <Table
            rows={all}
            id={(user) => user.name}
            columns={{
              Name: (user) => <strong>{user.name}</strong>,
              Role: (user) => user.role,
              State: (user) => (
                <Status of={user.disabled ? "disabled" : user.hasPassword || user.lastSignIn ? "active" : "invited"} />
              ),
              "Two-step": (user) => (user.totp ? "on" : "off"),
              "Last sign-in": (user) => <Time at={user.lastSignIn} otherwise="never" />,
            }}
            actions={(user) =>
              user.name !== me.value?.name && (
                <>
                  <Button run={() => edit(user)}>Edit</Button>
                  <Button run={() => newLink(user)}>Password link</Button>
                  <Button class="danger" run={() => drop(user)}>
                    Delete
                  </Button>
                </>
              )
            }
            empty="There are no users."
          />
        )}
      </Await>
      <Card
        title="Grants"
        about="What members may see and do. Revoking one cuts its terminals and tunnels at once."
        actions={<Button run={() => askGrant()}>Give access</Button>}
      >
        <Grants />
      </Card>
      <Tokens everyone />
    </Page>
  );
}
