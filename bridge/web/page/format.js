// Numbers as people read them. The API's JSON leaves out what is 0, empty or absent, and writes
// 64-bit integers and infinities as strings.

export const NONE = "–";

export const count = (field) => Number(field ?? 0);

// null if it has no value.
export const figure = (field) => (field === undefined ? null : Number(field));

export const whole = (field) => BigInt(field ?? 0).toLocaleString("en-US");

export const counted = (field, noun) => `${whole(field)} ${noun}${count(field) === 1 ? "" : "s"}`;

// word("MODE_", "MODE_HELD") is "held".
export const word = (prefix, name) => (name ?? "").slice(prefix.length).toLowerCase();

export function number(value) {
  if (value !== 0 && (Math.abs(value) < 0.01 || Math.abs(value) >= 1e5)) {
    return Number(value.toPrecision(3)).toExponential();
  }
  return String(Number(value.toPrecision(5)));
}

export function percent(share) {
  const value = 100 * share;
  return `${Number(Math.abs(value) < 1 ? value.toPrecision(2) : value.toFixed(1))}%`;
}

export function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"]]
    .find(([least]) => seconds >= least) ?? [1e-6, "µs"];
  return seconds === 0 ? "0" : `${Number((seconds / size).toPrecision(size > 1 ? 2 : 3))} ${unit}`;
}

export const roughly = (seconds) => duration(Math.max(1, Math.round(seconds)));

// `now` is the coordinator's time, in milliseconds.
export function ago(timestamp, now) {
  if (!timestamp) return NONE;
  const seconds = (now - Date.parse(timestamp)) / 1000;
  return seconds < 2 ? "just now" : `${roughly(seconds)} ago`;
}

export function bytes(field) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(count(field), 1)) / 10), units.length - 1);
  return `${Number((count(field) / 1024 ** power).toFixed(1))} ${units[power]}`;
}

// "ranks 0–3, 7", for ranks that ascend.
export function ranks(list) {
  const spans = [];
  for (const rank of list) {
    if (spans.at(-1)?.[1] === rank - 1) spans.at(-1)[1] = rank;
    else spans.push([rank, rank]);
  }
  const texts = spans.slice(0, 8).map(([from, to]) => (from === to ? from : `${from}–${to}`));
  return `rank${list.length === 1 ? "" : "s"} ${texts.join(", ")}${spans.length > 8 ? " and more" : ""}`;
}
