// Draws the data of curves.cpp with dygraphs. Names reach the page only as textContent, and never reach dygraphs, which
// takes its labels for HTML.
"use strict";

const byId = id => document.getElementById(id);
const last = list => list[list.length - 1];
const unpack = text => text.split(" ").map(Number);

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function tagged({name, color}) {
  const span = make("span", {className: "run"}, name);
  span.style.setProperty("--color", color);
  return span;
}

function short(value) {
  const size = Math.abs(value);
  if (!Number.isFinite(value)) return "–";
  if (size >= 1e15 || (size > 0 && size < 1e-3)) return Number(value.toPrecision(4)).toExponential().replace("+", "");
  const power = size < 1e4 ? 0 : Math.floor(Math.log10(size) / 3);
  return Number((value / 1000 ** power).toPrecision(6)) + ["", "k", "M", "B", "T"][power];
}

// How many of the rising values are at most x.
function countUpTo(values, x) {
  let low = 0, high = values.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] <= x) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Linear, also beyond the ends.
function interpolate(xs, ys, x) {
  const count = countUpTo(xs, x);
  if (xs[count - 1] === x || xs.length === 1) return ys[Math.max(count - 1, 0)];
  const i = Math.min(Math.max(count, 1), xs.length - 1);
  return ys[i - 1] + (ys[i] - ys[i - 1]) * (x - xs[i - 1]) / (xs[i] - xs[i - 1]);
}

const covers = (line, x) => line.x[0] <= x && x <= last(line.x);

// ---- The runs. A curve is {step, mean, low, high}, with an entry in each for a step or a bin of steps.

const runs = JSON.parse(byId("runs").textContent);
for (const run of runs) {
  run.trunk = runs[run.trunk];
  run.twin = runs[run.twin];
  run.switch = make("input", {type: "checkbox", checked: true});
  run.switch.style.accentColor = run.color;
  for (const [key, {step, mean, low = mean, high = mean}] of Object.entries(run.curves)) {
    run.curves[key] = {step: unpack(step), mean: unpack(mean), low: unpack(low), high: unpack(high)};
  }
  for (const [kind, parts] of Object.entries(run.norms)) {
    let steps;
    run.norms[kind] = parts.map(({part, step, high}) => ({
      name: /^\d+$/.test(part) ? `layer ${part}` : part,
      layer: part === "embedding" ? -1 : part === "head" ? run.widths.length : Number(part),
      step: steps = step ? unpack(step) : steps,
      high: unpack(high),
    })).sort((a, b) => a.layer - b.layer);
  }
}
const styleOf = ({name, color, dashes}) => ({name, color, dashes});
const shown = () => runs.filter(run => run.switch.checked);
const keysUnder = prefix =>
  [...new Set(runs.flatMap(run => Object.keys(run.curves)))].filter(key => key.startsWith(prefix)).sort();

// Where a run's steps lie on an axis, as a function. A branch counts on from its trunk.
function positions(run, axis) {
  if (axis === "steps") return step => step;
  const curve = run.curves[axis === "time" ? "seconds" : "tokens"];
  if (!curve) return () => NaN;
  const earlier = run.trunk && positions(run.trunk, axis);
  const start = earlier ? earlier(run.fork) : 0;
  const counted = earlier && axis !== "time" ? positions(run.trunk, "tokens")(run.fork) : 0;
  const scale = axis === "FLOPs" ? run.flopsPerToken : 1;
  return step => earlier && step <= run.fork ? earlier(step)
                                             : start + scale * (interpolate(curve.step, curve.mean, step) - counted);
}

const longest = Math.max(...runs.map(run => positions(run, "time")(run.lastStep) || 0));
const [timeUnit, unitSeconds] = longest > 7200 ? ["hours", 3600] : longest > 120 ? ["minutes", 60] : ["seconds", 1];
const axisName = () => byId("axis").value === "time" ? timeUnit : byId("axis").value;

function place(run, steps) {
  const axis = byId("axis").value, position = positions(run, axis);
  return steps.map(step => position(step) / (axis === "time" ? unitSeconds : 1));
}

const mapCurve = (curve, change) =>
  Object.fromEntries(Object.entries(curve).map(([part, values]) => [part, change(values, part)]));

// A run's curve, after its trunks' up to where it branched, if those measured the same.
function lineage(run, key) {
  const own = run.curves[key], earlier = run.trunk && lineage(run.trunk, key);
  if (!earlier || (key === "valid_loss" && !run.validatesAsTrunk)) return own;
  const count = countUpTo(earlier.step, run.fork);
  return mapCurve(earlier, (values, part) => values.slice(0, count).concat(own ? own[part] : []));
}

function placed(run, key) {
  const curve = lineage(run, key);
  return curve && {...curve, x: place(run, curve.step)};
}

// Where both have values, at equal x.
function difference(curve, base) {
  const both = mapCurve(curve, values => values.filter((_, i) => covers(base, curve.x[i])));
  const mean = both.mean.map((value, i) => value - interpolate(base.x, base.mean, both.x[i]));
  return {...both, mean, low: mean, high: mean};
}

// The mean of the last `window` steps, but of at most a tenth of those so far, or it would lag behind the first fall.
// It looks only back, so a branch meets its trunk.
function smoothed({step, mean}, window) {
  const sums = [0], weights = [0];
  return mean.map((value, i) => {
    const weight = Number.isFinite(value) ? step[i] - (step[i - 1] ?? step[0] - 1) : 0;
    sums.push(sums[i] + (weight && weight * value));
    weights.push(weights[i] + weight);
    const first = Math.min(i, countUpTo(step, step[i] - Math.min(window, (step[i] - step[0]) / 10)));
    return first === i || !weight ? value : (sums[i + 1] - sums[first]) / (weights[i + 1] - weights[first]);
  });
}

const mostSteps = Math.max(...runs.map(run => run.lastStep));
const windows = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4].filter(
  steps => steps <= Math.max(2, mostSteps / 10));
const smoothing = () => windows[byId("smoothing").value];

// ---- Lines. One is {name, color, dashes, x, y}, and may have `low` and `high`, which lie behind it if it `isSmooth`.

function runLines(key, {smooths, baseline}) {
  return shown().filter(run => run.curves[key]).flatMap(run => {
    let curve = placed(run, key);
    if (baseline) {
      const other = baseline(run), base = other && other !== run && placed(other, key);
      if (!base) return [];
      curve = difference(curve, base);
    }
    const isSmooth = smooths && smoothing() > 1;
    curve.y = isSmooth ? smoothed(curve, smoothing()) : curve.mean;
    const joint = Math.max(0, countUpTo(curve.step, run.fork) - 1);
    const {x, y, low, high} = mapCurve(curve, values => values.slice(joint));
    return last(curve.step) > run.fork ? [{...styleOf(run), x, y, low, high, isSmooth}] : [];
  });
}

function layerLines(kind) {
  const run = runs[byId("inspected").value];
  return (run.norms[kind] ?? []).map(({name, layer, step, high}) => {
    const depth = layer / Math.max(1, run.widths.length - 1), isLayer = depth >= 0 && layer < run.widths.length;
    const color = isLayer ? `hsl(${50 + 220 * depth}, 70%, ${55 - 28 * depth}%)` : depth < 0 ? "#999999" : "#c4004f";
    return {name, color, dashes: isLayer ? "none" : "6 3", x: place(run, step), y: high};
  });
}

// `pointsOf` gives a run's [layer, value] pairs.
function profileLines(pointsOf) {
  return shown().map(run => {
    const points = pointsOf(run);
    return {...styleOf(run), x: points.map(([x]) => x), y: points.map(([, y]) => y)};
  }).filter(line => line.x.length > 0);
}

function lastNorms(run, kind) {
  return (run.norms[kind] ?? []).flatMap(({layer, step, high}) => {
    const count = zoom ? countUpTo(place(run, step), zoom[1]) : step.length;
    return count > 0 ? [[layer, high[count - 1]]] : [];
  });
}

// ---- Charts

let zoom = null;  // Of the x axis that the charts share.
const charts = [];

function extent(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

function padded([low, high], share) {
  const margin = high - low > 1e-6 * Math.abs(high) ? share * (high - low) : Math.abs(high) / 10 || 1;
  return [low - margin, high + margin];
}

// `trim` gives the shares of a line's lowest and highest points that may fall outside, as a loss's first steps do.
function valueRange(lines, [from, to], {log, trim, baseline}) {
  const scaled = value => log ? Math.log(value) : value;
  const trims = trim && !byId("outliers").checked;
  const all = baseline ? [0] : [], most = [...all];
  for (const line of lines) {
    // With a point on either side if few are within.
    let first = countUpTo(line.x, from), end = countUpTo(line.x, to);
    if (end - first < 2 && (first < end || covers(line, from))) [first, end] = [Math.max(0, first - 1), end + 1];
    for (const part of line.low && !trims ? [line.low, line.high] : [line.y]) {
      const values = Float64Array.from(part.slice(first, end).map(scaled).filter(Number.isFinite));
      if (values.length === 0) continue;
      all.push(...extent(values));
      if (!trims) continue;
      values.sort();
      const [below, above] = trim.map(share => Math.floor(share * values.length));
      most.push(values[below], values[values.length - 1 - above]);
    }
  }
  let [low, high] = all.length ? extent(all) : [0, 1];
  if (trims && most.length) {
    const [least, greatest] = padded(extent(most), 0.2);
    [low, high] = [Math.max(low, least), Math.min(high, greatest)];
  }
  return padded([low, high], 0.06).map(value => log ? Math.exp(value) : value);
}

// Calls add(x, y) with the lowest and the highest value in each column of pixels, and so with every spike, or with NaN
// for a gap.
function thin(x, y, low, high, [from, to], columns, add) {
  const pixel = (to - from) / columns, columnOf = i => Math.floor((x[i] - from) / pixel);
  const stop = Math.min(x.length, countUpTo(x, to) + 1);
  for (let first = Math.max(0, countUpTo(x, from) - 1), end = first; first < stop; first = end) {
    const column = columnOf(first);
    let lowest = first, highest = first, hasGap = false;
    for (; end < stop && columnOf(end) === column; ++end) {
      hasGap ||= !Number.isFinite(y[end]);
      if (low[end] < low[lowest] || Number.isNaN(low[lowest])) lowest = end;
      if (high[end] > high[highest] || Number.isNaN(high[highest])) highest = end;
    }
    if (end === first + 1 && !(low[first] < high[first])) {
      add(x[first], y[first]);
      continue;
    }
    const values = lowest < highest ? [low[lowest], high[highest]] : [high[highest], low[lowest]];
    if (hasGap) values.push(NaN);
    values.forEach((value, i) => add(from + (column + (i + 1) / 4) * pixel, value));
  }
}

// The data and styles as dygraphs takes them: a row for each x, with null for a series that has no point there.
function seriesOf(lines, window, columns, log) {
  // Behind many lines, their raw values would only be a grey band.
  const raw = lines.length <= 3 ? lines.filter(line => line.isSmooth) : [];
  const strokes = [
    ...raw.map(line => ({...line, color: `${line.color}28`, dashes: "none", width: 1})),
    ...lines.map(line => line.isSmooth ? {...line, low: line.y, high: line.y} : line),
  ];
  const rows = new Map(), series = {};
  strokes.forEach(({x, y, low = y, high = y, color, dashes = "none", width = 1.5}, index) => {
    thin(x, y, low, high, window, columns, (at, value) => {
      if (!rows.has(at)) rows.set(at, [at, ...strokes.map(() => null)]);
      rows.get(at)[index + 1] = log && value <= 0 ? NaN : value;
    });
    series[`line${index}`] = {color, strokeWidth: width, strokePattern: dashes === "none" ? null : unpack(dashes)};
  });
  return {rows: [...rows.values()].sort((a, b) => a[0] - b[0]), series};
}

function wholeWindow(lines) {
  return lines.length ? padded(extent(lines.flatMap(line => [line.x[0], last(line.x)])), 0.015) : [0, 1];
}

const {mousedown} = Dygraph.defaultInteractionModel ?? Dygraph.Interaction.defaultModel;

function draw(chart, window) {
  const {plot, drawn} = chart;
  const columns = Math.max(100, plot.clientWidth - 60);
  const {rows, series} = seriesOf(drawn, window, columns, chart.log);
  chart.graph?.destroy();
  chart.graph = null;
  if (rows.length === 0) return;
  const isCount = chart.byLayer || axisName() === "steps";
  chart.graph = new Dygraph(plot, rows, {
    labels: ["x", ...Object.keys(series)],
    series,
    dateWindow: window,
    valueRange: valueRange(drawn, window, chart),
    logscale: Boolean(chart.log),
    xlabel: chart.byLayer ? "layer" : axisName(),
    xLabelHeight: 15,
    axes: {
      x: {axisLabelFormatter: x => isCount && !Number.isInteger(x) ? "" : short(x), pixelsPerLabel: 56},
      y: {axisLabelFormatter: y => short(y), axisLabelWidth: 52, pixelsPerLabel: 32},
    },
    axisLabelFontSize: 11,
    axisLineColor: "#999",
    gridLineColor: "#bbb",
    connectSeparatedPoints: true,
    drawPoints: drawn.every(({x}) => countUpTo(x, window[1]) - countUpTo(x, window[0]) <= columns / 12),
    pointSize: 2,
    highlightCircleSize: 0,
    legend: "never",
    // The library's panning would show no data beyond the window.
    interactionModel: {
      mousedown: (event, ...rest) => event.shiftKey || event.altKey || mousedown(event, ...rest),
      willDestroyContextMyself: true,
    },
    underlayCallback(canvas, area, graph) {
      if (chart.baseline) canvas.fillRect(area.x, graph.toDomYCoord(0) - 0.4, area.w, 0.8);
    },
    zoomCallback(from, to) {
      if (chart.byLayer || (from === window[0] && to === window[1])) return;
      zoom = [from, to];
      update();
    },
  });
}

// The lines' values at the point nearest to the pointer, highest first.
function showValues({graph, drawn, plot, byLayer}, event) {
  if (!graph) return;
  const box = plot.getBoundingClientRect(), area = graph.getArea();
  const pointer = graph.toDataXCoord(event.clientX - box.left);
  const near = drawn.flatMap(({x}) => x.slice(Math.max(0, countUpTo(x, pointer) - 1), countUpTo(x, pointer) + 1));
  const x = near.reduce((best, one) => Math.abs(one - pointer) < Math.abs(best - pointer) ? one : best);
  const values = drawn.filter(line => covers(line, x)).map(line => [line, interpolate(line.x, line.y, x)]);
  values.sort((a, b) => (b[1] || 0) - (a[1] || 0));
  const most = 24, tip = byId("tip"), rule = byId("rule"), left = graph.toDomXCoord(x);
  tip.replaceChildren(
    make("b", {}, byLayer ? `layer ${x}` : `${short(x)} ${axisName()}`),
    ...values.slice(0, most).map(([line, y]) => make("div", {}, tagged(line), make("span", {}, short(y)))),
    values.length > most ? `and ${values.length - most} lower` : "");
  tip.hidden = false;
  const fits = event.clientX + 32 + tip.offsetWidth < innerWidth;
  tip.style.left = `${Math.max(0, fits ? event.clientX + 16 : event.clientX - 16 - tip.offsetWidth)}px`;
  tip.style.top = `${Math.max(0, Math.min(event.clientY, innerHeight - tip.offsetHeight - 8))}px`;
  rule.hidden = left < area.x || left > area.x + area.w;
  Object.assign(rule.style, {left: `${box.left + left}px`, top: `${box.top + area.y}px`, height: `${area.h}px`});
}

function hideValues() {
  byId("tip").hidden = byId("rule").hidden = true;
}

function unzoom() {
  zoom = null;
  update();
}

// Its options are `log`, `trim`, `byLayer` and `baseline`, which gives the run to subtract from a run.
function addChart(grid, title, lines, options = {}) {
  const plot = make("div", {className: "plot"}), caption = make("figcaption");
  const chart = {title, lines, plot, caption, figure: make("figure", {}, caption, plot), ...options};
  plot.addEventListener("mousemove", event => showValues(chart, event));
  plot.addEventListener("mouseleave", hideValues);
  plot.addEventListener("dblclick", unzoom);
  grid.append(chart.figure);
  charts.push(chart);
}

function redraw() {
  hideValues();
  byId("window").value = smoothing() > 1 ? `${smoothing().toLocaleString("en")} steps` : "none";
  for (const chart of charts) {
    chart.figure.hidden = Boolean(chart.baseline) && byId("baseline").value === "";
    const minus = chart.baseline ? `, minus that of ${byId("baseline").selectedOptions[0].text}` : "";
    chart.caption.title = chart.caption.textContent = chart.title + minus;
    chart.drawn = chart.figure.hidden ? [] : chart.lines().filter(line => line.x.every(Number.isFinite));
  }
  const shared = zoom ?? wholeWindow(charts.flatMap(chart => chart.byLayer ? [] : chart.drawn));
  for (const chart of charts) draw(chart, chart.byLayer ? wholeWindow(chart.drawn) : shared);
  byId("curves").ariaBusy = "false";
}

// Any number of changes within a frame draw once.
function update() {
  if (byId("curves").ariaBusy === "true") return;
  byId("curves").ariaBusy = "true";
  requestAnimationFrame(redraw);
}

// ---- The page

const baseline = run => byId("baseline").value === "twin" ? run.twin : runs[byId("baseline").value];
const gridOf = (section, index = 0) => byId(section).querySelectorAll(".charts")[index];

function addMetric(section, key, title, options = {}) {
  if (runs.some(run => run.curves[key])) addChart(gridOf(section), title, () => runLines(key, options), options);
}

function addCharts() {
  const loss = {trim: [0, 0.05]}, minus = {trim: [0.05, 0.05], baseline};
  addMetric("losses", "loss", "Training loss", {...loss, smooths: true});
  addMetric("losses", "valid_loss", "Validation loss", loss);
  addMetric("losses", "loss", "Training loss", {...minus, smooths: true});
  addMetric("losses", "valid_loss", "Validation loss", minus);
  for (const options of [loss, minus]) {
    for (const key of keysUnder("valid_loss/")) addMetric("sets", key, key.slice("valid_loss/".length), options);
  }
  for (const key of keysUnder("task/")) addMetric("tasks", key, key.slice("task/".length));
  addMetric("training", "lr", "Learning rate");
  addMetric("training", "grad_norm", "Gradient norm", {log: true, smooths: true});
  addMetric("training", "tokens_per_second", "Tokens/s", {trim: [0.02, 0], smooths: true});
  addMetric("training", "aux_loss", "Router loss", {...loss, smooths: true});
  addChart(gridOf("training"), "Width profile", () => profileLines(run => [...run.widths.entries()]), {byLayer: true});
  const kinds = {weight_norm: "Weight norm", grad_norm: "Gradient norm", stream_rms: "Stream RMS"};
  for (const [kind, title] of Object.entries(kinds).filter(([kind]) => runs.some(run => run.norms[kind]))) {
    addChart(gridOf("norms"), `${title} of each layer`, () => layerLines(kind), {log: true});
    const profiles = () => profileLines(run => lastNorms(run, kind));
    addChart(gridOf("norms", 1), `${title} by depth`, profiles, {log: true, byLayer: true});
  }
  for (const section of byId("curves").querySelectorAll("section")) section.hidden = !section.querySelector("figure");
}

function addControls() {
  byId("smoothing").max = windows.length - 1;
  byId("smoothing").value = Math.max(0, countUpTo(windows, mostSteps / 100) - 1);
  if (runs.some(run => run.twin)) byId("baseline").add(new Option("its twin", "twin", true, true));
  byId("baseline").parentNode.hidden = byId("switches").hidden = runs.length === 1;
  runs.forEach((run, index) => {
    byId("switches").append(make("label", {}, run.switch, tagged(run)));
    byId("baseline").add(new Option(run.name, index));
    if (Object.keys(run.norms).length) byId("inspected").add(new Option(run.name, index));
  });
  for (const id of ["all", "none"]) {
    byId(id).addEventListener("click", () => {
      for (const run of runs) run.switch.checked = id === "all";
      update();
    });
  }
  byId("curves").addEventListener("input", update);
  byId("axis").addEventListener("input", unzoom);
  byId("unzoom").addEventListener("click", unzoom);
  addEventListener("scroll", hideValues);
}

byId("curves").hidden = false;
addCharts();
addControls();
redraw();
