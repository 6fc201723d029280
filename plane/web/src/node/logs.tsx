import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { get, messageOf } from "../api";
import { absolute } from "../format";
import type { Node } from "../nodes";
import { Empty, Loading, Notice } from "../ui/parts";

const KEPT_CHARACTERS = 256 * 1024;
const POLL_MS = 3000;

export function Logs({ node }: { node: Node }) {
  const [log, setLog] = useState<{ text?: string; error?: string }>({});
  const view = useRef<HTMLPreElement>(null);
  const following = useRef(true);
  const online = node.status === "online";

  useEffect(() => {
    let [from, text, gone] = [0, "", !online];
    const poll = async () => {
      if (gone) return;
      let pause = POLL_MS;
      try {
        // A hidden tab spends none of a metered link.
        if (document.hidden) return;
        const part = await get<{ text: string; nextByte: number; size: number }>(`nodes/${node.id}/logs?from=${from}`);
        const rotated = part.size < from;
        if (rotated || (part.nextByte > from && part.nextByte < part.size)) pause = 100;
        text = rotated ? text : (text + part.text).slice(-KEPT_CHARACTERS);
        from = rotated ? 0 : part.nextByte;
        setLog({ text });
      } catch (error) {
        setLog((old) => ({ ...old, error: messageOf(error) }));
      } finally {
        setTimeout(() => void poll(), pause);
      }
    };
    void poll();
    return () => void (gone = true);
  }, [online]);

  useLayoutEffect(() => {
    if (following.current) view.current?.scrollTo(0, view.current.scrollHeight);
  }, [log.text]);

  if (!online && log.text === undefined)
    return <Empty title="The log is on the board">It shows here when the node is online.</Empty>;
  return (
    <>
      {log.error && <Notice tone="bad">{log.error}</Notice>}
      {log.text === undefined ? (
        !log.error && <Loading />
      ) : (
        <pre
          ref={view}
          class="output log"
          role="log"
          aria-label="The agent's log"
          tabIndex={0}
          onScroll={({ currentTarget: { scrollHeight, scrollTop, clientHeight } }) =>
            (following.current = scrollHeight - scrollTop - clientHeight < 24)
          }
        >
          {log.text
            ? log.text
                .trimEnd()
                .split("\n")
                .map((line, index) => <Line key={index} line={line} />)
            : "The agent has logged nothing yet."}
        </pre>
      )}
    </>
  );
}

function parse(line: string) {
  try {
    const { timestamp, level, message } = JSON.parse(line) as Record<string, unknown>;
    if (typeof timestamp === "string" && typeof level === "string" && typeof message === "string")
      return { timestamp, level, message };
  } catch {
    // Another program's agent may log plain text.
  }
}

function Line({ line }: { line: string }) {
  const entry = parse(line);
  if (!entry) return <div>{line}</div>;
  return (
    <div class={entry.level === "warn" || entry.level === "error" ? "stderr" : undefined}>
      <time title="By the board's clock">{absolute(entry.timestamp)}</time> {entry.message}
    </div>
  );
}
