import { useState } from "preact/hooks";
import { useApi } from "../api";
import { absolute } from "../format";
import { filter, href, route, withQuery } from "../router";
import { Await, Button, Empty, Page } from "../ui/parts";
import { Table } from "../ui/table";

interface Entry {
  id: number;
  at: string;
  user: string;
  action: string;
  node: string | null;
  nodeId: string | null;
  detail: string;
  address: string | null;
}

const PAGE = 100;
const FILTERS = { user: "User", node: "Node", action: "Action" };

export function Audit() {
  const { query } = route.use();
  const filters = Object.fromEntries(Object.keys(FILTERS).map((name) => [name, query.get(name) ?? ""]));
  return (
    <Page title="Audit" about="Who did what, newest first.">
      <div class="toolbar">
        {Object.entries(FILTERS).map(([name, label]) => (
          <input
            key={`${name} ${filters[name]}`}
            type="search"
            aria-label={label}
            placeholder={label}
            defaultValue={filters[name]}
            onChange={(event) => filter({ [name]: event.currentTarget.value.trim() })}
          />
        ))}
      </div>
      <AuditLog key={query.toString()} query={filters} />
    </Page>
  );
}

export function AuditLog({ query }: { query: Record<string, string> }) {
  const [cursors, setCursors] = useState<number[]>([]);
  const entries = useApi<Entry[]>(
    withQuery("audit", { ...query, limit: `${PAGE}`, before: cursors.at(-1)?.toString() }),
  );
  return (
    <Await for={entries}>
      {(page) => (
        <>
          <Table
            rows={page}
            id={(entry) => entry.id}
            columns={{
              When: (entry) => <time>{absolute(entry.at)}</time>,
              Who: (entry) => entry.user,
              Action: (entry) => <code>{entry.action}</code>,
              Node: (entry) => entry.node && <a href={href(`nodes/${entry.nodeId}`)}>{entry.node}</a>,
              Detail: (entry) => entry.detail,
              From: (entry) => entry.address,
            }}
            empty={<Empty title="No entries">Nothing that was recorded matches.</Empty>}
          />
          {(cursors.length > 0 || page.length === PAGE) && (
            <div class="buttons">
              <Button disabled={cursors.length === 0} run={() => setCursors(cursors.slice(0, -1))}>
                Newer
              </Button>
              <Button disabled={page.length < PAGE} run={() => setCursors([...cursors, page.at(-1)!.id])}>
                Older
              </Button>
            </div>
          )}
        </>
      )}
    </Await>
  );
}
