import { useEffect, useState } from "preact/hooks";
import { sentence } from "./format";
import { Store } from "./store";

export class ApiError extends Error {
  constructor(
    readonly status: number,
    readonly code: string,
    message: string,
  ) {
    super(message);
  }
}

/**
 * The half of a session that is not its cookie. Cookies ignore ports, so a board's page may share ours,
 * but it cannot read this origin's storage.
 */
const PROOF_KEY = `limpet proof ${location.pathname}`;
export const proof = new Store(localStorage.getItem(PROOF_KEY));

proof.subscribe((value) => (value ? localStorage.setItem(PROOF_KEY, value) : localStorage.removeItem(PROOF_KEY)));
addEventListener("storage", ({ key, newValue }) => {
  if (key === PROOF_KEY && newValue !== proof.value) proof.set(newValue);
});

const UNREACHABLE = "The plane cannot be reached. Check your connection, then try again.";

const url = (path: string) => new URL(`api/${path}`, document.baseURI);

/** An address with its proof in the query, for requests that can carry no header. */
export function provenUrl(path: string, by = proof.value) {
  const address = url(path);
  address.searchParams.set("proof", by ?? "");
  return address.href;
}

export const socket = (path: string, by?: string) => new WebSocket(provenUrl(path, by).replace(/^http/, "ws"));
export const messageOf = (error: unknown) => (error instanceof Error ? error.message : String(error));

function refusal(status: number, body: string) {
  try {
    const { code, message } = JSON.parse(body) as { code: string; message: string };
    return new ApiError(status, code, sentence(message));
  } catch {
    // A reverse proxy answers with a page of its own.
    return new ApiError(status, "", `The server answered ${status}. Check the plane and any proxy in front of it.`);
  }
}

export async function text(path: string, method = "GET", json?: object) {
  const sent = proof.value;
  const headers = { ...(sent && { "x-limpet-proof": sent }), ...(json && { "content-type": "application/json" }) };
  const response = await fetch(url(path), { method, headers, body: json && JSON.stringify(json) }).catch(() => {
    throw new ApiError(0, "", UNREACHABLE);
  });
  const body = await response.text();
  if (response.status === 401 && !path.startsWith("auth/") && sent === proof.value) proof.set(null);
  if (!response.ok) throw refusal(response.status, body);
  return body;
}

const call =
  (method: string) =>
  async <T = unknown>(path: string, body?: object): Promise<T> =>
    JSON.parse((await text(path, method, body)) || "null") as T;

export const get = call("GET");
export const post = call("POST");
export const put = call("PUT");
export const patch = call("PATCH");
export const remove = call("DELETE");

/** XMLHttpRequest, because fetch reports no progress on a body that it sends. */
export function putFile(path: string, file: Blob, progress: (sent: number) => void, signal: AbortSignal) {
  return new Promise<void>((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("PUT", url(path));
    request.setRequestHeader("x-limpet-proof", proof.value ?? "");
    request.upload.onprogress = (event) => progress(event.loaded);
    request.onload = () => (request.status < 300 ? resolve() : reject(refusal(request.status, request.responseText)));
    request.onerror = () => reject(new ApiError(0, "", UNREACHABLE));
    request.onabort = () => reject(new Error("The upload was cancelled."));
    signal.onabort = () => request.abort();
    request.send(file);
  });
}

export interface Loaded<T> {
  data?: T;
  error?: string;
  /** A reload was asked for, and has not been answered. */
  busy?: boolean;
  reload: () => void;
}

interface Refresh {
  /** Milliseconds between an answer and the next request. */
  every?: number;
  on?: Store<null>;
}

/** Reads `path`, one request at a time, and keeps the last answer on show while it reads again. */
export function useApi<T>(path: string | null, { every, on }: Refresh = {}): Loaded<T> {
  const [state, setState] = useState<{ path?: string; data?: T; error?: string; busy?: boolean }>({});
  const [asked] = useState(() => new Store(null));

  useEffect(() => {
    if (path === null) return;
    let phase: "idle" | "busy" | "stale" | "gone" = "idle";
    let timer: number | undefined;
    const load = () => {
      if (phase !== "idle") return void (phase = "stale");
      phase = "busy";
      clearTimeout(timer);
      const finish = (answer: { data: T } | { error: string }) => {
        if (phase === "gone") return;
        const stale = phase === "stale";
        setState((old) => ({ path, data: old.path === path ? old.data : undefined, busy: stale, ...answer }));
        phase = "idle";
        if (stale) load();
        else if (every) timer = setTimeout(load, every);
      };
      get<T>(path).then(
        (data) => finish({ data }),
        (error) => finish({ error: messageOf(error) }),
      );
    };
    load();
    const stops = [asked.subscribe(load), on?.subscribe(load)];
    return () => {
      phase = "gone";
      clearTimeout(timer);
      for (const stop of stops) stop?.();
    };
  }, [path, every, on]);

  const reload = () => {
    setState((old) => ({ ...old, busy: true }));
    asked.set(null);
  };
  return { ...(state.path === path && state), reload };
}
