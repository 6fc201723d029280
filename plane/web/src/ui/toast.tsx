import { messageOf } from "../api";
import { Store } from "../store";
import { Icon } from "./icon";

interface Toast {
  text: string;
  failed?: boolean;
  progress?: number;
  cancel?: () => void;
}

const MAX_TOASTS = 5;
const toasts = new Store<Toast[]>([]);

export const redrawToasts = () => toasts.set(toasts.value);
export const dismiss = (toast: Toast) => toasts.set(toasts.value.filter((other) => other !== toast));

export function pin(toast: Toast) {
  const oldest = toasts.value.find((other) => !other.cancel);
  if (oldest && toasts.value.length >= MAX_TOASTS) dismiss(oldest);
  toasts.set([...toasts.value, toast]);
  return toast;
}

export function notify(text: string) {
  const toast = pin({ text });
  setTimeout(() => dismiss(toast), 5000);
}

/** A failure stays until it is dismissed. */
export const complain = (error: unknown) => void pin({ text: messageOf(error), failed: true });

export const Toasts = () => (
  <div class="toasts" aria-live="polite">
    {toasts.use().map((toast) => (
      <div key={toast} class={toast.failed ? "toast bad" : "toast"} role={toast.failed ? "alert" : "status"}>
        <div>
          {toast.text}
          {toast.progress !== undefined && <progress value={toast.progress} />}
        </div>
        <button
          class="quiet"
          aria-label={toast.cancel ? "Cancel" : "Dismiss"}
          onClick={toast.cancel ?? (() => dismiss(toast))}
        >
          <Icon name="close" />
        </button>
      </div>
    ))}
  </div>
);
