"use strict";
// Everything from the server goes into the page as text, never as markup.
const HEIGHT = 170, LEFT = 44, TOP = 12, BOTTOM = 146;
const HEALTH_FINDINGS = ["calls_fail", "worker_silent", "worker_restarted", "requests_refused", "worker_cannot_start", "reload_failed"];
const VERDICTS = { healthy: "good", degraded: "warning", failing: "bad", unknown: "" };
let period;  // What every tile and chart covers: its last second, and its length.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(child => child || child === 0));
  return node;
}
const html = (tag, kind, ...children) => fill(document.createElement(tag), { class: kind }, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const figure = value => value.toLocaleString("en", value < 100
  ? { maximumSignificantDigits: value < 1 ? 2 : 3 } : { maximumFractionDigits: 0 });
const largest = values => values.reduce((a, b) => Math.max(a, b), 0);
const sum = (records, name) => records.reduce((total, record) => total + record[name], 0);
const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;

function duration(seconds) {
  const [unit, length] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, each]) => seconds >= 2 * each) ?? ["s", 1];
  return `${Math.round(seconds / length)} ${unit}`;
}

function percent(part, whole) {
  const share = 100 * part / (whole || 1);
  return share > 0 && share < 1 ? "<1%" : share > 99 && share < 100 ? ">99%" : `${Math.round(share)}%`;
}

function ticks(from, to, count, least) {
  const rough = Math.max((to - from) / count, least), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find(factor => factor * power >= rough);
  const found = [];
  for (let at = Math.ceil(from / step); at * step <= to; at++) found.push(at * step + 0);
  return found;
}

// `draw` is given the two scales, and returns the marks.
function chart({ title, keys, from = 0, to, top, isCount, label, marks }, draw) {
  // A narrow screen gets a narrow chart, and not a wide one with its text shrunk.
  const width = Math.min(560, document.documentElement.clientWidth - 52), right = width - 14;
  top = (top || 1) * 1.12;
  const x = value => LEFT + (right - LEFT) * (value - from) / (to - from);
  const y = value => BOTTOM - (BOTTOM - TOP) * Math.min(value / top, 1);
  const axes = ticks(0, top, 4, isCount ? 1 : 0).flatMap(value => [
    svg("line", { class: "grid", x1: LEFT, x2: right, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 7, y: y(value) + 3.5, "text-anchor": "end" }, figure(value)),
  ]);
  const along = (marks ?? ticks(from, to, width / 60, 1)).map(value => svg(
    "text", { x: x(value), y: BOTTOM + 16, "text-anchor": "middle" }, (label || figure)(value)));
  return html("figure", "",
    html("figcaption", "", html("b", "", title),
      keys.filter(Boolean).map(([hue, text]) => html("span", hue && `key ${hue}`, text))),
    svg("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": title },
      axes, along, draw(x, y)));
}

const path = (points, x, y) => points.map(([a, b]) => `${x(a)},${y(b)}`).join(" ");
const line = (kind, points, x, y) => points.length === 1
  ? svg("circle", { class: `point ${kind}`, cx: x(points[0][0]), cy: y(points[0][1]), r: 2 })
  : svg("polyline", { class: `line ${kind}`, points: path(points, x, y) });
const area = (hue, points, x, y) => svg("polygon", {
  class: `area ${hue}`, points: path([[points[0][0], 0], ...points, [points.at(-1)[0], 0]], x, y) });

function timeChart(options, draw) {
  const step = [2, 5, 15, 30, 60].find(each => period.seconds <= 5 * each);
  const marks = Array.from({ length: Math.floor(period.seconds / step) + 1 }, (_, index) => -index * step);
  const label = value => value ? `−${step < 60 ? `${-value} s` : `${-value / 60} min`}` : "now";
  return chart({ ...options, from: -period.seconds, to: 0, marks, label }, draw);
}

// The runs of seconds that have a value. Idle time between them is a gap.
function runs(seconds, name) {
  const found = [];
  for (const second of seconds.filter(each => each[name] !== null)) {
    const at = second.at - period.at - 0.5;
    if (found.at(-1)?.at(-1)[0] !== at - 1) found.push([]);
    found.at(-1).push([at, second[name]]);
  }
  return found;
}
const lines = (hue, seconds, name, x, y) => runs(seconds, name).map(points => line(hue, points, x, y));
const filled = (hue, seconds, name, x, y) =>
  runs(seconds, name).flatMap(points => [area(hue, points, x, y), line(hue, points, x, y)]);
const level = (hue, value, x, y) => line(`${hue} dashed`, [[-period.seconds, value], [0, value]], x, y);
const peak = (seconds, name) => largest(seconds.map(second => second[name]));

// Each of `parts` is a hue, a name, and how to read its count from a second.
function countChart(title, seconds, parts) {
  const top = largest(seconds.map(second => parts.reduce((total, [, , count]) => total + count(second), 0)));
  const keys = parts.filter(([, name, count]) => name && seconds.some(count));
  return timeChart({ title, keys, top, isCount: true }, (x, y) => seconds.flatMap(second => {
    const width = x(1) - x(0);
    let below = 0;
    return parts.filter(([, , count]) => count(second) > 0).map(([hue, , count]) => svg("rect", {
      class: `count ${hue}`, x: x(second.at - period.at - 1), width: width > 5 ? width - 1 : width + 0.3,
      y: y(below += count(second)), height: BOTTOM - y(count(second)),
    }));
  }));
}

function rowsShown(method) {
  const rows = largest(method.activity.period.timings.map(([count]) => count));
  return Math.min(Math.max(method.max_batch_size, rows), Math.max(4, 2 * rows));
}

function costChart(method) {
  const { period: { timings }, curve } = method.activity, most = rowsShown(method);
  const fitted = curve ? curve.points.filter(([rows]) => rows <= most) : [];
  // One stall must not flatten the rest, so the slowest few are drawn at the top edge.
  let slower = 0.03 * sum(timings, 2);
  const [, usual] = [...timings].sort((a, b) => b[1] - a[1]).find(([, , count]) => (slower -= count) < 0);
  const top = largest([usual, ...fitted.map(([, ms]) => ms)]);
  const formula = curve &&
    `${figure(curve.fixed_ms)} + ${figure(curve.per_row_ms)} × rows, ±${Math.round(100 * curve.error)}%`;
  const keys = [["cool", "measured"], curve && ["accent", formula]];
  return chart({ title: "Batch time by rows, ms", keys, from: 0.3, to: most + 0.7, top }, (x, y) => [
    ...timings.map(([rows, ms]) => svg("circle", { class: "dot cool", cx: x(rows), cy: y(ms), r: 2.8 })),
    curve && line("accent fitted", fitted, x, y),
  ]);
}

function sizeChart(method) {
  const most = rowsShown(method), width = Math.ceil(most / 64), counts = new Map();
  for (const [rows, , count] of method.activity.period.timings) {
    const bin = Math.floor((rows - 1) / width);
    counts.set(bin, (counts.get(bin) || 0) + count);
  }
  const options = { from: 0.3, to: Math.ceil(most / width) * width + 0.7, top: largest([...counts.values()]) };
  return chart({ title: "Batches by rows", keys: [], isCount: true, ...options }, (x, y) =>
    [...counts].map(([bin, count]) => svg("rect", {
      class: "bar accent", rx: 2, x: x(bin * width + 0.6), width: x(width - 0.2) - x(0),
      y: y(count), height: BOTTOM - y(count),
    })));
}

// Steps have no target, and a batched stream's is for its start.
const targetOf = method => method.is_step || (method.is_stream && !method.max_sequences) ? null : method.max_latency_ms;
const slotsOf = method => method.max_sequences * method.workers;

function latencyChart(method) {
  const seconds = method.activity.timeline, target = targetOf(method), worst = peak(seconds, "worst_ms");
  const title = method.max_sequences ? "Time to the first item, ms" : "Latency, ms";
  const isNear = target !== null && target < 5 * worst;
  const keys = [["cool", "mean"], ["grey", "slowest"],
    target !== null && [isNear ? "red" : "", `target ${figure(target)}${isNear ? "" : ", far above"}`]];
  return timeChart({ title, keys, top: Math.max(worst, isNear ? target : 0) }, (x, y) => [
    ...lines("grey", seconds, "worst_ms", x, y), ...filled("cool", seconds, "mean_ms", x, y),
    isNear && level("red", target, x, y),
  ]);
}

function queueChart({ activity: { timeline } }) {
  const keys = [["accent", "requests waiting"], ["red", "refused a second"]];
  const top = Math.max(peak(timeline, "queued"), peak(timeline, "refused"));
  return timeChart({ title: "Queue", keys, top, isCount: true }, (x, y) => [
    ...lines("red", timeline.filter(second => second.refused), "refused", x, y),
    ...filled("accent", timeline, "queued", x, y),
  ]);
}

function slotsChart(method) {
  const slots = slotsOf(method), keys = [["cool", "in use"], ["grey", `all ${figure(slots)}`]];
  return timeChart({ title: "Slots", keys, top: slots, isCount: true }, (x, y) => [
    level("grey", slots, x, y), ...filled("cool", method.activity.timeline, "running", x, y),
  ]);
}

const itemsChart = method =>
  countChart("Items a second", method.activity.timeline, [["accent", "", second => second.items]]);

function tiles(method) {
  const { timeline, queued, running, concurrency, workers, patience_s: patience, sequence_s: lasts } = method.activity;
  const { latency_ms: latency, first_item_ms: first, between_items_ms: between } = method.activity.period;
  const [succeeded, failed, refused, calls] = ["requests", "failed", "refused", "calls"].map(name => sum(timeline, name));
  const all = succeeded + failed + refused;
  const isLate = latency.p99 > (targetOf(method) ?? Infinity), isSequence = method.max_sequences !== null;
  return html("dl", "", [
    [method.is_step ? "Steps" : "Requests", all, `${figure(all / period.seconds)}/s`],
    failed && ["Failed", failed, percent(failed, all), true],
    refused && ["Refused", refused, percent(refused, all), true],
    isSequence && ["Slots in use", running, `of ${figure(slotsOf(method))}`],
    method.is_batched && ["Mean batch", sum(timeline, "rows") / calls, "rows"],
    !isSequence && ["Queue wait", 1000 * sum(timeline, "wait_s") / succeeded, "ms"],
    isSequence ? ["Duration", lasts, "s"] : ["Model time", 1000 * sum(timeline, "model_s") / calls, "ms"],
    !method.is_stream && ["Latency p99", latency.p99, "ms", isLate],
    method.is_stream && ["First item p99", first.p99, "ms", isLate],
    method.is_stream && ["Between items", between.p50, "ms"],
    ["Waiting", queued, "now"],
    method.is_batched && method.calls_at_once !== 1 && ["In flight", running, `of ${concurrency * workers} now`],
    patience && ["Callers wait", 1000 * patience, "ms", true],
  ].filter(Boolean).map(([name, value, unit, isBad]) => html("div", "", html("dt", "", name),
    html("dd", isBad ? "bad" : "", Number.isFinite(value) ? figure(value) : "–", " ", html("small", "", unit)))));
}

const groupCosts = method => method.activity.group_curves.map(group => html("p", "quiet",
  `${Math.round(100 * group.share)}% of rows, such as `, html("code", "", group.example),
  ` take ${figure(group.fixed_ms)} + ${figure(group.per_row_ms)} × rows ms`));

function settingTags(method) {
  const size = `up to ${method.max_batch_size} rows`, target = () => `${figure(method.max_latency_ms)} ms`;
  if (method.max_sequences) return [`up to ${method.max_sequences} sequences`, `first item within ${target()}`];
  if (!method.is_batched) return [method.is_batchable ? "batching off" : "not batchable"];
  return method.is_step ? [size] : [method.batching.strategy, size, `target ${target()}`];
}

function chartsOf(method) {
  if (method.max_sequences) return [latencyChart, slotsChart, itemsChart, queueChart];
  const batches = method.is_batched && method.activity.period.timings.length ? [costChart, sizeChart] : [];
  return [...batches, latencyChart, queueChart];
}

function methodCard(method) {
  const tags = [method.is_private && "private", method.is_step && "step", ...settingTags(method)].filter(Boolean);
  if (method.is_batched && method.calls_at_once !== 1) {
    tags.push(`${method.activity.concurrency ?? 1} at once${method.calls_at_once ? "" : ", by auto"}`);
  }
  tags.push(counted(method.workers, "worker"));
  const title = html("div", "title", html("h2", "", `${method.runner}.${method.method}`),
    tags.map(tag => html("span", "tag", tag)));
  const { timeline, workers } = method.activity;
  if (!timeline.length) {
    const why = !method.is_measured ? "Nothing is measured while metrics.enabled is false."
      : workers ? `No requests in the last ${duration(period.seconds)}.` : "No worker has answered.";
    return html("section", "", title, html("p", "quiet", why));
  }
  return html("section", "", title, tiles(method),
    html("div", "charts", chartsOf(method).map(draw => draw(method))), groupCosts(method));
}

// Each of `records` is a name, its cells as a text and a class, and the details under them.
const table = (columns, records) => html("table", "",
  html("thead", "", html("tr", "", columns.map(name => html("th", "", name)))),
  records.map(([name, cells, details]) => html("tbody", "",
    html("tr", "", html("td", "name", name), cells.map(([text, kind]) => html("td", kind || "", text))),
    details.length > 0 && html("tr", "", fill(html("td", "detail", details), { colspan: columns.length }, [])))));

function outcomesRecord({ name, requests, failed, refused, invalid, left, errors }) {
  const share = (count, kind) => count ? [percent(count, requests), kind] : ["0"];
  const details = errors.map(({ type, status, count }) => html("span", status >= 500 ? "bad" : "",
    `${figure(count)} ${type ? `${type} (${status})` : `with status ${status}`}`));
  if (left) details.push(html("span", "", `${figure(left)} left by their callers`));
  return [name, [[figure(requests)], share(failed, "bad"), share(refused, "warn"), share(invalid, "warn")], details];
}

function requestsCard({ outcomes, timeline, health }) {
  const title = html("div", "title", html("h2", "", `Requests in the last ${duration(period.seconds)}`));
  if (!outcomes.length) {
    const why = health === "unknown" ? "Nothing is counted while metrics.enabled is false." : "None.";
    return html("section", "", title, html("p", "quiet", why));
  }
  return html("section", "", title, html("div", "charts",
    html("div", "", table(["Route", "All", "Failed", "Refused", "Invalid"], outcomes.map(outcomesRecord))),
    timeline.length > 0 && countChart("Requests a second", timeline, [
      ["red", "failed", second => second.failed], ["accent", "refused", second => second.refused],
      ["grey", "invalid or left", second => second.invalid + second.left],
      ["cool", "succeeded", second => second.succeeded],
    ])));
}

function workerRecord(worker) {
  const known = (value, format) => [value === null ? "–" : format(value)];
  const details = worker.pid === null ? [] : [...worker.models, `corkserve ${worker.version}`,
    `up ${duration(worker.uptime_s)}`, `pid ${worker.pid} on ${worker.host}`];
  if (worker.is_canary) details.unshift("canary");
  const name = worker.index === null ? worker.runner : `${worker.runner}:${worker.index}`;
  return [worker.rollout ? `${name}@${worker.rollout}` : name, [
    [worker.state, worker.state === "ready" ? "fine" : "bad"],
    [worker.restarts ?? "–", worker.restarts && "warn"],
    known(worker.cpu_cores, cores => `${Math.round(100 * cores)}%`),
    known(worker.memory_bytes, bytes => bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${figure(bytes / 2 ** 30)} GiB`),
  ], details.map(text => html("span", "", text))];
}

const workersCard = ({ workers }) => html("section", "", html("div", "title", html("h2", "", "Workers")),
  table(["Worker", "State", "Restarts", "CPU", "Memory"], workers.map(workerRecord)));

function rolloutCard({ number, state, share, reason, stable, canary }) {
  const verb = { loading: "is loading", serving: `gets ${figure(100 * share)}% of the requests` }[state] ?? `was ${state}`;
  const side = (name, { models, requests, errors, invalid, retries, latency_ms: latency }) => [name, [
    [figure(requests)], errors ? [percent(errors, requests), "bad"] : ["0"],
    ...[latency.p50, latency.p99].map(ms => [ms ? `${figure(ms)} ms` : "–"]),
  ], [...models, invalid && `${figure(invalid)} invalid`, retries && `${figure(retries)} also sent to the stable version`]
    .filter(Boolean).map(text => html("span", "", text))];
  return html("section", "", html("div", "title", html("h2", "", `Rollout ${number}`)),
    html("p", reason ? "warn" : "", `${canary.models.join(", ")} ${verb}. ${reason}`),
    stable.requests + canary.requests > 0 &&
      table(["Since it began", "All", "Errors", "p50", "p99"], [side("stable", stable), side("canary", canary)]));
}

const findingCard = finding => html("article", finding.severity,
  html("h3", "", finding.title, html("span", "", finding.method)),
  html("p", "", finding.evidence), html("p", "fix", finding.fix),
  Object.entries(finding.settings).map(([key, value]) => html("code", "", `${key}=${JSON.stringify(value)}`)));

const byId = id => document.getElementById(id);

function showState(kind, text, isStale = false) {
  byId("state").className = `pill ${kind}`;
  if (byId("state").textContent !== text) byId("state").textContent = text;  // Screen readers say each change.
  document.body.classList.toggle("stale", isStale);
}

function showFindings(id, findings) {
  // Whoever is copying a setting keeps their selection.
  const selection = getSelection();
  if (selection.isCollapsed || !byId(id).contains(selection.anchorNode)) byId(id).replaceChildren(...findings.map(findingCard));
}

function show(snapshot) {
  const { service, version, health, methods, findings } = snapshot;
  period = { at: snapshot.at, seconds: snapshot.period_s };
  document.title = `${service} · ${health}`;
  byId("service").textContent = service;
  byId("brand").textContent = `corkserve ${version}`;
  const verdict = health === "unknown" ? "not measured" : health;
  showState(VERDICTS[health], `${verdict} · ${findings.length ? counted(findings.length, "finding") : "no findings"}`);
  const isFault = finding => HEALTH_FINDINGS.includes(finding.id);
  showFindings("faults", findings.filter(isFault));
  const rollouts = snapshot.rollout ? [rolloutCard(snapshot.rollout)] : [];
  byId("health").replaceChildren(requestsCard(snapshot), ...rollouts, workersCard(snapshot));
  showFindings("findings", findings.filter(each => !isFault(each)));
  byId("methods").replaceChildren(...methods.map(methodCard));
}

async function poll() {
  try {
    const response = await fetch(document.body.dataset.source, { signal: AbortSignal.timeout(5000) });
    if (!response.ok) throw new Error(`status ${response.status}`);
    show(await response.json());
  } catch (error) {
    showState("bad", `no answer: ${error.message}`, true);
  }
  setTimeout(() => requestAnimationFrame(poll), 1000);  // A hidden tab asks for nothing.
}
poll();
