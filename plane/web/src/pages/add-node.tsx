import { useState } from "preact/hooks";
import { post } from "../api";
import { count } from "../format";
import { askApproval } from "../node/page";
import { NodeStatus } from "../node/status";
import { canWork, fleet } from "../nodes";
import { startTerminal } from "../panes";
import { href } from "../router";
import { Check, Choice, Field, Form, lifetimes } from "../ui/form";
import { Button, Card, Page, Time } from "../ui/parts";
import { Table } from "../ui/table";
import { JoinLines, type Key } from "./keys";

export function AddNode() {
  const [key, setKey] = useState<Key>();
  return (
    <Page title="Add a node" about="A board needs no open port and no public address: it dials this plane.">
      <div class="stack narrow">
        {key ? (
          <Joining setupKey={key} again={() => setKey(undefined)} />
        ) : (
          <Card title="Make a setup key" about="The defaults suit one board. For a flashed image, raise the number.">
            <Form
              action="Get the line to paste"
              submit={async (values) =>
                setKey(
                  await post<Key>("keys", {
                    uses: values.number("uses"),
                    ttl: values.number("ttl"),
                    tags: values.words("tags"),
                    approve: values.checked("approve"),
                  }),
                )
              }
            >
              <div class="pair">
                <Field label="Boards" name="uses" type="number" min={1} defaultValue="1" required />
                <Choice
                  label="Expires after"
                  name="ttl"
                  options={lifetimes("1 day", "1 hour", "7 days", "30 days", "1 year")}
                />
              </div>
              <Field
                label="Tags"
                name="tags"
                hint="Each board that joins gets these. Separate them with spaces or commas."
              />
              <Check
                label="Hold each board for approval"
                name="approve"
                hint="Wise for a key that is baked into an image."
              />
            </Form>
          </Card>
        )}
      </div>
    </Page>
  );
}

function Joining({ setupKey: key, again }: { setupKey: Key; again: () => void }) {
  const { nodes } = fleet.use();
  const [before] = useState(() => new Set(nodes?.keys()));
  const joined = [...(nodes?.values() ?? [])].filter((node) => !before.has(node.id));
  return (
    <>
      <Card
        title="Paste this on the board"
        about={
          <>
            It is good for {count(key.uses, "board")} and expires <Time at={key.expiresAt} />.
          </>
        }
      >
        <JoinLines setupKey={key} />
      </Card>
      <Card title="New nodes" actions={<Button run={again}>Make another key</Button>}>
        <Table
          rows={joined}
          id={(node) => node.id}
          columns={{
            Name: (node) => <a href={href(`nodes/${node.id}`)}>{node.name}</a>,
            Status: (node) => <NodeStatus node={node} />,
            Model: (node) => node.model || node.arch,
          }}
          actions={(node) =>
            node.status === "pending" ? (
              <Button run={() => askApproval(node)}>Approve</Button>
            ) : (
              <Button class="primary" icon="terminal" disabled={!canWork(node)} run={() => startTerminal(node)}>
                Terminal
              </Button>
            )
          }
          empty={
            <p class="waiting" role="status">
              Waiting for a board to join…
            </p>
          }
        />
      </Card>
    </>
  );
}
