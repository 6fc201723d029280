import type { ComponentChildren } from "preact";
import { post, remove, useApi } from "./api";
import { type Node, canEdit, canWork, fleet, panesChanged, useNodes } from "./nodes";
import type { Program } from "./pages/programs";
import { go, href } from "./router";
import { DialogForm, confirm, show } from "./ui/dialog";
import { Choice, Field } from "./ui/form";
import { Await, Button, Status, Time } from "./ui/parts";
import { Table } from "./ui/table";

export interface Pane {
  id: string;
  node: string;
  nodeId: string;
  program: string;
  name: string | null;
  state: "running" | "exited" | "crashed" | "unreachable";
  exitCode: number | null;
  createdAt: string;
  owner: string;
  viewers: number;
}

export const usePanes = () => useApi<Pane[]>("panes", { on: panesChanged });
export const paneTitle = (pane: Pane) => `${pane.node} · ${pane.name || pane.program}`;
export const hasEnded = (pane: Pane) => pane.state === "exited" || pane.state === "crashed";

export async function startTerminal(node: Pick<Node, "id">, options = {}) {
  const pane = await post<Pane>(`nodes/${encodeURIComponent(node.id)}/panes`, options);
  go(`terminals/${pane.id}`);
}

export function endPane(pane: Pane, then?: () => void) {
  const end = async () => {
    await remove(`panes/${pane.id}`);
    then?.();
    panesChanged.set(null);
  };
  if (hasEnded(pane)) return end();
  confirm(`End ${paneTitle(pane)}?`, "Its programs are stopped, for everyone who is watching.", "End", end);
}

export const askTerminal = (node?: Node) =>
  show(node ? `New terminal on ${node.name}` : "New terminal", <NewTerminal node={node} />);

function NewTerminal({ node }: { node?: Node }) {
  const programs = useApi<Program[]>("programs");
  const usable = useNodes().filter(canWork);
  if (!node && usable.length === 0) return <p>No node on which you may type is online.</p>;
  return (
    <DialogForm
      action="Start"
      submit={(values) =>
        startTerminal(node ?? { id: values.text("node") }, {
          program: values.optional("program"),
          cwd: values.optional("cwd"),
          name: values.optional("name"),
        })
      }
    >
      {!node && (
        <>
          <Field
            label="Node"
            name="node"
            list="usable"
            defaultValue={usable.length === 1 ? usable[0]?.name : ""}
            required
          />
          <datalist id="usable">
            {usable.map(({ id, name }) => (
              <option key={id} value={name} />
            ))}
          </datalist>
        </>
      )}
      <Await for={programs}>
        {(all) => (
          <Choice
            label="Program"
            name="program"
            options={all
              .filter(({ enabled }) => enabled)

              .map(({ id, name }) => [id, name])}
          />
        )}
      </Await>
      <div class="pair">
        <Field label="Directory" name="cwd" placeholder="The home directory" />
        <Field label="Title" name="name" placeholder="The program's name" />
      </div>
    </DialogForm>
  );
}

export function PaneTable({ panes, empty }: { panes: Pane[]; empty: ComponentChildren }) {
  const { nodes } = fleet.use();
  return (
    <Table
      rows={panes}
      id={(pane) => pane.id}
      columns={{
        Terminal: (pane) => <a href={href(`terminals/${pane.id}`)}>{paneTitle(pane)}</a>,
        State: (pane) => (
          <>
            <Status of={pane.state} /> {pane.exitCode ? `status ${pane.exitCode}` : ""}
          </>
        ),
        "Started by": (pane) => pane.owner,
        Started: (pane) => <Time at={pane.createdAt} />,
        Viewers: (pane) => pane.viewers,
      }}
      actions={(pane) => {
        const node = nodes?.get(pane.nodeId);
        return node && canEdit(node) && <Button run={() => endPane(pane)}>{hasEnded(pane) ? "Clear" : "End"}</Button>;
      }}
      empty={empty}
    />
  );
}
