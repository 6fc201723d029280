import { get, post, remove, useApi } from "../api";
import { NONE } from "../format";
import { ScopeField, describe, scopeOf } from "../node/scope";
import { go, href } from "../router";
import { Store } from "../store";
import { ask, show } from "../ui/dialog";
import { Check, Choice, type Values } from "../ui/form";
import { Await, Button, Card, Page, Status, Time } from "../ui/parts";
import { Table } from "../ui/table";

interface Named {
  id: string;
  name: string;
}

interface Rollout {
  version: string;
  state: "running" | "done" | "stopped";
  nodes: (Named & { state: string; detail: string | null })[];
}

interface Overview {
  releases: { version: string; targets: string[]; uploadedAt: string }[];
  nodes: (Named & {
    status: string;
    version: string | null;
    target: string | null;
    lastUpdate: { to: string; outcome: string; reason: string | null } | null;
  })[];
  rollout: Rollout | null;
}

const started = new Store(null);
const nodeLink = ({ id, name }: Named) => <a href={href(`nodes/${id}`)}>{name}</a>;

const NoRelease = () => (
  <p class="about">
    No release is uploaded. On the machine that holds the publisher key, run <code>limpet release sign</code> and{" "}
    <code>limpet release upload</code>. The plane never holds that key, so it cannot forge an update.
  </p>
);

export async function askRollout(nodes?: Named[]) {
  const { releases } = await get<Overview>("updates");
  const title = nodes ? `Update ${describe(nodes)}` : "Roll out a release";
  if (releases.length === 0) return show(title, <NoRelease />);
  const submit = async (values: Values) => {
    await post("updates/rollout", {
      ...scopeOf(values, nodes),
      version: values.text("version"),
      force: values.checked("force"),
    });
    started.set(null);
    go("updates");
  };
  ask(
    title,
    { action: "Update", submit },
    <>
      <p>
        One node goes first, and a failure stops the rest. A board that cannot connect on the new version returns to the
        old one.
      </p>
      <Choice label="Version" name="version" options={releases.map(({ version }) => [version, version])} />
      {!nodes && <ScopeField />}
      <Check label="Even where a restart would end terminals" name="force" />
    </>,
  );
}

export function Updates() {
  const updates = useApi<Overview>("updates", { every: 2000, on: started });
  const running = updates.data?.rollout?.state === "running";
  const blocked = running || !updates.data?.releases.length;
  return (
    <Page
      title="Updates"
      about="Signed agent releases, and the nodes that need one."
      actions={
        <Button class="primary" icon="updates" disabled={blocked} run={() => askRollout()}>
          Roll out
        </Button>
      }
    >
      <Await for={updates}>
        {({ releases, nodes, rollout }) => (
          <>
            {rollout && <Progress rollout={rollout} stop={() => remove("updates/rollout").then(updates.reload)} />}
            <Card title="Held and outdated nodes">
              <Table
                rows={nodes}
                id={(node) => node.id}
                columns={{
                  Node: nodeLink,
                  Status: (node) => <Status of={node.status} />,
                  Version: (node) => node.version ?? NONE,
                  "Built for": (node) => node.target ?? NONE,
                  "Last update": ({ lastUpdate: last }) =>
                    last ? (
                      <>
                        <Status of={last.outcome} /> to {last.to}
                        {last.reason && `: ${last.reason}`}
                      </>
                    ) : (
                      NONE
                    ),
                }}
                actions={(node) => (
                  <Button
                    disabled={blocked || !["online", "held"].includes(node.status)}
                    run={() => askRollout([node])}
                  >
                    {node.status === "held" ? "Rescue" : "Update"}
                  </Button>
                )}
                empty="No node is held or outdated."
              />
            </Card>
            <Card title="Releases">
              <Table
                rows={releases}
                id={(release) => release.version}
                columns={{
                  Version: (release) => <strong>{release.version}</strong>,
                  "Built for": (release) => release.targets.join(", "),
                  Uploaded: (release) => <Time at={release.uploadedAt} />,
                }}
                empty={<NoRelease />}
              />
            </Card>
          </>
        )}
      </Await>
    </Page>
  );
}

const URGENCY = ["failed", "updating", "waiting", "skipped", "updated", "current"];

function Progress({ rollout: { version, state, nodes }, stop }: { rollout: Rollout; stop: () => unknown }) {
  const updated = nodes.filter((node) => ["updated", "current"].includes(node.state)).length;
  return (
    <Card
      title={`Rollout of ${version}`}
      about={
        <>
          <Status of={state} /> {updated} of {nodes.length} on this version
        </>
      }
      actions={
        state === "running" && (
          <Button class="danger" run={stop}>
            Stop
          </Button>
        )
      }
    >
      <progress aria-label="Nodes updated" value={updated} max={nodes.length} />
      <Table
        rows={nodes.toSorted((a, b) => URGENCY.indexOf(a.state) - URGENCY.indexOf(b.state))}
        id={(node) => node.id}
        columns={{ Node: nodeLink, State: (node) => <Status of={node.state} />, Detail: (node) => node.detail }}
        empty="No node needed it."
      />
    </Card>
  );
}
