// The alarms and notes, in the coordinator's words.

import { badge, element, named, withAttributes } from "./dom.js";
import { counted, word } from "./format.js";

const MOST_SHOWN = 20;

// The fault that each kind is a sign of, and its title.
const KINDS = {
  masters_bf16: ["sticking", "The masters are really bf16", "The masters may really be bf16"],
  masters_frozen: ["sticking", "The masters are frozen"],
  updates_sticking: ["sticking", "Updates are sticking"],
  weights_saturated: ["sticking", "Weights have outgrown fp8"],
  engine_quantizes: ["sticking", "An engine quantizes for itself"],
  statistics_failing: ["sticking", "Statistics cannot be kept"],
  new_base: ["sticking", "The figures have a new base"],
  sidecar_lost: ["sync", "A sidecar is lost"],
  cannot_serve: ["sync", "A server cannot serve"],
  disk_failing: ["sync", "Versions cannot be written to disk"],
  steps_refused: ["sync", "Steps are refused", "A step was refused"],
  weights_missing: ["sync", "The current weights are missing"],
  run_taken_over: ["sync", "Another job has taken the run"],
  trainer_waiting: ["sync", "The trainer is waiting"],
  replicas_disagree: ["sync", "Replicas disagree"],
  wrong_weights: ["sync", "Wrong weights"],
  subscriber_lagging: ["sync", "A subscriber is lagging"],
  subscriber_silent: ["sync", "A subscriber is silent"],
  policy_mismatch: ["mismatch", "Trainer and engine disagree"],
};

const kindOf = (alarm) => word("ALARM_KIND_", alarm.kind);

export const faultOf = (alarm) => KINDS[kindOf(alarm)]?.[0];

// The coordinator's words have commands between backticks.
function prose(text = "") {
  return text.split(/`(unstick [^`]*|--[^`]*)`/).map((part, i) => (i % 2 ? element("code", part) : part));
}

function card(alarm, isNote) {
  const [, title = kindOf(alarm), doubt = title] = KINDS[kindOf(alarm)] ?? [];
  const parts = [["Seen", alarm.seen], ["Likely cause", alarm.cause], ["What to do", alarm.fix]];
  return element(
    `article.card.${isNote ? "note" : "alarm"}`,
    element(
      "h3",
      isNote ? [badge("warn", "Note"), doubt] : [badge("bad", "Alarm"), title],
      alarm.subject && [": ", named(alarm.subject)],
    ),
    element(
      "dl",
      parts.filter(([, text]) => text).flatMap(([term, text]) => [element("dt", term), element("dd", prose(text))]),
    ),
  );
}

function inOtherRuns(others) {
  const links = [...new Set(others.map((alarm) => alarm.run))].slice(0, MOST_SHOWN).map((run) =>
    withAttributes(element("a", named(run)), { href: `?${new URLSearchParams({ run })}` }),
  );
  return element(
    "p.card.alarm",
    `${counted(others.length, "alarm")} in other runs: `,
    links.flatMap((link) => [", ", link]).slice(1),
  );
}

export function alarmCards({ alarms, notes, others }) {
  const all = [...alarms.map((one) => [one, false]), ...notes.map((one) => [one, true])];
  const more = all.length - MOST_SHOWN;
  return [
    ...all.slice(0, MOST_SHOWN).map(([alarm, isNote]) => card(alarm, isNote)),
    more > 0 && element("p.hint", prose(`And ${more} more. \`unstick doctor\` lists them all.`)),
    others.length > 0 && inOtherRuns(others),
  ];
}
