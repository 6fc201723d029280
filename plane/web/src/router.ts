// Routes live in the fragment, so the console works under any subpath and a link's secret reaches no proxy's log.
import { Store } from "./store";

type Query = Record<string, string | undefined>;

function read() {
  const [path = "", query] = location.hash.replace(/^#\/?/, "").split("?");
  return { path: path.split("/"), query: new URLSearchParams(query) };
}

export const route = new Store(read());
addEventListener("hashchange", () => route.set(read()));

export function withQuery(path: string, query: Query = {}) {
  const text = new URLSearchParams(Object.entries(query).filter((pair): pair is [string, string] => !!pair[1]));
  return text.toString() ? `${path}?${text}` : path;
}

export const href = (path: string, query?: Query) => withQuery(`#/${path}`, query);

export function go(path: string, query?: Query) {
  location.hash = href(path, query);
}

/** Like `go`, but leaves no entry in the history. */
export function replace(path: string, query?: Query) {
  history.replaceState(null, "", href(path, query));
  route.set(read());
}

/** Changes some of the current page's filters. */
export function filter(change: Query) {
  replace(route.value.path.join("/"), { ...Object.fromEntries(route.value.query), ...change });
}
