import { post } from "../api";
import { ScopeField, describe, scopeOf } from "../node/scope";
import { go } from "../router";
import { ask } from "../ui/dialog";
import { Check, Choice, Field, Lines, type Values, lifetimes } from "../ui/form";

const shell = (line: string) => ["sh", "-c", line];

export function askJob(nodes?: { id: string; name: string }[], command = "") {
  const submit = async (values: Values) => {
    const { tag, ...scope } = scopeOf(values, nodes);
    const undo = values.optional("undo");
    const job = await post<{ id: string }>("jobs", {
      ...scope,
      tags: tag && [tag],
      argv: shell(values.text("command")),
      queue: values.number("queue"),
      timeout: values.number("timeout"),
      parallel: values.number("parallel"),
      maxFail: values.number("maxFail"),
      detach: values.checked("detach"),
      undo: undo && { argv: shell(undo), after: values.number("after") },
    });
    go(`jobs/${job.id}`);
  };
  ask(
    nodes ? `Run on ${describe(nodes)}` : "Run a command",
    { action: "Run", submit },
    <>
      <Lines
        label="Command"
        name="command"
        defaultValue={command}
        placeholder="uptime"
        hint="The board's sh runs it."
        required
      />
      {!nodes && <ScopeField />}
      <Choice
        label="If a node is offline"
        name="queue"
        options={[
          ["", "Skip it"],
          ...lifetimes("1 hour", "1 day", "7 days", "30 days").map(
            ([seconds, name]) => [seconds, `Run it if it returns within ${name}`] as const,
          ),
        ]}
      />
      <details open={!!command}>
        <summary>Limits and undo</summary>
        <div class="pair">
          <Field label="Nodes at once" name="parallel" type="number" min={1} />
          <Field label="Stop after failures" name="maxFail" type="number" min={1} />
        </div>
        <Field label="Time limit, in seconds" name="timeout" type="number" min={1} />
        <Check label="Keep running if the link drops" name="detach" hint="For sysupgrade or a reboot." />
        <div class="pair">
          <Field label="Undo command" name="undo" hint="The board runs it, unless it can connect afresh in time." />
          <Field label="Undo after, in seconds" name="after" type="number" min={1} defaultValue="120" />
        </div>
      </details>
    </>,
  );
}
