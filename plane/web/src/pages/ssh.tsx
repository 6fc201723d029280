// Read-only by design: the console holds no key that could start, accept or change a session.
import { useApi } from "../api";
import { NONE } from "../format";
import { fleet } from "../nodes";
import { href } from "../router";
import { isAdmin } from "../session";
import { Await, Card, Empty, Facts, Notice, Page, Status, Time } from "../ui/parts";
import { Table } from "../ui/table";

interface Lasting {
  expiresAt: number | null;
  state: string;
}

interface Network {
  fingerprint: string;
  epoch: number;
  height: number;
  time: number;
  state: "ok" | "degraded" | "no-quorum" | "split";
}

interface Report {
  network: Network | null;
  voters: { key: string; online: boolean; height: number | null; clockOffsetMs: number | null }[];
  members: (Lasting & { key: string; name: string })[];
  grants: (Lasting & { id: string; memberName: string; right: string; scope: string })[];
  services: (Lasting & {
    key: string;
    name: string;
    node: string;
    operatorName: string;
    purpose: string;
    maximumSeconds: number;
    autoAccept: boolean;
  })[];
  sessions: (Lasting & { id: string; serviceName: string; node: string; memberName: string; purpose: string })[];
}

const WARNINGS = {
  degraded: "One voter is away. Sessions work, but losing another ends them all.",
  "no-quorum": "Fewer than three voters answer, so no session can start or continue. Bring the voters back.",
  split: "The voters disagree about the log. A root key must sign a new epoch.",
};

const Short = ({ hex }: { hex: string }) => <code title={hex}>{hex.slice(0, 12)}</code>;

const LASTING = {
  State: (row: Lasting) => <Status of={row.state} />,
  Expires: (row: Lasting) => <Time at={row.expiresAt} otherwise="never" />,
};

export function Ssh() {
  const report = useApi<Report>("ssh", { every: 2000 });
  return (
    <Page
      title="Leased SSH"
      about="Sessions live only while three of four voters keep renewing them. This page only watches."
    >
      <Await for={report}>
        {(data) =>
          data.network ? (
            <Details {...data} network={data.network} />
          ) : (
            <Empty title="No SSH network yet">
              <p>
                Try one with <code>limpet demo --ssh</code>. The guide in <code>docs/ssh.md</code> sets up a real one.
              </p>
            </Empty>
          )
        }
      </Await>
    </Page>
  );
}

function Details({ network, voters, members, grants, services, sessions }: Report & { network: Network }) {
  const { nodes } = fleet.use();
  const nodeLink = ({ node }: { node: string }) => <a href={href(`nodes/${node}`)}>{nodes?.get(node)?.name ?? node}</a>;
  const left = ({ state, expiresAt }: Lasting) =>
    state === "revoked" || !expiresAt || expiresAt <= network.time
      ? NONE
      : `${Math.ceil((expiresAt - network.time) / 1000)} s`;
  return (
    <>
      {network.state !== "ok" && (
        <Notice tone={network.state === "degraded" ? "warn" : "bad"}>{WARNINGS[network.state]}</Notice>
      )}
      <div class="columns">
        <Card title="Network">
          <Facts
            facts={{
              State: <Status of={network.state} />,
              Voters: `${voters.filter((voter) => voter.online).length} of ${voters.length} online`,
              Epoch: network.epoch,
              "Log height": network.height,
              Fingerprint: <code>{network.fingerprint}</code>,
            }}
          />
        </Card>
        <Card title="Voters">
          <Table
            rows={voters}
            id={(voter) => voter.key}
            columns={{
              Key: (voter) => <Short hex={voter.key} />,
              Status: (voter) => <Status of={voter.online ? "online" : "offline"} />,
              Height: (voter) => voter.height ?? NONE,
              "Clock offset": (voter) => (voter.clockOffsetMs == null ? NONE : `${voter.clockOffsetMs} ms`),
            }}
            empty="The network names no voters."
          />
        </Card>
      </div>
      <Card title="Sessions">
        <Table
          rows={sessions}
          id={(session) => session.id}
          columns={{
            Session: (session) => <Short hex={session.id} />,
            Member: (session) => session.memberName,
            Service: (session) => session.serviceName,
            Node: nodeLink,
            Purpose: (session) => session.purpose,
            State: LASTING.State,
            "Time left": left,
          }}
          empty="No member has asked for a session."
        />
      </Card>
      <Card title="Services">
        <Table
          rows={services}
          id={(service) => service.key}
          columns={{
            Service: (service) => service.name,
            Node: nodeLink,
            Operator: (service) => service.operatorName,
            Purpose: (service) => service.purpose,
            "Longest session": (service) => `${service.maximumSeconds} s`,
            Accepts: (service) => (service.autoAccept ? "by itself" : "when asked"),
            ...LASTING,
          }}
          empty="No board offers a service."
        />
      </Card>
      {isAdmin() && (
        <div class="columns">
          <Card title="Members">
            <Table
              rows={members}
              id={(member) => member.key}
              columns={{ Name: (member) => member.name, Key: (member) => <Short hex={member.key} />, ...LASTING }}
              empty="No member is admitted."
            />
          </Card>
          <Card title="Grants">
            <Table
              rows={grants}
              id={(grant) => grant.id}
              columns={{
                Member: (grant) => grant.memberName,
                Right: (grant) => grant.right,
                On: ({ scope }) => (scope === "network" ? scope : <Short hex={scope} />),
                ...LASTING,
              }}
              empty="There are no grants."
            />
          </Card>
        </div>
      )}
    </>
  );
}
