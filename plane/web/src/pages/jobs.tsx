import { type Loaded, remove, useApi } from "../api";
import { count } from "../format";
import { jobsChanged } from "../nodes";
import { href, route } from "../router";
import { confirm } from "../ui/dialog";
import { Await, Button, Empty, Page, Status, Time } from "../ui/parts";
import { Table } from "../ui/table";
import { askJob } from "./new-job";

interface Job {
  id: string;
  argv: string[];
  owner: string;
  createdAt: string;
  expiresAt: string | null;
  state: "running" | "queued" | "done" | "cancelled";
  total: number;
  counts: Record<string, number>;
}

interface Result {
  node: string;
  nodeId: string;
  outcome: string;
  exitCode: number | null;
  stdout: string;
  stderr: string;
  truncated: boolean;
  reason: string | null;
}

const NAMES_SHOWN = 24;
const GROUPS_SHOWN = 500;
const ORDER = ["failed", "unknown", "offline", "running", "waiting", "queued", "ok"];

const quoted = (word: string) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`);
const commandOf = ({ argv }: Job) =>
  argv.length === 3 && argv[0] === "sh" && argv[1] === "-c" ? argv[2]! : argv.map(quoted).join(" ");

const Counts = ({ job }: { job: Job }) => (
  <>
    {ORDER.map((outcome) => !!job.counts[outcome] && <Status key={outcome} of={outcome} count={job.counts[outcome]} />)}
  </>
);

export function Jobs() {
  const id = route.use().path[1];
  const jobs = useApi<Job[]>("jobs", { on: jobsChanged });
  if (id) return <JobPage key={id} id={id} jobs={jobs} />;
  return (
    <Page
      title="Jobs"
      about="One command on many nodes, now or when they return."
      actions={
        <Button class="primary" icon="jobs" run={() => askJob()}>
          Run a command
        </Button>
      }
    >
      <Await for={jobs}>
        {(all) => (
          <Table
            rows={all}
            id={(job) => job.id}
            columns={{
              Command: (job) => (
                <a class="command" href={href(`jobs/${job.id}`)}>
                  {commandOf(job)}
                </a>
              ),
              State: (job) => <Status of={job.state} />,
              Nodes: (job) => <Counts job={job} />,
              By: (job) => job.owner,
              Started: (job) => <Time at={job.createdAt} />,
            }}
            empty={<Empty title="No jobs yet">Run a command on a tag, or select nodes on the Nodes page.</Empty>}
          />
        )}
      </Await>
    </Page>
  );
}

/** Nodes with the same result, trouble first. */
function grouped(results: Result[]) {
  const groups = new Map<string, { result: Result; nodes: Result[] }>();
  for (const result of results) {
    const key = JSON.stringify([result.outcome, result.exitCode, result.stdout, result.stderr, result.reason]);
    const group = groups.get(key) ?? { result, nodes: [] };
    group.nodes.push(result);
    groups.set(key, group);
  }
  const rank = ({ result }: { result: Result }) => ORDER.indexOf(result.outcome);
  return [...groups.values()].sort((a, b) => rank(a) - rank(b) || b.nodes.length - a.nodes.length);
}

function JobPage({ id, jobs }: { id: string; jobs: Loaded<Job[]> }) {
  const results = useApi<Result[]>(`jobs/${id}/results`, { on: jobsChanged });
  const job = jobs.data?.find((other) => other.id === id);
  const cancel = () =>
    confirm("Cancel this job?", "It starts on no more nodes, and is stopped where it runs.", "Cancel the job", () =>
      remove(`jobs/${id}`).then(jobs.reload),
    );
  return (
    <Page
      title="Job"
      about={
        job && (
          <>
            <Counts job={job} /> by {job.owner}, <Time at={job.createdAt} />
            {job.state === "cancelled" && "; cancelled"}
            {job.state === "queued" && (
              <>
                ; the queue ends <Time at={job.expiresAt} />
              </>
            )}
          </>
        )
      }
      actions={
        (job?.state === "running" || job?.state === "queued") && (
          <Button class="danger" run={cancel}>
            Cancel the job
          </Button>
        )
      }
    >
      {job && <pre class="output">$ {commandOf(job)}</pre>}
      <Await for={results}>
        {(all) => {
          const groups = grouped(all);
          return (
            <>
              {groups.slice(0, GROUPS_SHOWN).map((group) => (
                <Group key={group.result.nodeId} {...group} command={job && commandOf(job)} />
              ))}
              {groups.length > GROUPS_SHOWN && (
                <p class="about">
                  <code>limpet job show {id}</code> has {count(groups.length - GROUPS_SHOWN, "more result")}.
                </p>
              )}
            </>
          );
        }}
      </Await>
    </Page>
  );
}

function Group({ result, nodes, command }: { result: Result; nodes: Result[]; command?: string }) {
  const links = (some: Result[]) => (
    <div class="names">
      {some.map(({ nodeId, node }) => (
        <a key={nodeId} href={href(`nodes/${nodeId}`)}>
          {node}
        </a>
      ))}
    </div>
  );
  const again = () =>
    askJob(
      nodes.map(({ nodeId, node }) => ({ id: nodeId, name: node })),
      command,
    );
  return (
    <section class="card" aria-label={`${result.outcome} on ${count(nodes.length, "node")}`}>
      <header>
        <div>
          <Status of={result.outcome} /> {count(nodes.length, "node")}
          {!!result.exitCode && `, exit status ${result.exitCode}`}
        </div>
        {!["waiting", "running", "queued"].includes(result.outcome) && <Button run={again}>Run again</Button>}
      </header>
      {links(nodes.slice(0, NAMES_SHOWN))}
      {nodes.length > NAMES_SHOWN && (
        <details>
          <summary>{nodes.length - NAMES_SHOWN} more</summary>
          {links(nodes.slice(NAMES_SHOWN))}
        </details>
      )}
      {result.reason && <p class="about">{result.reason}</p>}
      {(result.stdout || result.stderr) && (
        <pre class="output" tabIndex={0}>
          {result.stdout}
          <span class="stderr">{result.stderr}</span>
        </pre>
      )}
      {result.truncated && <small>The output was longer than a job keeps.</small>}
    </section>
  );
}
