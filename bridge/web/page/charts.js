// What the four charts show.

import { byId, show, showOptions } from "./dom.js";
import { counted, duration, figure, number, percent, whole } from "./format.js";
import { Plot } from "./plot.js";
import { whyNoUpdate } from "./summary.js";

const MOST_LAGS = 6;
const STAGES = ["ingest", "round", "commit", "transfer", "load", "verify", "paused", "waited"];

const LAYER_FIGURES = {
  stuck: ["Stuck", "Of the masters that have moved, the share whose served value has not."],
  update_delivered: ["Update delivered", "How much of each layer’s change since the base version is served."],
  master_moved: ["Masters moved", "The share of masters that have moved since the base version."],
  on_grid: ["On the bf16 grid", "The share of masters that bf16 represents exactly."],
};

const MISMATCH_FIGURES = {
  k3: "KL (k3)",
  k1: "KL (k1)",
  multiplicative_error: "Multiplicative error",
  probability_gap: "Probability gap",
  effective_sample_size: "Effective sample size",
  chi_square: "Chi-square",
  log_probability_gap_mean: "Log-probability gap, mean",
  log_probability_gap_p99: "Log-probability gap, p99",
  log_probability_gap_max: "Log-probability gap, maximum",
};

// A figure as served, and as nearest rounding would have it.
function againstNearest(stickings, name) {
  const series = (field) => ({
    values: stickings.map((one) => figure(one?.[field])),
    errors: stickings.map((one) => figure(one?.[`${field}_stderr`])),
  });
  const nearest = { label: "Nearest rounding", color: 1, dashed: true, ...series(`${name}_nearest`) };
  const compared = nearest.values.some((value) => value !== null);
  return [{ label: compared ? "Served" : "Masters", color: 0, ...series(name) }, nearest];
}

function delivered(versions) {
  return {
    series: againstNearest(versions.map((one) => one.model), "update_delivered"),
    format: percent,
    upTo: 1,
    empty: whyNoUpdate(versions),
  };
}

// "model.layers.12" is "12" on the axis, and "model.embed_tokens" is "embed…".
function shortName(name) {
  const last = name.split(".").findLast((part) => !["", "weight", "bias"].includes(part)) ?? name;
  return last.length > 7 ? `${last.slice(0, 5)}…` : last;
}

function byLayer(layers, versions, name) {
  return {
    names: layers.map((layer) => layer.name),
    labels: layers.map((layer) => shortName(layer.name)),
    series: againstNearest(layers.map((layer) => layer.sticking), name),
    format: percent,
    upTo: 1,
    empty: whyNoUpdate(versions),
  };
}

function mismatch(versions, name) {
  const order = (lag) => (lag === undefined ? Infinity : Math.abs(lag));
  const lags = [...new Set(versions.flatMap((one) => one.mismatch ?? []).map((one) => one.lag))];
  lags.sort((a, b) => order(a) - order(b));
  return {
    series: lags.slice(0, MOST_LAGS).map((lag, color) => ({
      label: lag === undefined ? "Unknown lag" : `Lag ${lag}`,
      color,
      values: versions.map((one) => figure(one.mismatch?.find((report) => report.lag === lag)?.[name])),
    })),
    remark: lags.length > MOST_LAGS && `${counted(lags.length - MOST_LAGS, "more lag")} not shown`,
    format: number,
    mayBeLogarithmic: true,
    nearOne: ["multiplicative_error", "effective_sample_size"].includes(name),
    empty: "No log-probabilities have been reported for these versions. The TRL and verl integrations " +
      "report them, and so can your own loop, with report_mismatch().",
  };
}

function stages(versions) {
  const wait = versions.findLast((one) => one.stages?.waited_for);
  return {
    series: STAGES.map((stage, color) => ({
      label: stage[0].toUpperCase() + stage.slice(1),
      color,
      values: versions.map((one) => figure(one.stages?.[stage])),
    })),
    remark: wait && `At version ${whole(wait.version.number)} the trainer waited for ${wait.stages.waited_for}`,
    format: duration,
    empty: "Nothing has been published yet.",
  };
}

showOptions(byId("layer-figure"), Object.entries(LAYER_FIGURES).map(([name, [title]]) => [name, title]));
showOptions(byId("mismatch-figure"), Object.entries(MISMATCH_FIGURES));
const plots = Object.fromEntries(["delivered", "layers", "mismatch", "stages"].map((id) => [id, new Plot(byId(id))]));

export function drawCharts(history, layers) {
  const versions = history.map((one) => Number(one.version.number));
  const ofLayers = byId("layer-figure").value;
  show(byId("layers").querySelector(".hint"), LAYER_FIGURES[ofLayers][1]);
  plots.delivered.draw({ versions, ...delivered(history) });
  plots.layers.draw(byLayer(layers, history, ofLayers));
  plots.mismatch.draw({ versions, ...mismatch(history, byId("mismatch-figure").value) });
  plots.stages.draw({ versions, ...stages(history) });
}
