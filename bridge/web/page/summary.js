// The run at a glance: its version, and one card for each of the three faults.

import { faultOf } from "./alarms.js";
import { badge, element, withAttributes } from "./dom.js";
import { NONE, ago, bytes, count, counted, figure, number, percent, whole, word } from "./format.js";

const LARGEST_ERROR = 0.25; // As IsNoise in figures/sticking.h.

export function headline({ current }, now) {
  if (!current) return element("h2", "No version yet");
  const facts = [
    `step ${whole(current.step)}`,
    `committed ${ago(current.commit_time, now)}`,
    `${word("MODE_", current.mode)} rounding`,
    `${counted(current.tensors, "tensor")}, ${bytes(current.bytes)}`,
    ["digest ", element("code", current.digest.slice(0, 12))],
  ];
  return [element("h2", `Version ${whole(current.number)}`), ...facts.map((fact) => element("span", fact))];
}

// Each of these returns a value, its unit and a remark, or only a remark if nothing is known.

function sync(run, holders) {
  const present = holders.filter((one) => !one.left);
  if (!run.current) return { remark: "Nothing has been published yet." };
  if (present.length === 0) return { remark: "No subscriber or engine is connected." };
  const total = (some) => some.reduce((sum, one) => sum + one.size, 0);
  const fresh = present.filter((one) => one.held >= count(run.current.number) && one.tone !== "bad");
  const checked = total(fresh.filter((one) => one.verified === "read-back"));
  const lag = Math.max(0, ...present.map((one) => count(one.lag?.versions)));
  return {
    value: `${total(fresh)} of ${total(present)}`,
    unit: "hold the current version",
    remark: `${checked} verified by read-back.${lag > 0 ? ` The slowest is ${counted(lag, "version")} behind.` : ""}`,
  };
}

export function whyNoUpdate(versions) {
  const last = versions.at(-1);
  if (!last) return "Nothing has been published yet.";
  if (!last.base_version) return "No weights are sampled in this run, so this is not measured.";
  if (last.base_version === last.version.number) return "This is the base version. Changes count from the next.";
  return "No sampled master has moved since the base version.";
}

function sticking(versions) {
  const model = versions.at(-1)?.model ?? {};
  if (model.update_delivered === undefined) return { remark: whyNoUpdate(versions) };
  if (model.update_delivered_stderr > LARGEST_ERROR) {
    return { remark: "Too early to tell: the masters have moved so little that the figure is all noise." };
  }
  const nearest = figure(model.update_delivered_nearest);
  return {
    value: percent(figure(model.update_delivered)),
    unit: `± ${percent(count(model.update_delivered_stderr))} of the update delivered`,
    remark: nearest !== null && `Nearest rounding delivers ${percent(nearest)}.`,
  };
}

// The newest report at lag 0, or else at any.
function mismatch(versions) {
  const reports = versions.flatMap(({ version, mismatch: all = [] }) =>
    all.filter((one) => one.k3 !== undefined).map((one) => ({ ...one, version: version.number })).reverse(),
  );
  const newest = reports.findLast((one) => one.lag === "0") ?? reports.at(-1);
  if (!newest) return { remark: "No log-probabilities have been reported." };
  return {
    value: number(figure(newest.k3)),
    unit: `KL (k3) at ${newest.lag === undefined ? "an unknown lag" : `lag ${newest.lag}`}`,
    remark: `Over ${counted(newest.tokens, "token")} of version ${whole(newest.version)}.`,
  };
}

function card(fault, title, { value, unit, remark }, { alarms, notes }) {
  const standing = (list) => list.filter((alarm) => faultOf(alarm) === fault).length;
  let verdict = value ? badge("good", "No alarm") : badge("plain", "No data");
  if (standing(notes) > 0) verdict = badge("warn", counted(standing(notes), "note"));
  if (standing(alarms) > 0) verdict = badge("bad", counted(standing(alarms), "alarm"));
  const made = element(
    `section.card${standing(alarms) > 0 ? ".alarmed" : ""}`,
    element("div.heading", element("h2", title), verdict),
    element("p.value", element("strong", value ?? NONE), " ", unit),
    element("p.hint", remark),
  );
  return withAttributes(made, { id: `summary-${fault}` });
}

export function summaryCards(run, holders, versions, standing) {
  return [
    card("sync", "Sync", sync(run, holders), standing),
    card("sticking", "Sticking", sticking(versions), standing),
    card("mismatch", "Mismatch", mismatch(versions), standing),
  ];
}
