import { provenUrl, put, remove, useApi } from "../api";
import { absolute, bytes, duration } from "../format";
import { href, route } from "../router";
import { Player } from "../terminal/player";
import { confirm } from "../ui/dialog";
import { Await, Button, Empty, Page, Status } from "../ui/parts";
import { Table } from "../ui/table";

interface Recording {
  id: string;
  node: string;
  user: string;
  startedAt: string;
  seconds: number;
  bytes: number;
  truncated: boolean;
  live: boolean;
}

const Download = ({ id }: { id: string }) => (
  <a class="button" href={provenUrl(`recordings/${id}`)} download={`${id}.cast`}>
    Download
  </a>
);

export function Recordings() {
  const id = route.use().path[1];
  const recordings = useApi<Recording[]>("recordings", { every: 10_000 });
  const setting = useApi<{ enabled: boolean }>("recording");
  if (id) {
    const one = recordings.data?.find((recording) => recording.id === id);
    return (
      <Page
        title="Recording"
        about={one && `${one.user} on ${one.node}, ${absolute(one.startedAt)}`}
        actions={<Download id={id} />}
      >
        <Player key={id} path={`recordings/${id}`} />
      </Page>
    );
  }
  const enabled = setting.data?.enabled;
  const drop = (recording: Recording) =>
    confirm("Delete this recording?", "It cannot be brought back.", "Delete", () =>
      remove(`recordings/${recording.id}`).then(recordings.reload),
    );
  return (
    <Page
      title="Recordings"
      about={setting.data && (enabled ? "Recording is on: the plane keeps what terminals show." : "Recording is off.")}
      actions={
        setting.data && (
          <Button run={() => put("recording", { enabled: !enabled }).then(setting.reload)}>
            Turn recording {enabled ? "off" : "on"}
          </Button>
        )
      }
    >
      <Await for={recordings}>
        {(all) => (
          <Table
            rows={all}
            id={(recording) => recording.id}
            columns={{
              Started: (recording) => <a href={href(`recordings/${recording.id}`)}>{absolute(recording.startedAt)}</a>,
              Node: (recording) => recording.node,
              User: (recording) => recording.user,
              Length: (recording) => (recording.live ? <Status of="running" /> : duration(recording.seconds)),
              Size: (recording) => bytes(recording.bytes) + (recording.truncated ? ", cut short" : ""),
            }}
            actions={(recording) => (
              <>
                <Download id={recording.id} />
                <Button class="danger" run={() => drop(recording)}>
                  Delete
                </Button>
              </>
            )}
            empty={
              <Empty title="No recordings">While recording is on, terminals that people open are listed here.</Empty>
            }
          />
        )}
      </Await>
    </Page>
  );
}
