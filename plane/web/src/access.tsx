// Grants to members, and links for guests.
import { useState } from "preact/hooks";
import { post, remove, useApi } from "./api";
import { absolute } from "./format";
import { type Node, tagsOf, useNodes } from "./nodes";
import { usePanes } from "./panes";
import { href, withQuery } from "./router";
import { type User, isAdmin } from "./session";
import { Store } from "./store";
import { DialogForm, ask, show } from "./ui/dialog";
import { Choice, Field, type Options, type Values, lifetimes } from "./ui/form";
import { Await, Button, Copyable, Tags, Time } from "./ui/parts";
import { Table } from "./ui/table";
import { notify } from "./ui/toast";

interface Grant {
  id: string;
  user: string;
  kind: "node" | "tag" | "pane";
  target: string;
  label: string;
  access: string;
  expiresAt: string | null;
}

interface Share {
  id: string;
  pane: string;
  node: string;
  access: string;
  createdBy: string;
  expiresAt: string;
}

type Target = { node: string } | { pane: string };

export const accessChanged = new Store(null);

const ACCESS: Options = [
  ["view", "View: watch only"],
  ["edit", "Edit: type and change things"],
];

const terms = (values: Values) => ({ access: values.text("access"), ttl: values.number("ttl") });

const Revoke = ({ path }: { path: string }) => (
  <Button class="danger" run={() => remove(path).then(() => accessChanged.set(null))}>
    Revoke
  </Button>
);

export function askShare(target: Target) {
  const submit = async (values: Values) => {
    const share = await post<Share & { url: string }>("shares", { ...target, ...terms(values) });
    accessChanged.set(null);
    show(
      "The link is ready",
      <>
        <p>
          Anyone who has it can {share.access === "edit" ? "type in" : "watch"} this terminal on {share.node} until{" "}
          {absolute(share.expiresAt)}. It is shown only now.
        </p>
        <Copyable label="Link" text={share.url} />
      </>,
    );
  };
  ask(
    "Share a terminal",
    { action: "Make a link", submit },
    <>
      <Choice label="Access" name="access" options={"node" in target ? ACCESS.toReversed() : ACCESS} />
      <Choice label="Expires after" name="ttl" options={lifetimes("5 minutes", "1 hour", "8 hours", "1 day")} />
      {"pane" in target && isAdmin() && (
        <Button class="link" run={() => askGrant(target)}>
          Give a member access instead
        </Button>
      )}
    </>,
  );
}

export function Shares({ node }: { node?: Node }) {
  const shares = useApi<Share[]>("shares", { on: accessChanged, every: 15_000 });
  const panes = usePanes();
  return (
    <Await for={shares}>
      {(all) => (
        <Table
          rows={all.filter(
            (share) => !node || panes.data?.some(({ id, nodeId }) => id === share.pane && nodeId === node.id),
          )}
          id={(share) => share.id}
          columns={{
            Terminal: (share) => <a href={href(`terminals/${share.pane}`)}>{share.node}</a>,
            Access: (share) => share.access,
            "Made by": (share) => share.createdBy,
            Expires: (share) => <Time at={share.expiresAt} />,
          }}
          actions={(share) => <Revoke path={`shares/${share.id}`} />}
          empty="No link is live."
        />
      )}
    </Await>
  );
}

export const askGrant = (target?: Target) => show("Give access", <GrantForm target={target} />);

function GrantForm({ target }: { target?: Target }) {
  const users = useApi<User[]>("users");
  const nodes = useNodes();
  const [kind, setKind] = useState("tag");
  const submit = async (values: Values) => {
    const user = values.text("user");
    await post("grants", { user, ...(target ?? { [kind]: values.text("target") }), ...terms(values) });
    notify(`${user} has access`);
    accessChanged.set(null);
  };
  return (
    <Await for={users}>
      {(all) => {
        const members = all.filter((user) => user.role === "member");
        if (members.length === 0) {
          return (
            <p>
              There are no members yet. <a href={href("users")}>Add a user</a> first.
            </p>
          );
        }
        return (
          <DialogForm action="Give access" submit={submit}>
            <Choice label="Member" name="user" options={members.map(({ name }) => [name, name])} />
            {!target && (
              <div class="pair">
                <Choice
                  label="To"
                  name="kind"
                  change={setKind}
                  options={[
                    ["tag", "Every node with a tag"],
                    ["node", "One node"],
                  ]}
                />
                <Field label={kind === "tag" ? "Tag" : "Node"} name="target" list="targets" required />
                <datalist id="targets">
                  {(kind === "tag" ? tagsOf(nodes) : nodes.map(({ name }) => name)).map((name) => (
                    <option key={name} value={name} />
                  ))}
                </datalist>
              </div>
            )}
            <Choice label="Access" name="access" options={ACCESS} />
            <Choice
              label="Expires after"
              name="ttl"
              options={lifetimes("never", "1 hour", "8 hours", "7 days", "30 days")}
            />
          </DialogForm>
        );
      }}
    </Await>
  );
}

function GrantTarget({ kind, target, label }: Grant) {
  if (kind === "tag") return <Tags tags={[target]} />;
  return kind === "node" ? (
    <a href={href(`nodes/${target}`)}>{label}</a>
  ) : (
    <a href={href(`terminals/${target}`)}>one terminal</a>
  );
}

export function Grants({ node }: { node?: Node }) {
  const grants = useApi<Grant[]>(withQuery("grants", { node: node?.id }), { on: accessChanged, every: 15_000 });
  return (
    <Await for={grants}>
      {(all) => (
        <Table
          rows={all}
          id={(grant) => grant.id}
          columns={{
            Member: (grant) => grant.user,
            To: (grant) => <GrantTarget {...grant} />,
            Access: (grant) => grant.access,
            Expires: (grant) => <Time at={grant.expiresAt} otherwise="never" />,
          }}
          actions={isAdmin() ? (grant) => <Revoke path={`grants/${grant.id}`} /> : undefined}
          empty="There are no grants."
        />
      )}
    </Await>
  );
}
