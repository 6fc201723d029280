// xterm.js, which is most of the console's weight, and so is loaded only once a terminal is shown.
import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";

const THEME = {
  background: "#10161c",
  foreground: "#dbe3ea",
  cursor: "#4fd1c0",
  selectionBackground: "#2f5560",
  red: "#f47067",
  green: "#57c785",
  yellow: "#e3b341",
  blue: "#6cb0f5",
  magenta: "#c996e8",
  cyan: "#4fc4d1",
  brightBlack: "#6e7b87",
  brightRed: "#ff938a",
  brightGreen: "#7ee2a8",
  brightYellow: "#f5d06f",
  brightBlue: "#96c9ff",
  brightMagenta: "#dfb8f5",
  brightCyan: "#82e0ea",
};

// xterm.js writes style sheets and style attributes, and has no option for a strict policy.
// Its sheets get the page's nonce, and its attributes go through the object model, so no `unsafe-inline` is needed.
const nonce = document.querySelector<HTMLScriptElement>("script[nonce]")?.nonce ?? "";
const createElement = document.createElement.bind(document);

document.createElement = (tag: string, options?: ElementCreationOptions) => {
  const element = createElement(tag, options);
  if (tag === "style") element.nonce = nonce;
  return element;
};

HTMLSpanElement.prototype.setAttribute = function (name, value) {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
};

export function openScreen(parent: HTMLElement) {
  const terminal = new Terminal({
    theme: THEME,
    fontFamily: getComputedStyle(parent).getPropertyValue("--mono"),
    fontSize: innerWidth < 600 ? 12 : 14,
    scrollback: 5000,
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  terminal.open(parent);
  return { terminal, capacity: () => fit.proposeDimensions() };
}

export type Screen = ReturnType<typeof openScreen>;
