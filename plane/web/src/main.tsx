import { render } from "preact";
import { App } from "./app";
import { followTheme } from "./theme";

followTheme();
// A file dropped beside a drop zone would otherwise replace the console.
for (const type of ["dragover", "drop"] as const) {
  addEventListener(type, (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault());
}
render(<App />, document.getElementById("console")!);
