import { put, remove, useApi } from "../api";
import { ask, confirm } from "../ui/dialog";
import { Check, Field, Lines, type Values } from "../ui/form";
import { Await, Button, Page, Status } from "../ui/parts";
import { Table } from "../ui/table";

export interface Program {
  id: string;
  name: string;
  binary: string;
  args: string[];
  env: Record<string, string>;
  envOverride?: string;
  knownPaths?: string[];
  enabled: boolean;
  builtIn: boolean;
}

function variable(line: string) {
  const at = line.indexOf("=");
  if (at < 1) throw new Error(`Write each variable as NAME=value, unlike "${line}".`);
  return [line.slice(0, at).trim(), line.slice(at + 1)] as const;
}

export function Programs() {
  const programs = useApi<Program[]>("programs");

  const edit = (program?: Program) => {
    const submit = async (values: Values) => {
      const id = values.text("id").toLowerCase();
      if (!program && programs.data?.some((other) => other.id === id))
        throw new Error(`A program has the id ${id} already.`);
      await put(`programs/${encodeURIComponent(id)}`, {
        name: values.text("name"),
        binary: values.text("binary"),
        args: values.lines("args"),
        env: Object.fromEntries(values.lines("env").map(variable)),
        envOverride: program?.envOverride,
        knownPaths: values.lines("knownPaths"),
        enabled: values.checked("enabled"),
      });
      programs.reload();
    };
    const env = Object.entries(program?.env ?? {}).map(([name, value]) => `${name}=${value}`);
    ask(
      program ? `Edit ${program.name}` : "Add a program",
      { action: "Save", submit },
      <>
        <div class="pair">
          <Field label="Name" name="name" defaultValue={program?.name} placeholder="System log" required />
          <Field label="Id" name="id" defaultValue={program?.id} readOnly={!!program} placeholder="syslog" required />
        </div>
        <Field
          label="Binary"
          name="binary"
          defaultValue={program?.binary}
          placeholder="logread"
          hint="Looked up on each board's PATH."
          required
        />
        <div class="pair">
          <Lines label="Arguments, one a line" name="args" defaultValue={program?.args.join("\n")} placeholder="-f" />
          <Lines label="Environment" name="env" defaultValue={env.join("\n")} placeholder="NAME=value" />
        </div>
        <Lines
          label="Other places under the board's home, one a line"
          name="knownPaths"
          rows={2}
          defaultValue={program?.knownPaths?.join("\n")}
        />
        <Check label="Enabled" name="enabled" initial={program?.enabled ?? true} />
      </>,
    );
  };
  const drop = ({ id, name }: Program) =>
    confirm(`Delete ${name}?`, "Terminals that run it now carry on.", "Delete", () =>
      remove(`programs/${id}`).then(programs.reload),
    );

  return (
    <Page
      title="Programs"
      about="What a new terminal can run, on the boards that have it."
      actions={
        <Button class="primary" icon="plus" run={() => edit()}>
          Add a program
        </Button>
      }
    >
      <Await for={programs}>
        {(all) => (
          <Table
            rows={all}
            id={(program) => program.id}
            columns={{
              Name: (program) => program.name,
              Id: (program) => <code>{program.id}</code>,
              Command: ({ builtIn, binary, args }) =>
                builtIn ? "The board's login shell" : <code>{[binary, ...args].join(" ")}</code>,
              State: (program) => <Status of={program.enabled ? "active" : "off"} />,
            }}
            actions={(program) =>
              !program.builtIn && (
                <>
                  <Button run={() => edit(program)}>Edit</Button>
                  <Button class="danger" run={() => drop(program)}>
                    Delete
                  </Button>
                </>
              )
            }
            empty="There are no programs."
          />
        )}
      </Await>
    </Page>
  );
}
