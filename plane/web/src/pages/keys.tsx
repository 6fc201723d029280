import { remove, useApi } from "../api";
import { href } from "../router";
import { confirm, show } from "../ui/dialog";
import { Icon } from "../ui/icon";
import { Await, Button, Copyable, Empty, Notice, Page, Status, Tags, Time } from "../ui/parts";
import { Table } from "../ui/table";

export interface Key {
  id: string;
  uses: number;
  used: number;
  expiresAt: string;
  tags: string[];
  approve: boolean;
  state: string;
  /** While the key is active. */
  join: string | null;
  install?: string | null;
}

export function Keys() {
  const keys = useApi<Key[]>("keys", { every: 5000 });
  const revoke = (key: Key) =>
    confirm("Revoke this key?", "No more boards can join with it. Those that have joined stay.", "Revoke", () =>
      remove(`keys/${key.id}`).then(keys.reload),
    );
  return (
    <Page
      title="Setup keys"
      about="A setup key lets boards enroll, and opens nothing else."
      actions={
        <a class="button primary" href={href("add")}>
          <Icon name="plus" /> New key
        </a>
      }
    >
      <Await for={keys}>
        {(all) => (
          <Table
            rows={all.toSorted((a, b) => Number(b.state === "active") - Number(a.state === "active"))}
            id={(key) => key.id}
            columns={{
              Key: (key) => <code>{key.id}</code>,
              State: (key) => <Status of={key.state} />,
              Used: (key) => `${key.used} of ${key.uses}`,
              Tags: (key) => <Tags tags={key.tags} />,
              Approval: (key) => (key.approve ? "needed" : "not needed"),
              Expires: (key) => <Time at={key.expiresAt} />,
            }}
            actions={(key) =>
              key.state === "active" && (
                <>
                  <Button run={() => show("Paste this on the board", <JoinLines setupKey={key} />)}>Show</Button>
                  <Button class="danger" run={() => revoke(key)}>
                    Revoke
                  </Button>
                </>
              )
            }
            empty={<Empty title="No setup keys">Make one to add a board, or to bake into an image.</Empty>}
          />
        )}
      </Await>
    </Page>
  );
}

export function JoinLines({ setupKey: key }: { setupKey: Key }) {
  const local = /\/\/(localhost|127\.0\.0\.1|\[::1\])[:,/]/.test(key.join ?? "");
  return (
    <>
      {key.install && (
        <>
          <p>As root, to install the agent, enroll it and start its service:</p>
          <Copyable label="Install line" text={key.install} />
        </>
      )}
      <p>{key.install ? "Or, where the agent is installed already:" : "Install the limpet-agent package, then:"}</p>
      <Copyable label="Enroll line" text={`limpet-agent enroll ${key.join}`} />
      <small>
        Where no service runs the agent yet, follow that with <code>limpet-agent service install</code> or{" "}
        <code>limpet-agent run</code>.
      </small>
      {local && (
        <Notice>
          <span>
            This line works only on the plane's own host. For other machines, start the plane with a{" "}
            <code>--public-url</code> that they reach.
          </span>
        </Notice>
      )}
    </>
  );
}
