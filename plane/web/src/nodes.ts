// The fleet as the plane's event socket reports it.
import { get, messageOf, socket } from "./api";
import { Store } from "./store";

export const STATUSES = ["online", "offline", "held", "pending", "disabled"] as const;

export interface Health {
  at: string;
  uptime: number;
  load: number;
  ramFree: number;
  ramTotal: number;
  flashFree: number;
  tmpFree: number;
  clockError: number;
}

export interface Node {
  id: string;
  name: string;
  status: (typeof STATUSES)[number];
  tags: string[];
  profile: string;
  os: string | null;
  arch: string | null;
  hostname: string | null;
  agentVersion: string | null;
  model: string | null;
  firmware: string | null;
  target: string | null;
  lastSeen: string | null;
  connectedAt: string | null;
  createdAt: string;
  heldReason: string | null;
  clone: boolean;
  maintenance: boolean;
  heartbeat: number | null;
  linkBytes: number | null;
  access: "view" | "edit" | "admin";
  health: Health | null;
}

type Event = { type: "node"; node: Node } | { type: "nodeGone"; id: string } | { type: "panes" | "jobs" | "resync" };

export const fleet = new Store<{ nodes?: Map<string, Node>; error?: string }>({});
export const panesChanged = new Store(null);
export const jobsChanged = new Store(null);

/** A large fleet sends many events a second, and they are drawn together. */
const BATCH_MS = 200;
const MAX_RETRY_MS = 10_000;

/** Keeps `fleet` current until the returned function is called. */
export function followFleet() {
  let events: WebSocket;
  let changes = new Map<string, Node | null>();
  let listing = 0;
  let listed = false;
  let retry = 250;
  let retryTimer: number | undefined;

  const draw = () => {
    if (!listed || changes.size === 0) return;
    const nodes = new Map(fleet.value.nodes);
    for (const [id, node] of changes) {
      if (node) nodes.set(id, node);
      else nodes.delete(id);
    }
    changes = new Map();
    fleet.set({ ...fleet.value, nodes });
  };

  // Events that arrive while the listing is on its way are held, then laid over it.
  const list = async (error?: string) => {
    const mine = ++listing;
    listed = false;
    changes.clear();
    try {
      const nodes = await get<Node[]>("nodes");
      if (mine !== listing) return;
      listed = true;
      fleet.set({ nodes: new Map(nodes.map((node) => [node.id, node])), error });
      panesChanged.set(null);
      jobsChanged.set(null);
    } catch (failure) {
      if (mine !== listing) return;
      fleet.set({ ...fleet.value, error: messageOf(failure) });
      events.close();
    }
  };

  const connect = () => {
    events = socket("events");
    events.onopen = () => void list();
    events.onmessage = ({ data }: MessageEvent<string>) => {
      const event = JSON.parse(data) as Event;
      if (event.type === "node") changes.set(event.node.id, event.node);
      else if (event.type === "nodeGone") changes.set(event.id, null);
      else if (event.type === "panes") panesChanged.set(null);
      else if (event.type === "jobs") jobsChanged.set(null);
      else if (event.type === "resync") void list();
    };
    events.onclose = () => {
      if (listed && !fleet.value.error) retry = 250;
      retry = Math.min(retry * 2, MAX_RETRY_MS);
      retryTimer = setTimeout(connect, retry);
      // A refused WebSocket gives no reason. The listing does, and finds an ended session.
      void list("Live updates are interrupted. If this lasts, check that your proxy passes WebSockets.");
    };
  };

  connect();
  const drawTimer = setInterval(draw, BATCH_MS);
  return () => {
    listing++;
    clearInterval(drawTimer);
    clearTimeout(retryTimer);
    events.onclose = null;
    events.close();
    fleet.set({});
  };
}

export const useNodes = () => [...(fleet.use().nodes?.values() ?? [])];
export const canEdit = (node: Node) => node.access !== "view";
export const canWork = (node: Node) => canEdit(node) && node.status === "online";
export const tagsOf = (nodes: Node[]) => [...new Set(nodes.flatMap((node) => node.tags))].sort();
