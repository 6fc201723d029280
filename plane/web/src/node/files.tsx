import { provenUrl, useApi } from "../api";
import { byName, bytes } from "../format";
import type { Node } from "../nodes";
import { go, href, route, withQuery } from "../router";
import { confirm } from "../ui/dialog";
import { DropZone, UploadButton } from "../ui/drop";
import { Icon } from "../ui/icon";
import { Await, Button, Empty, Notice, Time } from "../ui/parts";
import { Table } from "../ui/table";
import { filePath, upload } from "./upload";

interface Entry {
  name: string;
  path: string;
  kind: string;
  size?: number | null;
  mode?: number | null;
  /** Unix seconds. */
  modified?: number | null;
}

interface Listing {
  path: string;
  parent: string | null;
  entries: Entry[];
  truncated: boolean;
}

const isDirectory = (entry: Entry) => entry.kind === "dir";
const permissions = (mode: number) =>
  [..."rwxrwxrwx"].map((letter, bit) => (mode & (0o400 >> bit) ? letter : "-")).join("");

export function Files({ node }: { node: Node }) {
  const here = `nodes/${node.id}/files`;
  const asked = route.use().query.get("path") ?? "";
  const online = node.status === "online";
  const listing = useApi<Listing>(online ? withQuery(here, { path: asked }) : null);
  const { data } = listing;
  if (!online) return <Empty title="The files are on the board">They show here when the node is online.</Empty>;

  const take =
    data &&
    ((files: File[]) => {
      const start = () => void upload(node.id, data.path, files).then(listing.reload);
      const taken = files.map(({ name }) => name).filter((name) => data.entries.some((entry) => entry.name === name));
      if (taken.length === 0) return start();
      confirm("Replace files on the board?", `${data.path} already holds ${taken.join(", ")}.`, "Replace", start);
    });

  const link = (entry: Entry) =>
    entry.kind === "other" ? (
      <span class="entry">
        <Icon name="file" /> {entry.name}
      </span>
    ) : isDirectory(entry) ? (
      <a class="entry" href={href(here, { path: entry.path })}>
        <Icon name="folder" /> {entry.name}
      </a>
    ) : (
      <a class="entry" href={provenUrl(filePath(node.id, entry.path))} download={entry.name}>
        <Icon name="file" /> {entry.name}
      </a>
    );

  return (
    <DropZone take={take}>
      <div class="toolbar">
        <Button disabled={!data?.parent} run={() => go(here, { path: data?.parent ?? "/" })}>
          Up
        </Button>
        <input
          key={data?.path ?? asked}
          class="path"
          aria-label="Directory"
          placeholder="/etc"
          defaultValue={data?.path ?? asked}
          autocapitalize="off"
          spellcheck={false}
          onKeyDown={(event) => event.key === "Enter" && go(here, { path: event.currentTarget.value.trim() })}
        />
        <Button run={listing.reload}>Refresh</Button>
        {take && <UploadButton take={take} />}
      </div>
      <Await for={listing}>
        {({ entries, truncated }) => (
          <div class="files">
            {truncated && (
              <Notice>This directory holds more than the board lists. Use a terminal to see the rest.</Notice>
            )}
            <Table
              rows={entries.toSorted(
                (a, b) => Number(isDirectory(b)) - Number(isDirectory(a)) || byName(a.name, b.name),
              )}
              id={(entry) => entry.name}
              columns={{
                Name: link,
                Size: (entry) => !isDirectory(entry) && bytes(entry.size),
                Mode: (entry) => entry.mode != null && <code>{permissions(entry.mode)}</code>,
                Modified: (entry) => <Time at={entry.modified && entry.modified * 1000} />,
              }}
              empty={<Empty title="This directory is empty">Drop files here to upload them.</Empty>}
            />
          </div>
        )}
      </Await>
    </DropZone>
  );
}
