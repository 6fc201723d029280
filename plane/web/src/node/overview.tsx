import { useEffect } from "preact/hooks";
import { useApi } from "../api";
import { bytes, duration } from "../format";
import { type Health, type Node, canWork } from "../nodes";
import { PaneTable, askTerminal, usePanes } from "../panes";
import { Chart } from "../ui/chart";
import { ask } from "../ui/dialog";
import { Check, Field } from "../ui/form";
import { Await, Button, Card, Facts, Time } from "../ui/parts";
import { openWeb, webTarget } from "./web";

export interface Detail {
  runtime: {
    startedAt: string;
    configPath: string;
    agentLogPath: string;
    binaryPath: string;
    supervised: boolean;

    service: { manager: string | null; installed: boolean; state: string; paneSafety: string };
  } | null;
  allowedDirs: string[] | null;
  policy: string[] | null;
  urls: string[] | null;
  dataDir: string | null;
}

const CHARTS = [
  ["load", "Load", (load: number) => load.toFixed(2)],
  ["ramFree", "Free RAM", bytes],
  ["flashFree", "Free flash", bytes],
  ["tmpFree", "Free /tmp", bytes],
] as const;

function clock(error: number) {
  return Math.abs(error) < 5 ? "right" : `${duration(error)} ${error > 0 ? "ahead" : "behind"}`;
}

function askWeb(node: Node) {
  const { port, tls } = webTarget(node);
  ask(
    "Open a web interface",
    {
      action: "Open",
      submit: (values) => openWeb(node, { port: Number(values.text("port")), tls: values.checked("tls") }),
    },
    <>
      <Field
        label="Port on the board"
        name="port"
        type="number"
        min={1}
        max={65535}
        defaultValue={String(port)}
        hint="This browser remembers it for the node's Web interface button."
        required
      />
      <Check label="That port speaks HTTPS" name="tls" initial={tls} />
    </>,
  );
}

export function Overview({ node, detail }: { node: Node; detail: Detail }) {
  const history = useApi<Health[]>(`nodes/${node.id}/health`);
  useEffect(history.reload, [node.health?.at]);
  const panes = usePanes();
  const { runtime } = detail;
  const health = node.status === "online" ? node.health : null;
  const web = webTarget(node);
  return (
    <>
      <Await for={history}>
        {(samples) => {
          const points = samples.map((sample) => ({ ...sample, at: Date.parse(sample.at) }));

          return (
            points.length > 0 && (
              <section class="charts" aria-label="Health">
                {CHARTS.map(([id, title, format]) => (
                  <Chart
                    key={id}
                    {...{ title, format }}
                    points={points.map((point) => ({ at: point.at, value: point[id] }))}
                  />
                ))}
              </section>
            )
          );
        }}
      </Await>
      <div class="columns">
        <Card title="Board">
          <Facts
            facts={{
              Model: node.model,
              Firmware: node.firmware,
              Hostname: node.hostname,
              System: [node.os, node.arch].filter(Boolean).join(" "),
              Uptime: health && duration(health.uptime),
              RAM: health && bytes(health.ramTotal),
              Clock: health && clock(health.clockError),
              Connected: node.connectedAt && <Time at={node.connectedAt} />,
              "Link traffic": node.linkBytes && `${bytes(node.linkBytes)} since it connected`,
              "Web interface": canWork(node) && (
                <Button class="link" label="Open another port" run={() => askWeb(node)}>
                  port {web.port}
                </Button>
              ),
              Enrolled: <Time at={node.createdAt} />,
              Id: <code>{node.id}</code>,
            }}
          />
        </Card>
        <Card title="Agent">
          <Facts
            facts={{
              Version: node.agentVersion || "not reported yet",
              "Built for": node.target,
              Protocol: node.profile,
              "Board allows": detail.policy?.join(", "),
              Started: runtime && <Time at={runtime.startedAt} />,
              Service:
                runtime &&
                (runtime.service.installed ? `${runtime.service.manager}, ${runtime.service.state}` : "not installed"),
              Supervised: runtime && (runtime.supervised ? "yes" : "no: nothing restarts it"),
              Binary: runtime && <code>{runtime.binaryPath}</code>,
              Configuration: runtime && <code>{runtime.configPath}</code>,
              Log: runtime && <code>{runtime.agentLogPath}</code>,
              Data: detail.dataDir && <code>{detail.dataDir}</code>,
            }}
          />
        </Card>
      </div>
      <Card title="Terminals" actions={canWork(node) && <Button run={() => askTerminal(node)}>Start a program</Button>}>
        <Await for={panes}>
          {(all) => (
            <PaneTable panes={all.filter((pane) => pane.nodeId === node.id)} empty="None is open on this node." />
          )}
        </Await>
      </Card>
    </>
  );
}
