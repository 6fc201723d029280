// Bundles the console into the folder named by the first argument: index.html, and assets/ with a gzip copy of each file.
import { build } from "esbuild";
import { readFileSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { argv } from "node:process";
import { gzipSync } from "node:zlib";

const out = argv[2];
const assets = join(out, "assets");
rmSync(out, { recursive: true, force: true });

const { metafile } = await build({
  entryPoints: { script: "src/main.tsx", style: "src/style/index.css", icon: "src/icon.svg" },
  loader: { ".svg": "copy" },
  outdir: assets,
  entryNames: "[name]-[hash]",
  bundle: true,
  splitting: true,
  minify: true,
  format: "esm",
  target: ["es2022", "safari16.4"],
  metafile: true,
  logLevel: "warning",
});

const names = Object.keys(metafile.outputs).map((path) => basename(path));
const page = readFileSync("src/index.html", "utf8").replace(
  /%(script|style|icon)%/g,
  (_, entry) => `assets/${names.find((name) => name.startsWith(`${entry}-`))}`,
);
writeFileSync(join(out, "index.html"), page);
for (const name of readdirSync(assets)) {
  writeFileSync(join(assets, `${name}.gz`), gzipSync(readFileSync(join(assets, name)), { level: 9 }));
}
