import type { ComponentChildren } from "preact";
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { NONE, byName, bytes, count, duration } from "../format";
import { BulkActions } from "../node/bulk";
import { NodeStatus } from "../node/status";
import { type Health, type Node, STATUSES, canWork, fleet, tagsOf } from "../nodes";
import { startTerminal } from "../panes";
import { filter, href, route } from "../router";
import { isAdmin } from "../session";
import { Icon } from "../ui/icon";
import { Button, Empty, Loading, Page, Tags, Time } from "../ui/parts";

/** Only the rows in view exist, so each has a fixed height, which the style sheet shares. */
const ROW_PX = 44;
const SPARE_ROWS = 8;

interface Column {
  id: string;
  heading: string;
  value: (node: Node) => string | number | null | undefined;
  cell: (node: Node) => ComponentChildren;
}

function measure(id: Exclude<keyof Health, "at">, heading: string, format: (value: number) => string): Column {
  const value = (node: Node) => (node.status === "online" ? node.health?.[id] : null);
  return { id, heading, value, cell: (node) => (value(node) == null ? NONE : format(value(node) ?? 0)) };
}

const NAME: Column = {
  id: "name",
  heading: "Name",
  value: (node) => node.name,
  cell: (node) => (
    <a href={href(`nodes/${node.id}`)} title={node.name}>
      {node.name}
    </a>
  ),
};

const COLUMNS: Column[] = [
  NAME,
  { id: "state", heading: "Status", value: (node) => node.status, cell: (node) => <NodeStatus node={node} /> },
  { id: "tags", heading: "Tags", value: (node) => node.tags.join() || null, cell: (node) => <Tags tags={node.tags} /> },
  { id: "model", heading: "Model", value: (node) => node.model, cell: (node) => node.model || node.arch || NONE },
  measure("uptime", "Uptime", duration),
  measure("load", "Load", (load) => load.toFixed(2)),
  measure("ramFree", "Free RAM", bytes),
  measure("flashFree", "Free flash", bytes),
  {
    id: "seen",
    heading: "Last seen",
    value: (node) => (node.status === "online" ? Number.MAX_SAFE_INTEGER : Date.parse(node.lastSeen ?? "") || null),
    cell: (node) => (node.status === "online" ? "now" : <Time at={node.lastSeen} otherwise="never" />),
  },
];

function sorted(nodes: Node[], order: string) {
  const column = COLUMNS.find(({ id }) => id === order.replace("-", "")) ?? NAME;
  const sign = order.startsWith("-") ? -1 : 1;
  return nodes.sort((first, second) => {
    const [a, b] = [column.value(first), column.value(second)];
    if (a == null || b == null) return Number(a == null) - Number(b == null);
    return sign * (typeof a === "number" && typeof b === "number" ? a - b : byName(String(a), String(b)));
  });
}

function matches(node: Node, words: string[]) {
  if (words.length === 0) return true;
  const { name, id, hostname, model, firmware, agentVersion, tags } = node;
  const text = [name, hostname, model, firmware, agentVersion, ...tags].join(" ").toLowerCase();
  return words.every((word) => text.includes(word) || word === id);
}

export function NodeList() {
  const { nodes: known } = fleet.use();
  const { query } = route.use();
  const [search, status, tag, order] = ["q", "status", "tag", "sort"].map((name) => query.get(name) ?? "");
  const [chosen, setChosen] = useState(new Set<string>());

  const all = useMemo(() => sorted([...(known?.values() ?? [])], order ?? ""), [known, order]);
  const tags = useMemo(() => tagsOf(all), [all]);
  const found = useMemo(() => {
    const words = search?.toLowerCase().split(/\s+/).filter(Boolean) ?? [];
    return all.filter((node) => (!tag || node.tags.includes(tag)) && matches(node, words));
  }, [all, search, tag]);
  const shown = status ? found.filter((node) => node.status === status) : found;
  // A bulk action never touches a node that the filters hide.
  const selected = shown.filter((node) => chosen.has(node.id));

  const add = isAdmin() && (
    <a class="button primary" href={href("add")}>
      <Icon name="plus" /> Add a node
    </a>
  );
  if (!known) return <Loading />;
  if (all.length === 0) {
    return (
      <Page title="Nodes">
        <Empty title="No nodes yet">
          <p>
            {isAdmin()
              ? "Paste one line on a board, and it appears here."
              : "Ask an admin to give you access to a node."}
          </p>
          {add}
        </Empty>
      </Page>
    );
  }
  return (
    <Page title="Nodes" actions={add}>
      <div class="toolbar">
        <Search value={search ?? ""} />
        <select aria-label="Tag" value={tag} onChange={(event) => filter({ tag: event.currentTarget.value })}>
          <option value="">All tags</option>
          {tags.map((name) => (
            <option key={name}>{name}</option>
          ))}
        </select>
        <div class="segments" role="group" aria-label="Status">
          {["", ...STATUSES].map((name) => {
            const total = name ? found.filter((node) => node.status === name).length : found.length;
            return (
              (total > 0 || name === status || !name) && (
                <button key={name} aria-pressed={name === status} onClick={() => filter({ status: name })}>
                  {name || "all"} <b>{total.toLocaleString()}</b>
                </button>
              )
            );
          })}
        </div>
      </div>
      {shown.length > 0 ? (
        <Rows
          key={query.toString().replace(/&?sort=[^&]*/, "")}
          {...{ shown, chosen, setChosen }}
          order={order || NAME.id}
        />
      ) : (
        <Empty title="No node matches">
          <a href={href("nodes")}>Show all {count(all.length, "node")}</a>
        </Empty>
      )}
      {selected.length > 0 && <BulkActions nodes={selected} clear={() => setChosen(new Set())} />}
    </Page>
  );
}

function Search({ value }: { value: string }) {
  const input = useRef<HTMLInputElement>(null);
  useEffect(() => {
    const focus = (event: KeyboardEvent) => {
      if (event.key !== "/" || document.activeElement?.matches("input:not([type=checkbox]), dialog *")) return;
      event.preventDefault();
      input.current?.select();
    };
    addEventListener("keydown", focus);
    return () => removeEventListener("keydown", focus);
  }, []);
  return (
    <input
      ref={input}
      type="search"
      aria-label="Search"
      aria-keyshortcuts="/"
      placeholder="Search names, models, tags"
      value={value}
      onInput={(event) => filter({ q: event.currentTarget.value })}
    />
  );
}

interface RowsProps {
  shown: Node[];
  order: string;
  chosen: Set<string>;
  setChosen: (chosen: Set<string>) => void;
}

function Rows({ shown, order, chosen, setChosen }: RowsProps) {
  const scroller = useRef<HTMLDivElement>(null);
  const anchor = useRef<string>(null);
  const [{ top, fit }, setView] = useState({ top: 0, fit: 0 });
  const look = () =>
    setView({ top: Math.floor((scroller.current?.scrollTop ?? 0) / ROW_PX), fit: Math.ceil(innerHeight / ROW_PX) });
  useLayoutEffect(() => {
    look();
    addEventListener("resize", look);
    return () => removeEventListener("resize", look);
  }, []);
  const first = Math.max(0, Math.min(top, shown.length - fit) - SPARE_ROWS);
  const inView = shown.slice(first, top + fit + SPARE_ROWS);

  const choose = (nodes: Node[], on: boolean) => {
    const next = new Set(chosen);
    for (const { id } of nodes) {
      if (on) next.add(id);
      else next.delete(id);
    }
    setChosen(next);
  };
  const toggle = (node: Node, extend: boolean) => {
    const to = shown.indexOf(node);
    const from = extend ? shown.findIndex(({ id }) => id === anchor.current) : -1;
    choose(from < 0 ? [node] : shown.slice(Math.min(from, to), Math.max(from, to) + 1), !chosen.has(node.id));
    anchor.current = node.id;
  };
  const everyone = shown.every((node) => chosen.has(node.id));
  const spacer = (rows: number) => <tr aria-hidden="true" style={{ height: `${rows * ROW_PX}px` }} />;

  return (
    <div class="table fleet" ref={scroller} onScroll={look}>
      <table aria-label="Nodes" aria-rowcount={shown.length + 1}>
        <thead>
          <tr>
            <th class="pick">
              <input
                type="checkbox"
                aria-label="Select all"
                checked={everyone}
                onChange={() => choose(shown, !everyone)}
              />
            </th>
            {COLUMNS.map(({ id, heading }) => (
              <th
                key={id}
                class={id}
                aria-sort={order === id ? "ascending" : order === `-${id}` ? "descending" : undefined}
              >
                <button onClick={() => filter({ sort: order === id ? `-${id}` : id })}>{heading}</button>
              </th>
            ))}
            <th class="go" aria-label="Actions" />
          </tr>
        </thead>
        <tbody>
          {spacer(first)}
          {inView.map((node, index) => (
            <tr key={node.id} class={chosen.has(node.id) ? "chosen" : undefined} aria-rowindex={first + index + 2}>
              <td class="pick">
                <input
                  type="checkbox"
                  aria-label={`Select ${node.name}`}
                  checked={chosen.has(node.id)}
                  onClick={(event) => toggle(node, event.shiftKey)}
                />
              </td>
              {COLUMNS.map(({ id, cell }) => (
                <td key={id} class={id}>
                  {cell(node)}
                </td>
              ))}
              <td class="go">
                {canWork(node) && (
                  <Button
                    class="quiet"
                    icon="terminal"
                    label={`Terminal on ${node.name}`}
                    run={() => startTerminal(node)}
                  />
                )}
              </td>
            </tr>
          ))}
          {spacer(shown.length - first - inView.length)}
        </tbody>
      </table>
    </div>
  );
}
