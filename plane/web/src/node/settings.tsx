import { patch, post, remove } from "../api";
import type { Node } from "../nodes";
import { go } from "../router";
import { isAdmin } from "../session";
import { ask, confirm, show } from "../ui/dialog";
import { Check, Field, Form, Lines, type Values } from "../ui/form";
import { Button, Card, Copyable } from "../ui/parts";
import { notify } from "../ui/toast";
import { DELETING, DISABLING } from "./bulk";
import type { Detail } from "./overview";

const SERVICE_VERBS = {
  Restart: "The agent restarts and connects again.",
  Install: "The board starts the agent at every boot.",
  Stop: "The node goes offline, and stays so until someone starts the agent on the board or reboots it.",
  Uninstall: "The node goes offline, and does not come back after a reboot. Someone must then visit the board.",
};

export function NodeSettings({ node, detail, reload }: { node: Node; detail: Detail; reload: () => void }) {
  const path = `nodes/${node.id}`;
  const offline = node.status !== "online";

  const saved = async (change: Promise<unknown>, text = "Saved") => {
    await change;
    notify(text);
    reload();
  };

  const service = (name: string, consequence: string) =>
    ask(
      `${name} the agent's service?`,
      {
        action: name,
        danger: name === "Stop" || name === "Uninstall",
        submit: (values) =>
          saved(post(`${path}/service`, { verb: name.toLowerCase(), force: values.checked("force") }), `${name}: done`),
      },
      <>
        <p>{consequence}</p>
        {name !== "Install" && detail.runtime?.service.paneSafety !== "keeps" && (
          <Check label="Even if that ends its terminals" name="force" />
        )}
      </>,
    );

  const rotate = async (values: Values) => {
    const { nodeKey, message } = await post<{ nodeKey?: string; message: string }>(`${path}/rotate-key`, {
      now: values.checked("now"),
    });
    if (!nodeKey) return notify(message);
    show(
      "The node's new key",
      <>
        <p>{message}</p>
        <Copyable label="Command for the board" text={`limpet-agent configure --key ${nodeKey}`} />
      </>,
    );
  };

  const operation = (
    <div class="stack">
      <Card
        title="Maintenance"
        about={
          node.maintenance ? "On: the node takes no new terminals." : "While it is on, the node takes no new terminals."
        }
        actions={
          <Button run={() => post(`${path}/maintenance`, { on: !node.maintenance })}>
            Turn {node.maintenance ? "off" : "on"}
          </Button>
        }
      />
      <Card title="Debug logging" about="Adds detail to the agent's log.">
        <div class="buttons">
          {["on", "off"].map((state) => (
            <Button
              key={state}
              disabled={offline}
              run={() => saved(post(`${path}/log-level`, { debug: state === "on" }), `Debug logging is ${state}`)}
            >
              Turn {state}
            </Button>
          ))}
        </div>
      </Card>
      <Card title="Service" about="The agent's entry in the board's init system.">
        <div class="buttons">
          {Object.entries(SERVICE_VERBS).map(([name, consequence]) => (
            <Button key={name} disabled={offline} run={() => service(name, consequence)}>
              {name}
            </Button>
          ))}
        </div>
      </Card>
    </div>
  );
  if (!isAdmin()) return <div class="narrow">{operation}</div>;

  return (
    <div class="columns">
      <Card title="General">
        <Form
          action="Save"
          submit={(values) =>
            saved(
              patch(path, {
                name: values.text("name"),
                tags: values.words("tags"),
                heartbeat: values.number("heartbeat") ?? 0,
              }),
            )
          }
        >
          <Field label="Name" name="name" defaultValue={node.name} required />
          <Field
            label="Tags"
            name="tags"
            defaultValue={node.tags.join(" ")}
            hint="Separate tags with spaces or commas."
          />
          <Field
            label="Heartbeat, in seconds"
            name="heartbeat"
            type="number"
            min={1}
            placeholder="The default"
            defaultValue={String(node.heartbeat ?? "")}
            hint="A longer one spends less data, and notices a dead link later."
          />
        </Form>
      </Card>
      {operation}
      <Card title="Allowed directories">
        <Form action="Save" submit={(values) => saved(post(`${path}/allowed-dirs`, { dirs: values.lines("dirs") }))}>
          <Lines
            label="Directories, one a line"
            name="dirs"
            defaultValue={detail.allowedDirs?.join("\n")}
            hint="Where terminals may start. With none, anywhere."
          />
        </Form>
      </Card>
      <Card title="The plane's addresses">
        <Form action="Save" submit={(values) => saved(post(`${path}/urls`, { urls: values.lines("urls") }))}>
          <Lines
            label="URLs, one a line"
            name="urls"
            defaultValue={detail.urls?.join("\n")}
            hint="The board tries them in order, and keeps a change only once it has connected."
          />
        </Form>
      </Card>
      <Card
        title="Key"
        about="Give the board a new key for its link."
        actions={
          <Button
            run={() =>
              ask(
                `Rotate the key of ${node.name}?`,
                { action: "Rotate", submit: rotate },
                <Check
                  label="End the old key at once"
                  name="now"
                  hint="For a key that has leaked. The node stays offline until someone enters the new key on the board."
                />,
              )
            }
          >
            Rotate
          </Button>
        }
      />
      <Card
        title="Remove"
        about="Disable a stolen board. Delete a retired one."
        actions={
          <>
            <Button
              class="danger"
              disabled={node.status === "disabled"}
              run={() => confirm(`Disable ${node.name}?`, DISABLING, "Disable", () => post(`${path}/disable`))}
            >
              Disable
            </Button>
            <Button
              class="danger"
              run={() =>
                confirm(`Delete ${node.name}?`, DELETING, "Delete", () => remove(path).then(() => go("nodes")))
              }
            >
              Delete
            </Button>
          </>
        }
      />
    </div>
  );
}
