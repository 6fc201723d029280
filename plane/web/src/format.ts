export const NONE = "–";

export function bytes(count: number | null | undefined) {
  if (count == null) return NONE;
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, count)) / 10));
  const scaled = count / 1024 ** power;
  return `${scaled.toFixed(power > 0 && scaled < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds: number | null | undefined) {
  if (seconds == null) return NONE;
  const size = Math.abs(seconds);
  if (size < 60) return `${Math.round(size)} s`;
  if (size < 3570) return `${Math.round(size / 60)} min`;
  if (size < 47.5 * 3600) return `${Math.round(size / 3600)} h`;
  return `${Math.round(size / 86400)} d`;
}

export function relative(time: string | number) {
  const seconds = (new Date(time).getTime() - Date.now()) / 1000;
  if (Math.abs(seconds) < 10) return "just now";
  return seconds < 0 ? `${duration(seconds)} ago` : `in ${duration(seconds)}`;
}

export const absolute = (time: string | number) => new Date(time).toLocaleString();
export const count = (n: number, noun: string) => `${n.toLocaleString()} ${noun}${n === 1 ? "" : "s"}`;
export const byName = new Intl.Collator(undefined, { numeric: true }).compare;

/** The plane words its messages for a command line, in lower case. */
export const sentence = (message: string) => message.charAt(0).toUpperCase() + message.slice(1);
