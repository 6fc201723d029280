// Plays an asciicast v2 recording.
import type { Terminal } from "@xterm/xterm";
import { useEffect, useRef, useState } from "preact/hooks";
import { messageOf, text } from "../api";
import { Button, Notice } from "../ui/parts";
import { useScreen } from "./use-screen";

type Event = [seconds: number, kind: string, data: string];

interface Cast {
  width: number;
  height: number;
  events: Event[];
}

const LONGEST_PAUSE = 2;
const TICK_MS = 40;

function parse(file: string): Cast {
  // A recording that is still being written may end in half a line.
  const [header = "", ...lines] = file.split("\n").slice(0, -1);
  let [recorded, played] = [0, 0];
  const events = lines.map((line): Event => {
    const [at, kind, data] = JSON.parse(line) as Event;
    played += Math.min(at - recorded, LONGEST_PAUSE);
    recorded = at;
    return [played, kind, data];
  });
  return { ...(JSON.parse(header) as Cast), events };
}

/** Draws the events from `next` up to `position`, and returns the first one left. */
function draw(terminal: Terminal, cast: Cast, next: number, position: number) {
  const resize = (cols = cast.width, rows = cast.height) => terminal.write("", () => terminal.resize(cols, rows));
  if (next === 0 || cast.events[next - 1]![0] > position) {
    terminal.write("", () => terminal.reset());
    resize();
    next = 0;
  }
  for (let event = cast.events[next]; event && event[0] <= position; event = cast.events[++next]) {
    if (event[1] === "o") terminal.write(event[2]);
    if (event[1] === "r") resize(...event[2].split("x").map(Number));
  }
  return next;
}

const clock = (seconds: number) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

export function Player({ path }: { path: string }) {
  const { holder, screen } = useScreen();
  const [{ cast, error }, setState] = useState<{ cast?: Cast; error?: string }>({});
  const [position, setPosition] = useState(0);
  const [paused, setPaused] = useState(false);
  const [speed, setSpeed] = useState(1);
  const next = useRef(0);
  const length = cast?.events.at(-1)?.[0] ?? 0;
  const playing = !paused && !!screen && position < length;

  useEffect(() => {
    text(path)
      .then((file) => setState({ cast: parse(file) }))
      .catch((failure) => setState({ error: messageOf(failure) }));
  }, []);
  useEffect(() => {
    if (!playing) return;
    const timer = setInterval(() => setPosition((at) => Math.min(length, at + (speed * TICK_MS) / 1000)), TICK_MS);
    return () => clearInterval(timer);
  }, [playing, speed]);
  useEffect(() => {
    if (screen && cast) next.current = draw(screen.terminal, cast, next.current, position);
  }, [screen, cast, position]);
  // Nothing is typed here, so Tab moves on.
  useEffect(() => screen?.terminal.attachCustomKeyEventHandler(() => false), [screen]);

  const toggle = () => {
    if (position >= length) setPosition(0);
    setPaused(playing);
  };
  if (error) return <Notice tone="bad">{error}</Notice>;
  return (
    <div class="terminal-view player">
      <div class="glass">
        <div class="screen" ref={holder} />
      </div>
      <div class="status-line">
        <Button run={toggle}>{playing ? "Pause" : "Play"}</Button>
        <input
          type="range"
          aria-label="Position"
          max={length}
          step="any"
          value={position}
          onInput={(event) => setPosition(event.currentTarget.valueAsNumber)}
        />
        <span title={`Pauses are cut to ${LONGEST_PAUSE} s`}>
          {clock(position)} / {clock(length)}
        </span>
        <Button label="Speed" run={() => setSpeed(speed < 8 ? speed * 2 : 1)}>
          {speed}×
        </Button>
      </div>
    </div>
  );
}
