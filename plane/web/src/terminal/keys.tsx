// The keys that a phone's keyboard lacks.
import type { Terminal } from "@xterm/xterm";
import type { Store } from "../store";

const PLAIN = { Esc: "\x1b", Tab: "\t" };
const ARROWS = [
  ["←", "Left", "D"],
  ["↓", "Down", "B"],
  ["↑", "Up", "A"],
  ["→", "Right", "C"],
] as const;

/** What `key` sends while Ctrl is held. */
export const withControl = (key: string) =>
  /^[ @-_a-z]$/.test(key) ? String.fromCharCode(key.charCodeAt(0) & 0x1f) : key;

export function Keys({ terminal, control }: { terminal: Terminal; control: Store<boolean> }) {
  const held = control.use();
  const arrow = (letter: string) =>
    (held ? "\x1b[1;5" : terminal.modes.applicationCursorKeysMode ? "\x1bO" : "\x1b[") + letter;
  // Keeping the focus in the terminal keeps the phone's keyboard up.
  return (
    <div class="keys" role="toolbar" aria-label="Keys" onMouseDown={(event) => event.preventDefault()}>
      {Object.entries(PLAIN).map(([name, keys]) => (
        <button key={name} onClick={() => terminal.input(keys)}>
          {name}
        </button>
      ))}
      <button
        aria-pressed={held}
        onClick={() => {
          control.set(!held);
          terminal.focus();
        }}
      >
        Ctrl
      </button>
      {ARROWS.map(([symbol, name, letter]) => (
        <button key={name} aria-label={name} onClick={() => terminal.input(arrow(letter))}>
          {symbol}
        </button>
      ))}
      {["|", "/"].map((key) => (
        <button key={key} onClick={() => terminal.input(key)}>
          {key}
        </button>
      ))}
    </div>
  );
}
