import { post, provenUrl, put, useApi } from "../api";
import { ask } from "../ui/dialog";
import { Field, Form, type Values } from "../ui/form";
import { Await, Button, Card, Copyable, Facts, Notice, Page, Time } from "../ui/parts";
import { notify } from "../ui/toast";
import { duration } from "../format";

export const Settings = () => (
  <Page title="Settings">
    <div class="stack narrow">
      <Webhook />
      <Backups />
      <Card title="Metrics" about="Prometheus can scrape this address, with an API token as its bearer token.">
        <Copyable label="Metrics address" text={new URL("metrics", document.baseURI).href} />
      </Card>
    </div>
  </Page>
);

function Webhook() {
  const webhook = useApi<{ url: string | null; after: number }>("webhook");
  const { url, after } = webhook.data ?? {};
  const save = (to: string | null, seconds = after) => put("webhook", { url: to, after: seconds }).then(webhook.reload);
  const edit = () =>
    ask(
      "Webhook",
      { action: "Save", submit: (values) => save(values.text("url"), values.number("after")) },
      <>
        <Field
          label="URL"
          name="url"
          type="url"
          hint="It may hold a secret, so only its host is shown afterwards."
          required
        />
        <Field
          label="Wait, in seconds"
          name="after"
          type="number"
          min={0}
          defaultValue={`${after}`}
          hint="A board that is back sooner raises no alert."
        />
      </>,
    );
  return (
    <Card title="Alerts" about="The plane calls a webhook when a board goes offline or returns.">
      <Await for={webhook}>
        {() => (
          <>
            {url && <Facts facts={{ Calls: <code>{url}</code>, After: duration(after) }} />}
            <div class="buttons">
              <Button run={edit}>{url ? "Change" : "Set a webhook"}</Button>
              {url && (
                <>
                  <Button run={() => post("webhook/test").then(() => notify("The webhook took the test"))}>
                    Send a test
                  </Button>
                  <Button class="danger" run={() => save(null)}>
                    Turn off
                  </Button>
                </>
              )}
            </div>
          </>
        )}
      </Await>
    </Card>
  );
}

interface Schedule {
  dir: string | null;
  every: number;
  keep: number;
  lastAt: string | null;
  lastError: string | null;
}

function Backups() {
  const schedule = useApi<Schedule>("backup/schedule");
  const submit = async (values: Values) => {
    const every = Math.round(Number(values.text("hours")) * 3600);
    await put("backup/schedule", { dir: values.optional("dir") ?? null, every, keep: values.number("keep") });
    notify("Saved");
    schedule.reload();
  };
  return (
    <Card
      title="Backups"
      about="A backup holds the plane's keys. With it, boards return to a new server; keep it private."
      actions={
        <a class="button" href={provenUrl("backup")} download>
          Download one
        </a>
      }
    >
      <Await for={schedule}>
        {({ dir, every, keep, lastAt, lastError }) => (
          <Form action="Save the schedule" submit={submit}>
            {lastError && <Notice tone="bad">The last backup failed: {lastError}</Notice>}
            <Field
              label="Directory on the plane's host"
              name="dir"
              defaultValue={dir ?? ""}
              hint={
                dir ? (
                  <>
                    Last backup: <Time at={lastAt} otherwise="none yet" />
                  </>
                ) : (
                  "With none, no backups are scheduled."
                )
              }
            />
            <div class="pair">
              <Field
                label="Hours apart"
                name="hours"
                type="number"
                step="any"
                defaultValue={`${every / 3600}`}
                required
              />
              <Field label="Backups to keep" name="keep" type="number" min={1} defaultValue={`${keep}`} required />
            </div>
          </Form>
        )}
      </Await>
    </Card>
  );
}
