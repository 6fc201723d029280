import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { route } from "../router";
import { Store } from "../store";
import { Form, type FormProps } from "./form";
import { Icon } from "./icon";

interface Content {
  id: number;
  title: string;
  body: ComponentChildren;
}

const current = new Store<Content | null>(null);
let opened = 0;

export const closeDialog = () => current.set(null);
route.subscribe(closeDialog);

export const show = (title: string, body: ComponentChildren) => current.set({ id: ++opened, title, body });

/** A form that closes once `submit` succeeds, unless `submit` showed another dialog. */
export function DialogForm({ submit, ...form }: FormProps) {
  return (
    <Form
      {...form}
      cancel={closeDialog}
      submit={async (values) => {
        const mine = current.value;
        await submit(values);
        if (current.value === mine) closeDialog();
      }}
    />
  );
}

export const ask = (title: string, form: FormProps, fields: ComponentChildren) =>
  show(title, <DialogForm {...form}>{fields}</DialogForm>);

export const confirm = (title: string, consequence: string, action: string, submit: () => unknown) =>
  ask(title, { action, submit, danger: true }, <p>{consequence}</p>);

function Modal({ title, body }: Content) {
  const dialog = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => {
    const opener = document.activeElement;
    const element = dialog.current;
    element?.showModal();
    return () => {
      element?.close();
      if (opener instanceof HTMLElement) opener.focus();
    };
  }, []);
  // The close button comes last, so that the first field gets the focus.
  return (
    <dialog ref={dialog} aria-labelledby="dialog-title" onCancel={closeDialog}>
      <h2 id="dialog-title">{title}</h2>
      {body}
      <button class="quiet close" aria-label="Close" onClick={closeDialog}>
        <Icon name="close" />
      </button>
    </dialog>
  );
}

export function Dialogs() {
  const content = current.use();
  return content && <Modal key={content.id} {...content} />;
}
