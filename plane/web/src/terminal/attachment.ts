// One viewer's socket to a pane. It redials until the pane ends or the plane refuses.
import { socket } from "../api";
import { Store } from "../store";
import type { Screen } from "./screen";

export interface View {
  link: "connecting" | "running" | "unreachable" | "reconnecting" | "exited" | "refused";
  canType: boolean;
  viewers: { name: string; canType: boolean }[];
  grid?: { cols: number; rows: number };
  exitCode?: number | null;
  refusal?: string;
}

type Message =
  | { type: "replay" }
  | { type: "grid"; cols: number; rows: number }
  | { type: "presence"; viewers: View["viewers"] }
  | { type: "state"; state: "running" | "unreachable"; canType: boolean }
  | { type: "exit"; exitCode: number | null }
  | { type: "error"; message: string };

const INPUT_CHUNK = 16 * 1024;
/** A viewer this far behind redials, and starts from the current screen. */
const MAX_UNDRAWN = 8 * 1024 * 1024;
const MAX_RETRY_MS = 5000;
/** Device attributes, status, cursor position, modes, colours and settings. */
// eslint-disable-next-line no-control-regex
const ANSWER = /^\x1b(\[[?>]?[\d;]+([cnR]|\$y)$|[\]P]\d)/;
const ANSWERING_MS = 5000;

export class Attachment {
  readonly view = new Store<View>({ link: "connecting", canType: false, viewers: [] });
  #socket?: WebSocket;
  #timer?: number;
  #retryMs = 0;
  #undrawn = 0;
  #typedAt = -Infinity;
  #size = { cols: 80, rows: 24, visible: true, pinned: false };

  constructor(
    private readonly pane: string,
    private readonly screen: Screen,
    private readonly proof?: string,
  ) {}

  connect() {
    const { cols, rows } = this.#measure();
    const opened = socket(`panes/${this.pane}/attach?cols=${cols}&rows=${rows}`, this.proof);
    opened.binaryType = "arraybuffer";
    opened.onopen = () => this.offer();
    opened.onmessage = ({ data }: MessageEvent<string | ArrayBuffer>) =>
      typeof data === "string" ? this.#obey(JSON.parse(data) as Message) : this.#draw(new Uint8Array(data));
    opened.onclose = () => this.#redial();
    this.#socket = opened;
  }

  close() {
    clearTimeout(this.#timer);
    if (!this.#socket) return;
    this.#socket.onclose = this.#socket.onmessage = this.#socket.onopen = null;
    this.#socket.close();
  }

  /** Tells the plane how much room this viewer has. The plane answers with the grid that all viewers share. */
  offer(change: { visible?: boolean; pinned?: boolean } = {}) {
    Object.assign(this.#size, change);
    this.#send(JSON.stringify({ type: "size", ...this.#measure() }));
  }

  /** Keys typed while the link is down are dropped: they would run later against a screen nobody saw. */
  type(keys: Uint8Array<ArrayBuffer>) {
    const { link, canType } = this.view.value;
    if (link !== "running" || !canType) return;
    for (let at = 0; at < keys.length; at += INPUT_CHUNK) this.#send(keys.subarray(at, at + INPUT_CHUNK));
  }

  /**
   * A program asks the terminal once, but every viewer's screen answers. Among several typists, only the one
   * who has just typed passes an answer on.
   */
  input(keys: string) {
    if (!ANSWER.test(keys)) this.#typedAt = performance.now();
    const alone = this.view.value.viewers.filter(({ canType }) => canType).length <= 1;
    if (alone || performance.now() - this.#typedAt < ANSWERING_MS) this.type(new TextEncoder().encode(keys));
  }

  #measure() {
    const room = this.screen.terminal.element?.offsetParent ? this.screen.capacity() : undefined;
    return Object.assign(this.#size, room?.cols && room.rows ? room : {});
  }

  #send(data: string | Uint8Array<ArrayBuffer>) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(data);
  }

  #update(change: Partial<View>) {
    this.view.set({ ...this.view.value, ...change });
  }

  #redial() {
    this.close();
    this.#update({ link: "reconnecting", viewers: [] });
    this.#retryMs = Math.min(this.#retryMs * 2 + 250, MAX_RETRY_MS);
    this.#timer = setTimeout(() => this.connect(), this.#retryMs);
  }

  #draw(output: Uint8Array) {
    if (this.#undrawn > MAX_UNDRAWN) return this.#redial();
    this.#undrawn += output.length;
    this.screen.terminal.write(output, () => (this.#undrawn -= output.length));
  }

  #obey(message: Message) {
    // xterm.js parses later, so a reset or a resize must queue behind the output that came before it.
    const { terminal } = this.screen;
    switch (message.type) {
      case "replay":
        return terminal.write("", () => terminal.reset());
      case "grid":
        terminal.write("", () => terminal.resize(message.cols, message.rows));
        return this.#update({ grid: message });
      case "presence":
        return this.#update({ viewers: message.viewers });
      case "state":
        this.#retryMs = 0;
        return this.#update({ link: message.state, canType: message.canType });
      case "exit":
        this.close();
        return this.#update({ link: "exited", exitCode: message.exitCode, viewers: [] });
      case "error":
        this.close();
        return this.#update({ link: "refused", refusal: message.message, viewers: [] });
    }
  }
}
