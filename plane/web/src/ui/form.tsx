import type { ComponentChildren, JSX } from "preact";
import { useId, useState } from "preact/hooks";
import { messageOf } from "../api";

/** What a form holds, with the stray spaces of pasted text removed. */
export class Values {
  constructor(private readonly data: FormData) {}

  raw(name: string) {
    return (this.data.get(name) as string | null) ?? "";
  }
  text(name: string) {
    return this.raw(name).trim();
  }
  optional(name: string) {
    return this.text(name) || undefined;
  }
  number(name: string) {
    return this.text(name) ? Number(this.text(name)) : undefined;
  }
  checked(name: string) {
    return this.data.has(name);
  }
  words(name: string) {
    return this.raw(name)
      .split(/[\s,]+/)
      .filter(Boolean);
  }
  lines(name: string) {
    return this.raw(name)
      .split("\n")
      .map((line) => line.trim())
      .filter(Boolean);
  }
}

export interface FormProps {
  action: string;
  submit: (values: Values) => unknown;
  danger?: boolean;
  cancel?: () => void;
  children?: ComponentChildren;
}

/** Shows a refusal beside the fields, which keep what was typed. */
export function Form({ action, submit, danger, cancel, children }: FormProps) {
  const [state, setState] = useState<{ busy?: boolean; error?: string }>({});
  const send = async (form: HTMLFormElement) => {
    setState({ busy: true });
    try {
      await submit(new Values(new FormData(form)));
      setState({});
    } catch (error) {
      setState({ error: messageOf(error) });
    }
  };
  return (
    <form
      onSubmit={(event) => {
        event.preventDefault();
        if (!state.busy) void send(event.currentTarget);
      }}
    >
      {children}
      {state.error && (
        <p class="notice bad" role="alert">
          {state.error}
        </p>
      )}
      <div class="buttons">
        {cancel && (
          <button type="button" onClick={cancel}>
            Cancel
          </button>
        )}
        <button class={danger ? "primary danger" : "primary"} aria-busy={state.busy}>
          {action}
        </button>
      </div>
    </form>
  );
}

interface Labelled {
  label: string;
  name: string;
  hint?: ComponentChildren;
}

function Labelled(props: Omit<Labelled, "name"> & { control: (ids: object) => JSX.Element }) {
  const id = useId();
  return (
    <div class="field">
      <label for={id}>{props.label}</label>
      {props.control({ id, "aria-describedby": props.hint ? `${id}-hint` : undefined })}
      {props.hint && <small id={`${id}-hint`}>{props.hint}</small>}
    </div>
  );
}

const LITERAL = { autocapitalize: "off", autocomplete: "off", spellcheck: false } as const;

export const Field = ({ label, hint, ...input }: Labelled & JSX.IntrinsicElements["input"]) => (
  <Labelled label={label} hint={hint} control={(ids) => <input {...LITERAL} {...input} {...ids} />} />
);

export const Lines = ({ label, hint, ...area }: Labelled & JSX.IntrinsicElements["textarea"]) => (
  <Labelled label={label} hint={hint} control={(ids) => <textarea rows={3} {...LITERAL} {...area} {...ids} />} />
);

export type Options = (readonly [value: string | number, label: string])[];

/** The first option is the default. */
export const Choice = (props: Labelled & { options: Options; change?: (value: string) => void }) => (
  <Labelled
    {...props}
    control={(ids) => (
      <select name={props.name} onChange={(event) => props.change?.(event.currentTarget.value)} {...ids}>
        {props.options.map(([value, label]) => (
          <option key={value} value={value}>
            {label}
          </option>
        ))}
      </select>
    )}
  />
);

export const Check = ({ label, name, hint, initial }: Labelled & { initial?: boolean }) => (
  <label class="check">
    <input type="checkbox" name={name} defaultChecked={initial} />
    <span>
      {label}
      {hint && <small>{hint}</small>}
    </span>
  </label>
);

const LIFETIMES = {
  never: "",
  "5 minutes": 300,
  "1 hour": 3600,
  "8 hours": 8 * 3600,
  "1 day": 86400,
  "7 days": 7 * 86400,
  "30 days": 30 * 86400,
  "1 year": 365 * 86400,
};

/** Options whose values are seconds. */
export const lifetimes = (...names: (keyof typeof LIFETIMES)[]): Options =>
  names.map((name) => [LIFETIMES[name], name]);
