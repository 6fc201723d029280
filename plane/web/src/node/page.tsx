import { useEffect } from "preact/hooks";
import { post, useApi } from "../api";
import { type Node, canEdit, canWork, fleet, useNodes } from "../nodes";
import { AuditLog } from "../pages/audit";
import { askJob } from "../pages/new-job";
import { askRollout } from "../pages/updates";
import { startTerminal } from "../panes";
import { href, replace, route } from "../router";
import { isAdmin } from "../session";
import { DialogForm, show } from "../ui/dialog";
import { Choice } from "../ui/form";
import { Await, Button, Empty, Loading, Notice, Page, Tabs, Tags, Time } from "../ui/parts";
import { Files } from "./files";
import { Logs } from "./logs";
import { type Detail, Overview } from "./overview";
import { NodeSettings } from "./settings";
import { NodeSharing } from "./sharing";
import { NodeStatus } from "./status";
import { openWeb } from "./web";

export function NodePage({ id }: { id: string }) {
  const { nodes } = fleet.use();
  const node = nodes?.get(id);
  if (node) return <Known node={node} />;
  if (!nodes) return <Loading />;
  return (
    <Empty title="There is no such node">
      <p>It was deleted, or you have no access to it.</p>
      <a href={href("nodes")}>Go to your nodes</a>
    </Empty>
  );
}

function Known({ node }: { node: Node }) {
  const base = `nodes/${node.id}`;
  const tab = route.use().path[2] ?? "";
  const detail = useApi<Detail>(base);
  useEffect(detail.reload, [node.connectedAt]);

  const tabs = [
    { path: "", label: "Overview", open: true, body: (data: Detail) => <Overview node={node} detail={data} /> },
    { path: "files", label: "Files", open: canEdit(node), body: () => <Files node={node} /> },
    { path: "logs", label: "Logs", open: canEdit(node), body: () => <Logs node={node} /> },
    { path: "sharing", label: "Sharing", open: canEdit(node), body: () => <NodeSharing node={node} /> },
    { path: "activity", label: "Activity", open: isAdmin(), body: () => <AuditLog query={{ node: node.id }} /> },
    {
      path: "settings",
      label: "Settings",
      open: canEdit(node),
      body: (data: Detail) => <NodeSettings node={node} detail={data} reload={detail.reload} />,
    },
  ].filter(({ open }) => open);
  const current = tabs.find(({ path }) => path === tab) ?? tabs[0]!;

  return (
    <Page
      title={node.name}
      about={
        <>
          <NodeStatus node={node} /> <Tags tags={node.tags} />
        </>
      }
      actions={
        canEdit(node) && (
          <>
            <Button icon="jobs" run={() => askJob([node])}>
              Run
            </Button>
            <Button icon="web" disabled={!canWork(node)} run={() => openWeb(node)}>
              Web interface
            </Button>
            <Button class="primary" icon="terminal" disabled={!canWork(node)} run={() => startTerminal(node)}>
              Terminal
            </Button>
          </>
        )
      }
    >
      <Trouble node={node} />
      <Tabs tabs={tabs.map(({ path, label }) => [`${base}/${path}`, label])} current={`${base}/${current.path}`} />
      <Await for={detail}>{current.body}</Await>
    </Page>
  );
}

/** Why the node cannot be used, with the way out. */
function Trouble({ node }: { node: Node }) {
  const notice = (text: string, action: string, run: () => unknown) => (
    <Notice>
      <span>{text}</span>
      {isAdmin() && <Button run={run}>{action}</Button>}
    </Notice>
  );
  switch (node.status) {
    case "pending":
      return notice("This board waits for an admin's approval.", "Approve", () => askApproval(node));
    case "held":
      return notice(`This board takes only an update: ${node.heldReason}`, "Update", () => askRollout([node]));
    case "disabled":
      return notice("This board is disabled and cannot connect.", "Enable", () => post(`nodes/${node.id}/enable`));
    case "offline":
      return (
        <Notice>
          <span>
            Offline, last seen <Time at={node.lastSeen} otherwise="never" />. The agent keeps redialling, and a queued
            command runs when it returns.
          </span>
        </Notice>
      );
    case "online":
      return node.clone ? (
        <Notice>More than one board uses this node's key. Enroll each copy again, so that it gets its own.</Notice>
      ) : null;
  }
}

export const askApproval = (node: Node) => show(`Approve ${node.name}`, <Approval node={node} />);

function Approval({ node }: { node: Node }) {
  const absent = useNodes().filter(({ status }) => status === "offline" || status === "disabled");
  return (
    <DialogForm
      action="Approve"
      submit={async (values) => {
        const into = values.optional("into");
        await post(`nodes/${node.id}/approve`, { into });
        if (into) replace(`nodes/${into}`);
      }}
    >
      <Choice
        label="Approve as"
        name="into"
        hint="A board that was reset or replaced can take over its old name, tags and history."
        options={[["", "A new node"], ...absent.map(({ id, name }) => [id, name] as const)]}
      />
    </DialogForm>
  );
}
