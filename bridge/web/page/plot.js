// One chart with its legend, its empty state, and the same numbers as a table.

import { element, named, show, table, withAttributes } from "./dom.js";
import { NONE, whole } from "./format.js";

const FEW_POINTS = 25;
const LONGEST_TOOLTIP = 60;

const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const colorOf = (series) => style(`--series-${series.color}`);
const known = (series) => series.values.filter(Number.isFinite);

function valueText(spec, series, i) {
  if (series.values[i] === null) return NONE;
  const error = series.errors?.[i];
  return spec.format(series.values[i]) + (error ? ` ± ${spec.format(error)}` : "");
}

function lines(spec, series) {
  const color = colorOf(series);
  const points = (sign) =>
    series.values.map((y, i) => ({
      x: spec.versions[i],
      y: Number.isFinite(y) ? y + sign * (series.errors?.[i] ?? 0) : null,
    }));
  const line = {
    series,
    data: points(0),
    borderColor: color,
    backgroundColor: color,
    borderWidth: 1.75,
    borderDash: series.dashed ? [5, 3] : [],
    borderJoinStyle: "round",
    pointRadius: known(series).length <= FEW_POINTS ? 2 : 0,
  };
  if (!series.errors) return [line];
  const edge = { borderWidth: 0, pointRadius: 0, pointHoverRadius: 0, backgroundColor: `${color}30` };
  return [line, { ...edge, data: points(1), fill: "+1" }, { ...edge, data: points(-1) }];
}

function bars(series) {
  return { series, data: series.values, backgroundColor: colorOf(series), borderRadius: 2, maxBarThickness: 28 };
}

function scales(spec) {
  const text = { color: style("--faint"), font: { size: 11 } };
  const x = {
    grid: { display: false, borderColor: style("--line") },
    title: { ...text, display: true, text: spec.names ? "layer" : "version", padding: 0 },
    ticks: { ...text, maxRotation: 0, autoSkipPadding: 12 },
  };
  if (!spec.names) {
    Object.assign(x, { type: "linear", bounds: "data" });
    Object.assign(x.ticks, { precision: 0, callback: (at) => (Number.isInteger(at) ? whole(at) : null) });
  }
  const values = spec.series.flatMap(known);
  const least = Math.min(...values);
  const most = Math.max(...values);
  const y = {
    grid: { color: style("--grid"), drawBorder: false, drawTicks: false },
    ticks: { ...text, padding: 6, maxTicksLimit: 7, callback: spec.format },
    beginAtZero: !spec.nearOne,
    suggestedMax: spec.upTo,
  };
  if (spec.mayBeLogarithmic && least > 0 && most > 30 * least) {
    const [from, to] = [Math.floor(Math.log10(least)), Math.ceil(Math.log10(most))];
    const decades = Array.from({ length: to - from + 1 }, (_, i) => ({ value: Number(`1e${from + i}`) }));
    Object.assign(y, { type: "logarithmic", min: decades[0].value, max: decades.at(-1).value });
    y.afterBuildTicks = (axis) => (axis.ticks = decades);
  }
  return { x, y };
}

const placeOf = (spec, i) => spec.names?.[i] ?? whole(spec.versions[i]);

function options(spec) {
  const title = ([item]) => item && `${spec.names ? "" : "version "}${placeOf(spec, item.dataIndex)}`;
  return {
    animation: false,
    maintainAspectRatio: false,
    spanGaps: true,
    interaction: { mode: "index", intersect: false },
    scales: scales(spec),
    plugins: {
      legend: { display: false },
      tooltip: {
        filter: (item) => item.dataset.series && item.dataset.series.values[item.dataIndex] !== null,
        callbacks: {
          title: (items) => title(items)?.slice(-LONGEST_TOOLTIP),
          label: ({ dataset: { series }, dataIndex }) => ` ${series.label}: ${valueText(spec, series, dataIndex)}`,
        },
      },
    },
  };
}

export class Plot {
  #title;
  #empty = element("p.empty");
  #legend = element("ul.legend");
  #canvas = withAttributes(element("canvas"), { role: "img" });
  #numbers = element("div");
  #details = element("details", element("summary", "Show as a table"), this.#numbers);
  #whole = element("div", this.#legend, element("div.plot", this.#canvas), this.#details);
  #chart;
  #spec;
  #drawn;

  constructor(card) {
    this.#title = card.querySelector("h2").textContent;
    this.#whole.hidden = true;
    card.append(this.#empty, this.#whole);
    this.#details.addEventListener("toggle", () => this.#tabulate());
  }

  // `spec` has `versions` for lines, or `names` and `labels` for bars. Each of its `series` has a
  // `label`, a `color`, as many `values` and perhaps `errors`. `empty` says why there are none.
  draw(spec) {
    const series = spec.series.filter((one) => known(one).length > 0);
    this.#spec = { ...spec, series };
    const looks = JSON.stringify([this.#spec, style("--card")]);
    if (looks === this.#drawn) return;
    this.#drawn = looks;

    show(this.#empty, spec.empty);
    this.#empty.hidden = series.length > 0;
    this.#whole.hidden = series.length === 0;
    if (series.length === 0) return;
    const entries = series.map((one) => element("li", element(`i.series-${one.color}`), one.label));
    show(this.#legend, entries, spec.remark && element("li.hint", spec.remark));
    this.#canvas.setAttribute("aria-label", `${this.#title}: a chart of the table that follows`);
    this.#tabulate();

    const data = {
      labels: spec.labels,
      datasets: series.flatMap((one) => (spec.names ? bars(one) : lines(spec, one))),
    };
    if (this.#chart) {
      Object.assign(this.#chart, { data, options: options(this.#spec) }).update();
    } else {
      Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
      this.#chart = new Chart(this.#canvas, { type: spec.names ? "bar" : "line", data, options: options(this.#spec) });
    }
  }

  #tabulate() {
    if (!this.#details.open) return;
    const spec = this.#spec;
    const places = [...(spec.names ?? spec.versions).keys()];
    const rows = (spec.names ? places : places.reverse()).map((i) => [
      named(placeOf(spec, i)),
      ...spec.series.map((one) => valueText(spec, one, i)),
    ]);
    const columns = [spec.names ? "Layer" : "Version", ...spec.series.map((one) => one.label)];
    show(this.#numbers, table(this.#title, columns, rows));
  }
}
