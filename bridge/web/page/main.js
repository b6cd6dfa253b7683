// Asks the coordinator again and again, and shows what it says.

import { alarmCards } from "./alarms.js";
import { drawCharts } from "./charts.js";
import { badge, byId, named, show, showOptions } from "./dom.js";
import { counted } from "./format.js";
import { holderTable, holdersOf, sidecarTable, trainerLines } from "./holders.js";
import { headline, summaryCards } from "./summary.js";

const PAUSE_MS = 1000;
const TIMEOUT_MS = 10000;
// Loads and mismatch reports add to a version after its commit.
const FIGURES_LAST_MS = 4000;
// A page whose questions are slow to answer asks less often.
const REST_PER_WORK = 4;

let chosen = new URLSearchParams(location.search).get("run");
let latest = null; // What the coordinator last said.
let figures = { versions: [], layers: [] };
let wake = () => {};
let woken = false;

class Refusal extends Error {}

async function get(path, query = {}) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, { signal });
  if (!response.ok) throw new Refusal(await response.text());
  return { ...(await response.json()), now: Date.parse(response.headers.get("Date")) };
}

function lastToCommit(runs) {
  const time = (run) => Date.parse(run.current?.commit_time ?? "1970");
  return runs.reduce((best, run) => (time(run) > time(best) ? run : best), runs[0]);
}

async function figuresOf(run) {
  if (!run?.current) return { versions: [], layers: [] };
  const newest = byId("range").value;
  const version = JSON.stringify([run.name, run.current.number, run.current.digest]);
  const same = version === figures.version;
  if (same && newest === figures.newest && performance.now() < figures.until) return figures;
  const [history, current] = await Promise.all([
    get("history", { run: run.name, ...(newest && { newest }) }),
    !(same && figures.layers.length > 0) && get("layers", { run: run.name }),
  ]);
  const layers = current ? (current.versions?.[0].layers ?? []) : figures.layers;
  return { version, newest, until: performance.now() + FIGURES_LAST_MS, versions: history.versions ?? [], layers };
}

async function ask() {
  const [{ runs = [], members = [], now }, { alarms = [], notes = [] }] = await Promise.all([
    get("status"),
    get("alarms"),
  ]);
  chosen ||= lastToCommit(runs)?.name;
  const name = chosen;
  const run = runs.find((one) => one.name === name);
  figures = await figuresOf(run);
  latest = { runs, members, now, alarms, notes, name, run, heard: new Date() };
}

function showRunChoice({ runs, alarms, name, run }) {
  const entries = runs.map((one) => {
    const standing = alarms.filter((alarm) => alarm.run === one.name).length;
    return [one.name, standing > 0 ? `${one.name} (${counted(standing, "alarm")})` : one.name];
  });
  if (name && !run) entries.unshift([name, name]);
  showOptions(byId("run"), entries);
  if (byId("run").value !== chosen) byId("run").value = chosen;
  byId("run-choice").hidden = runs.length === 0;
  byId("range-choice").hidden = !run;
}

function showRun({ run, now, alarms, notes }) {
  const isOurs = (alarm) => !alarm.run || alarm.run === run.name;
  const standing = {
    alarms: alarms.filter(isOurs),
    notes: notes.filter(isOurs),
    others: alarms.filter((alarm) => !isOurs(alarm)),
  };
  const holders = holdersOf(run, now);
  show(byId("headline"), headline(run, now));
  show(byId("summary"), summaryCards(run, holders, figures.versions, standing));
  show(byId("alarms"), alarmCards(standing));
  show(byId("trainer"), trainerLines(run));
  show(byId("holders"), holderTable(holders, now));
  drawCharts(figures.versions, figures.layers);
}

function render() {
  if (!latest) return;
  const { run, name, alarms, members, now } = latest;
  document.title = [alarms.length > 0 && counted(alarms.length, "alarm"), name, "Unstick"].filter(Boolean).join(" · ");
  showRunChoice(latest);
  byId("no-run").hidden = Boolean(run);
  byId("of-run").hidden = !run;
  byId("sidecars-card").hidden = false;
  show(byId("no-run-title"), name ? ["There is no run named “", named(name), "” yet"] : "No runs yet");
  show(byId("sidecars"), sidecarTable(members, now));
  if (run) showRun(latest);
}

function showLink(error) {
  document.body.classList.toggle("stale", Boolean(error));
  byId("outage").hidden = !error;
  show(byId("link"), error ? badge("bad", "Not live") : badge("good", "Live"));
  if (!error) return;
  const what = error instanceof Refusal
    ? `The coordinator answers with an error: ${error.message.trim()}.`
    : "The coordinator is not answering.";
  const since = latest ? ` This is how things stood at ${latest.heard.toLocaleTimeString()}.` : "";
  show(byId("outage"), `${what}${since} The page keeps trying.`);
}

function askAtOnce() {
  woken = true;
  wake();
}

byId("run").addEventListener("change", (event) => {
  chosen = event.target.value;
  history.replaceState(null, "", `?${new URLSearchParams({ run: chosen })}`);
  askAtOnce();
});
byId("range").addEventListener("change", askAtOnce);
document.addEventListener("visibilitychange", askAtOnce);
byId("layer-figure").addEventListener("change", render);
byId("mismatch-figure").addEventListener("change", render);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);

async function follow() {
  for (;;) {
    woken = false;
    const start = performance.now();
    const error = await ask().catch((failure) => failure);
    const rest = error ? 0 : REST_PER_WORK * (performance.now() - start);
    showLink(error);
    render();
    if (woken) continue;
    await new Promise((resolve) => {
      wake = resolve;
      setTimeout(resolve, Math.max(rest, document.hidden ? 15 * PAUSE_MS : PAUSE_MS));
    });
  }
}

follow();
