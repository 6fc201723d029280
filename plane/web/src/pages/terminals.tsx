import { useEffect, useRef } from "preact/hooks";
import { Shares, askShare } from "../access";
import { upload } from "../node/upload";
import { count } from "../format";
import { canWork, fleet } from "../nodes";
import { type Pane, PaneTable, askTerminal, endPane, hasEnded, paneTitle, usePanes } from "../panes";
import { go, href, route } from "../router";
import { Store } from "../store";
import { TerminalView } from "../terminal/view";
import { ask } from "../ui/dialog";
import { DropZone, UploadButton } from "../ui/drop";
import { Field } from "../ui/form";
import { Await, Button, Card, Empty, Loading, Page, useTitle } from "../ui/parts";

const MAX_TABS = 12;
const TABS_KEY = `limpet tabs ${location.pathname}`;
const tabs = new Store(sessionStorage.getItem(TABS_KEY)?.split(" ").filter(Boolean) ?? []);
tabs.subscribe((ids) => sessionStorage.setItem(TABS_KEY, ids.join(" ")));

export function Terminals() {
  const current = route.use().path[1];
  const panes = usePanes();
  const known = new Map(panes.data?.map((pane) => [pane.id, pane]));
  const open = tabs.use().flatMap((id) => known.get(id) ?? []);

  useEffect(() => {
    if (!current || tabs.value.includes(current)) return;
    tabs.set([...tabs.value, current].slice(-MAX_TABS));
    panes.reload();
  }, [current]);

  const close = (pane: Pane) => {
    const neighbour = open[open.indexOf(pane) + 1] ?? open[open.indexOf(pane) - 1];
    if (pane.id === current) go(neighbour ? `terminals/${neighbour.id}` : "terminals");
    tabs.set(tabs.value.filter((id) => id !== pane.id));
  };

  return (
    <div class="terminals">
      {open.length > 0 && (
        <nav class="tabs" aria-label="Open terminals">
          <a href={href("terminals")} aria-current={current ? undefined : "page"}>
            All
          </a>
          {open.map((pane) => (
            <span key={pane.id} class="tab">
              <a href={href(`terminals/${pane.id}`)} aria-current={pane.id === current ? "page" : undefined}>
                {paneTitle(pane)}
              </a>
              <Button class="quiet" icon="close" label="Close the tab and leave it running" run={() => close(pane)} />
            </span>
          ))}
          <Button class="quiet" icon="plus" label="New terminal" run={() => askTerminal()} />
        </nav>
      )}
      {open.map((pane) => (
        <Tab key={pane.id} pane={pane} shown={pane.id === current} close={() => close(pane)} />
      ))}
      {!current ? (
        <Page
          title="Terminals"
          about="A terminal keeps running on its board when you close its tab or the link drops."
          actions={
            <Button class="primary" icon="plus" run={() => askTerminal()}>
              New terminal
            </Button>
          }
        >
          <Await for={panes}>
            {(all) => (
              <PaneTable
                panes={all}
                empty={<Empty title="No terminals">Start one here, or from a node's row.</Empty>}
              />
            )}
          </Await>
          <Card title="Shared links">
            <Shares />
          </Card>
        </Page>
      ) : (
        !known.has(current) && (panes.busy ? <Loading /> : <Await for={panes}>{() => <Missing />}</Await>)
      )}
    </div>
  );
}

const Missing = () => (
  <Empty title="There is no such terminal">
    <p>It was ended, or you have no access to it.</p>
    <a href={href("terminals")}>See all terminals</a>
  </Empty>
);

function Title({ pane }: { pane: Pane }) {
  useTitle(paneTitle(pane));
  return null;
}

function askUpload(pane: Pane, files: File[]) {
  ask(
    `Upload ${files.length === 1 ? files[0]?.name : count(files.length, "file")} to ${pane.node}`,
    { action: "Upload", submit: (values) => void upload(pane.nodeId, values.text("directory"), files) },
    <Field
      label="Directory"
      name="directory"
      defaultValue="/tmp"
      hint="A file of the same name is replaced."
      required
    />,
  );
}

function Tab({ pane, shown, close }: { pane: Pane; shown: boolean; close: () => void }) {
  const node = fleet.use().nodes?.get(pane.nodeId);
  const take = node && canWork(node) ? (files: File[]) => askUpload(pane, files) : undefined;
  // A tab restored by a reload joins its terminal only once it is looked at.
  const seen = useRef(false);
  seen.current ||= shown;
  if (!seen.current) return null;
  return (
    <section hidden={!shown} aria-label={paneTitle(pane)}>
      {shown && <Title pane={pane} />}
      <DropZone take={take}>
        <TerminalView pane={pane.id} shown={shown}>
          {node && (
            <a class="button" href={href(`nodes/${node.id}`)}>
              Node
            </a>
          )}
          {take && (
            <>
              <UploadButton take={take} />
              {!hasEnded(pane) && (
                <Button icon="share" run={() => askShare({ pane: pane.id })}>
                  Share
                </Button>
              )}
              <Button class="danger" run={() => endPane(pane, close)}>
                {hasEnded(pane) ? "Clear" : "End"}
              </Button>
            </>
          )}
        </TerminalView>
      </DropZone>
    </section>
  );
}
