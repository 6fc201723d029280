import { messageOf, patch, post, remove } from "../api";
import { count } from "../format";
import { type Node, canEdit } from "../nodes";
import { askJob } from "../pages/new-job";
import { askRollout } from "../pages/updates";
import { isAdmin } from "../session";
import { ask, confirm, show } from "../ui/dialog";
import { Choice, Field } from "../ui/form";
import { Button } from "../ui/parts";
import { Table } from "../ui/table";
import { dismiss, notify, pin, redrawToasts } from "../ui/toast";

const AT_ONCE = 4;

/** Tries every node, then names those that refused. */
async function each(nodes: Node[], done: string, act: (node: Node, path: string) => Promise<unknown>) {
  const waiting = nodes.toReversed();
  const failures: { node: Node; reason: string }[] = [];
  let tried = 0;
  const toast = pin({ text: `Changing ${count(nodes.length, "node")}`, progress: 0, cancel: () => waiting.splice(0) });
  const work = async () => {
    for (let node = waiting.pop(); node; node = waiting.pop()) {
      await act(node, `nodes/${node.id}`).catch((error) => failures.push({ node, reason: messageOf(error) }));
      toast.progress = ++tried / nodes.length;
      redrawToasts();
    }
  };
  await Promise.all(Array.from({ length: AT_ONCE }, work));
  dismiss(toast);
  const summary = `${done} ${count(tried - failures.length, "node")}`;
  if (failures.length === 0) return notify(summary);
  show(
    `${summary}; ${failures.length} failed`,
    <Table
      rows={failures}
      id={(row) => row.node.id}
      columns={{ Node: (row) => row.node.name, Reason: (row) => row.reason }}
      empty=""
    />,
  );
}

export const DISABLING = "The board is cut off at once, and cannot connect until you enable it. Its history is kept.";
export const DELETING = "The board is cut off and forgotten. It comes back only if someone enrolls it again.";

export function BulkActions({ nodes, clear }: { nodes: Node[]; clear: () => void }) {
  const some = count(nodes.length, "node");
  const pending = nodes.filter((node) => node.status === "pending");
  const disabled = nodes.filter((node) => node.status === "disabled");

  const tag = () =>
    ask(
      `Tag ${some}`,
      {
        action: "Apply",
        submit: (values) =>
          each(nodes, "Tagged", (node, path) => {
            const tags = new Set([...node.tags, ...values.words("add")]);
            return patch(path, { tags: [...tags].filter((name) => !values.words("remove").includes(name)) });
          }),
      },
      <>
        <Field label="Add" name="add" hint="Separate tags with spaces or commas." />
        <Field label="Remove" name="remove" />
      </>,
    );
  const maintenance = () =>
    ask(
      `Maintenance on ${some}`,
      {
        action: "Apply",
        submit: (values) =>
          each(nodes, "Changed", (_, path) => post(`${path}/maintenance`, { on: !!values.text("on") })),
      },
      <Choice
        label="Maintenance"
        name="on"
        options={[
          ["yes", "On"],
          ["", "Off"],
        ]}
      />,
    );

  return (
    <div class="bulk" role="toolbar" aria-label="Selected nodes">
      <strong>{nodes.length.toLocaleString()} selected</strong>
      {nodes.every(canEdit) && <Button run={() => askJob(nodes)}>Run a command</Button>}
      {isAdmin() && (
        <>
          {pending.length > 0 && (
            <Button run={() => each(pending, "Approved", (_, path) => post(`${path}/approve`, {}))}>Approve</Button>
          )}
          <Button run={tag}>Tag</Button>
          <Button run={() => askRollout(nodes)}>Update</Button>
          <Button run={maintenance}>Maintenance</Button>
          {disabled.length > 0 && (
            <Button run={() => each(disabled, "Enabled", (_, path) => post(`${path}/enable`))}>Enable</Button>
          )}
          <Button
            class="danger"
            run={() =>
              confirm(`Disable ${some}?`, DISABLING, "Disable", () =>
                each(nodes, "Disabled", (_, path) => post(`${path}/disable`)),
              )
            }
          >
            Disable
          </Button>
          <Button
            class="danger"
            run={() =>
              confirm(`Delete ${some}?`, DELETING, "Delete", () => each(nodes, "Deleted", (_, path) => remove(path)))
            }
          >
            Delete
          </Button>
        </>
      )}
      <Button class="quiet" icon="close" label="Clear the selection" run={clear} />
    </div>
  );
}
