import { useState } from "preact/hooks";
import { absolute, duration } from "../format";

const WIDTH = 200;
const HEIGHT = 48;

interface Props {
  title: string;
  /** Oldest first, and not empty. */
  points: { at: number; value: number }[];
  format: (value: number) => string;
}

/** A small line from zero. Pointing at it reads out the nearest sample. */
export function Chart({ title, points, format }: Props) {
  const [pointed, setPointed] = useState<number>();
  const first = points[0];
  const last = points.at(-1);
  if (!first || !last) return null;

  const values = points.map((point) => point.value);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const x = (at: number) => (last.at === first.at ? WIDTH : ((at - first.at) / (last.at - first.at)) * WIDTH);
  const y = (value: number) => HEIGHT - 1 - (value / (high || 1)) * (HEIGHT - 8);
  const line = `M0 ${y(first.value)}` + points.map((point) => `L${x(point.at)} ${y(point.value)}`).join("");
  const shown =
    pointed === undefined
      ? undefined
      : points.reduce((best, point) =>
          Math.abs(x(point.at) - pointed) < Math.abs(x(best.at) - pointed) ? point : best,
        );
  const spread = format(low) === format(high) ? "Steady" : `${format(low)} to ${format(high)}`;
  const range = points.length === 1 ? "One sample so far" : `${spread} over ${duration((last.at - first.at) / 1000)}`;

  return (
    <figure class="chart">
      <figcaption>
        {title}
        <strong>{format((shown ?? last).value)}</strong>
      </figcaption>
      <svg
        viewBox={`0 0 ${WIDTH} ${HEIGHT}`}
        preserveAspectRatio="none"
        role="img"
        aria-label={`${title}: ${range}`}
        onPointerMove={(event) => setPointed((event.offsetX / event.currentTarget.clientWidth) * WIDTH)}
        onPointerLeave={() => setPointed(undefined)}
      >
        <path class="area" d={`${line}V${HEIGHT}H0z`} />
        <path class="line" d={line} />
        {shown && <path class="line" d={`M${x(shown.at)} 0V${HEIGHT}`} />}
      </svg>
      <small>{shown ? absolute(shown.at) : range}</small>
    </figure>
  );
}
