// Who holds which version, and why anyone waits.

import { badge, element, named, table } from "./dom.js";
import { NONE, ago, bytes, count, counted, ranks, roughly, whole, word } from "./format.js";

const MOST_ROWS = 100;
const SILENT_MS = 10000; // Heartbeats come every second.
const URGENCY = ["bad", "warn", "good", "plain"];

function subscriberState(one, current, now) {
  const held = count(one.held);
  if (one.left) return ["plain", "Has left"];
  if (one.wrong_weights) return ["bad", `Wrong weights: ${one.wrong_weights}`];
  if (!one.connected) return ["bad", `Lost its connection${one.error ? `: ${one.error}` : ""}`];
  if (one.heartbeats && now - Date.parse(one.last_seen) > SILENT_MS) return ["warn", "Has gone silent"];
  if (one.loading) return ["warn", `Loading version ${whole(one.loading)}`];
  if (one.error) return ["bad", `Its last load failed: ${one.error}`];
  if (current === 0) return ["plain", "Waits for the first version"];
  if (held >= current) return ["good", one.waiting ? "Up to date, waits for the trainer" : "Up to date"];
  if (one.waiting) return ["warn", "Waits for a version that it can load"];
  return ["warn", `Has not asked for version ${whole(current)}`];
}

function engineState(one, current, now) {
  const why = one.error ? `: ${one.error}` : "";
  if (one.wrong_weights) return ["bad", `Wrong weights: ${one.wrong_weights}`];
  switch (word("ENGINE_STATE_", one.state)) {
    case "unreachable":
      return ["bad", `Does not answer${why}`];
    case "failed":
      return ["bad", `Failed${why}`];
    case "asleep":
      return ["plain", "Asleep, and is reloaded when it wakes"];
    case "updating":
      return ["warn", `Updating${why}`];
    case "serving":
      if (count(one.serving) >= current) return ["good", `Up to date${why}`];
      if (Date.parse(one.spaced_until) > now) return ["good", "Serves its share of the time before its next update"];
      return ["warn", `${one.spec.in_turn ? "Waits for its turn" : "Waits for its update"}${why}`];
    default:
      return [current === 0 ? "plain" : "warn", `Waits for its first version${why}`];
  }
}

// How a subscriber's slices reach its sidecar.
function slicesText(one) {
  if (!one.connected) return "";
  if (one.slices_staged) return `Its slices are fetched at each load: ${one.slices_staged}`;
  return one.slices_stored ? "Its slices arrive at each commit" : "";
}

function holder(one, name, held, [tone, state]) {
  const verified = word("VERIFICATION_", one.verification).replace("_", "-") || "unverified";
  return { name, held: count(held), verified, tone, state, lag: one.lag, seen: one.last_seen, left: one.left };
}

// Engines, and subscribers with the ranks that are alike in one. The most urgent come first.
export function holdersOf(run, now) {
  const current = count(run.current?.number);
  const engines = (run.engines ?? []).map((one) => ({
    ...holder(one, one.spec.name, one.serving, engineState(one, current, now)),
    about: [one.kind, "engine"].filter((part) => part && part !== "other").join(" "),
    size: 1,
  }));
  const groups = new Map();
  for (const one of run.subscribers ?? []) {
    const row = holder(one, one.name, one.held, subscriberState(one, current, now));
    row.slices = slicesText(one);
    // The row of an engine speaks for its workers.
    const engine = engines.find(({ name }) => name === row.name);
    if (engine && (!engine.slices || one.slices_staged)) engine.slices = row.slices;
    if (engine && row.tone !== "bad") continue;
    const key = JSON.stringify([row.name, row.held, row.verified, row.state, row.slices, one.world_size]);
    if (!groups.has(key)) groups.set(key, { ...row, all: [], of: one.world_size ?? 1 });
    const group = groups.get(key);
    group.all.push(one.rank ?? 0);
    if (Date.parse(row.seen) < Date.parse(group.seen)) group.seen = row.seen;
  }
  const subscribers = [...groups.values()].map(({ all, of, ...row }) => ({
    ...row,
    about: of > 1 ? `${ranks([...new Set(all)])} of ${of}` : all.length > 1 && `${all.length} of them`,
    size: all.length,
  }));
  return [...engines, ...subscribers].sort((a, b) => URGENCY.indexOf(a.tone) - URGENCY.indexOf(b.tone));
}

function lagText(lag) {
  if (!lag) return NONE;
  if (!lag.versions) return "none";
  return `${counted(lag.versions, "version")}, ${counted(lag.steps, "step")}, ${roughly(count(lag.seconds))}`;
}

export function holderTable(holders, now) {
  if (holders.length === 0) return element("p.empty", "No subscriber or engine has connected to this run.");
  const rows = holders.slice(0, MOST_ROWS).map((one) => [
    [one.name ? named(one.name) : "(unnamed)", " ", element("span.hint", one.about)],
    one.held > 0 ? `version ${whole(one.held)}` : "nothing",
    one.held > 0 ? badge({ "read-back": "good", received: "plain" }[one.verified] ?? "warn", one.verified) : NONE,
    lagText(one.lag),
    ago(one.seen, now),
    [element(`span.${one.tone}`, one.state), Boolean(one.slices) && element("div.hint", one.slices)],
  ]);
  const more = holders.length - MOST_ROWS;
  return [
    table("Subscribers and engines", ["Name", "Holds", "Verified", "Lag", "Last heard", "State"], rows),
    more > 0 && element("p.hint", `And ${more} more. `, element("code", "unstick status"), " lists them all."),
  ];
}

function launchLine(launch) {
  const connected = `Trainer: ${launch.connected?.length ?? 0} of ${counted(launch.world_size, "rank")} connected.`;
  if (!launch.waiting_for) return element("p.hint", connected);
  return element("p.warn", `${connected} Step ${whole(launch.step)} waits for ${ranks(launch.waiting_for)}.`);
}

export function trainerLines(run) {
  const gone = run.current && !run.current.weights_held;
  return [
    ...(run.launches?.map(launchLine) ?? [element("p.hint", "No trainer is connected.")]),
    run.last_refusal && element("p.bad", `The last step was refused: ${run.last_refusal}`),
    gone && element("p.warn", `Nobody can load version ${whole(run.current.number)} until it is published again: its weights are gone.`),
  ];
}

function sidecarState(member, sidecar, now) {
  if (member.lost) return element("span.bad", `Lost, last heard ${ago(member.last_seen, now)}: ${member.lost}`);
  if (member.disk_failure) return element("span.bad", `Up, but ${member.disk_failure}`);
  return element("span.good", sidecar.released ? "Up, with its GPU memory released" : "Up");
}

export function sidecarTable(members, now) {
  if (members.length === 0) return element("p.empty", "No sidecar has joined this coordinator.");
  const rows = members.map(({ sidecar = {}, ...member }) => [
    named(sidecar.name),
    sidecar.device,
    `${bytes(sidecar.memory_used)} of ${bytes(sidecar.memory_budget)}`,
    bytes(sidecar.staging_used),
    bytes(member.bytes_sent),
    bytes(member.bytes_received),
    sidecarState(member, sidecar, now),
  ]);
  return table("Sidecars", ["Name", "Device", "Weights", "Staging", "Sent", "Received", "State"], rows);
}
