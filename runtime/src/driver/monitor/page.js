// @ts-check
// The status page. Names come from users, so all text goes in as text nodes, and never as markup.
"use strict";

/**
 * @typedef {string | number} Moment
 * @typedef {{secs: number, nanos: number}} Span
 * @typedef {{operator: string, index: number}} Name
 * @typedef {{key: string, message: string, since: Moment, waits_for: string[], held: string | null,
 *   mailbox_messages: number}} Waiting
 * @typedef {{mailbox_messages: number, mailbox_bytes: number, waiting: number, longest_waiting: Waiting[]}} Actors
 * @typedef {{name: Name, actors: Actors | null, inputs: string[], mode: string, epoch: number, primary: string,
 *   standbys: string[], joining: string[], standby_lag: number, records_per_second: number,
 *   busy: number, backpressured: number, waits_for: null | string | {Task: Name},
 *   queue_bytes: number, outbox_bytes: number, watermark: Moment | null, late: number,
 *   dead_letters: number, state_rows: number, state_bytes: number, state_memory_bytes: number | null,
 *   state_disk_bytes: number | null, state_hit_rate: number | null}} Task
 * @typedef {{operator: string, message: string, outcome: string, count: number, time: Span,
 *   within: [Span, number][]}} Requests
 * @typedef {{requests: Requests[], effects: Requests[], job: string, time: Moment, node: string | null, supervisor: string | null,
 *   health: {problems: string[], notes: string[]}, report: Record<string, number>, tasks: Task[],
 *   checkpoint: {took: Span} | null, checkpoint_age: Span, slack: Span, availability: number,
 *   slack_history: [Moment, Span][], timeline: [Moment, object][]}} Snapshot
 */

/** @type {(tag: string, style: string, ...children: (Node | string)[]) => HTMLElement} */
function make(tag, style, ...children) {
  const element = document.createElement(tag);
  element.className = style;
  element.append(...children);
  return element;
}

/** @type {(tag: string, attributes: Record<string, string | number>) => SVGElement} */
function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  return element;
}

/** @type {(id: string, ...children: (Node | string)[]) => void} */
const fill = (id, ...children) => document.getElementById(id)?.replaceChildren(...children);
/** @type {(span: Span) => number} */
const seconds = (span) => span.secs + span.nanos / 1e9;
const count = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
/** @type {(name: Name) => string} */
const title = (name) => `${name.operator}[${name.index}]`;
/** @type {(share: number) => string} */
const percent = (share) => `${(100 * share).toFixed(0)}%`;

/** @type {(value: number, units: [number, string][]) => string} */
function scaled(value, units) {
  const [size, unit] = units.find(([size]) => value >= size) ?? units[units.length - 1];
  return `${Number((value / size).toPrecision(3))} ${unit}`;
}

/** @type {(value: number) => string} */
const bytes = (value) => scaled(value, [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [1024, "KiB"], [1, "B"]]);
/** @type {(value: number) => string} */
const duration = (value) => scaled(value, [[86400, "d"], [3600, "h"], [1, "s"], [1e-3, "ms"]]);

/** @type {(at: Moment) => number} */
const millis = (at) => new Date(at).getTime();

/** @type {(at: Moment | null) => string} */
function moment(at) {
  const date = new Date(at ?? NaN);
  return Number.isNaN(date.getTime()) ? "" : date.toISOString().replace(/\.\d+/, "");
}

/** @type {Record<string, string>} */
const WAITS = {
  Standby: "its standby", Checkpoint: "a checkpoint", Outside: "the outside world", Table: "its table",
  Room: "a full store", Mail: "too much mail",
};

/** @type {(task: Task) => HTMLElement} */
function taskRow(task) {
  /** @type {(style: string, share: number) => HTMLElement} */
  const bar = (style, share) => {
    const element = make("span", style);
    element.style.width = percent(share);
    return element;
  };
  const wait = task.waits_for;
  const blocker = typeof wait === "string" ? WAITS[wait] : wait && title(wait.Task);
  return make(
    "div", "task",
    make("span", "seat primary", task.primary),
    ...task.standbys.map((host) => make("span", "seat", host)),
    ...task.joining.map((host) => make("span", "seat joining", host)),
    make("span", "faint epoch", `epoch ${task.epoch}`),
    make("div", "load", bar("busy", task.busy), bar("blocked", task.backpressured)),
    make("div", "bad", blocker ? `blocked by ${blocker}` : ""),
  );
}

/** @type {(tasks: Task[]) => void} */
function drawGraph(tasks) {
  /** @type {Map<string, {own: Task[], depth: number, box: HTMLElement}>} */
  const operators = new Map();
  /** @type {HTMLElement[]} */
  const columns = [];
  for (const { name: { operator }, inputs, mode } of tasks.filter((it) => it.name.index === 0)) {
    const own = tasks.filter((task) => task.name.operator === operator);
    const depth = Math.max(-1, ...inputs.map((input) => operators.get(input)?.depth ?? 0)) + 1;
    const rate = own.reduce((sum, task) => sum + task.records_per_second, 0);
    const about = make("span", "faint", ` ${mode}, ${count(rate)}/s`);
    const box = make("div", "operator", make("b", "", operator), about, ...own.map(taskRow));
    (columns[depth] ??= make("div", "column")).append(box);
    operators.set(operator, { own, depth, box });
  }
  const edges = shape("svg", { id: "edges" });
  fill("graph", edges, ...columns.filter(Boolean));
  for (const [name, { own, box }] of operators) {
    for (const from of own[0].inputs.flatMap((input) => operators.get(input) ?? [])) {
      const [x1, y1] = [from.box.offsetLeft + from.box.offsetWidth, from.box.offsetTop + from.box.offsetHeight / 2];
      const [x2, y2] = [box.offsetLeft, box.offsetTop + box.offsetHeight / 2];
      const blocked = from.own.some(({ waits_for: it }) => typeof it === "object" && it?.Task.operator === name);
      const d = `M${x1} ${y1}C${x1 + 30} ${y1} ${x2 - 30} ${y2} ${x2} ${y2}m-7 -4l7 4l-7 4`;
      edges.append(shape("path", { d, class: blocked ? "blocked" : "" }));
    }
  }
}

/** @type {(snapshot: Snapshot, told: string[]) => void} */
function drawHistory({ time: now, slack_history: slack, timeline }, told) {
  const time = millis(now);
  const since = Math.min(millis(slack[0]?.[0] ?? now), time - 10_000);
  /** @type {(at: Moment) => number} */
  const x = (at) => (100 * (millis(at) - since)) / (time - since);
  const most = Math.max(1e-3, ...slack.map(([, span]) => seconds(span)));
  const points = slack.map(([at, span]) => `${x(at)},${98 - (96 * seconds(span)) / most}`);
  fill("slack-title", `Slack over the last ${duration((time - since) / 1000)}, from 0 to ${duration(most)}`);
  fill("slack", shape("polyline", { points: points.join(" ") }));

  /** @type {(event: object) => string} */
  const style = (event) => ("Failover" in event || "Rollback" in event ? "bad" : "CheckpointCompleted" in event ? "good" : "");
  const marks = timeline.filter(([at, event]) => x(at) >= 0 && style(event)).map(([at, event]) => {
    const place = `${x(at)}%`;
    return shape("line", { x1: place, x2: place, y1: style(event) === "bad" ? 0 : 14, y2: 22, class: style(event) });
  });
  fill("strip", ...marks);
  const styles = timeline.map(([, event]) => style(event));
  const lines = timeline.map(([at], index) => make("li", styles[index], make("time", "", moment(at).slice(11, 19)), told[index]));
  // Checkpoints come every second, so only the latest gets a line.
  fill("timeline", ...lines.filter((_, index) => styles[index] !== "good" || index === styles.lastIndexOf("good")).reverse());
}

/** @type {[string, (task: Task) => string][]} */
const COLUMNS = [
  ["Task", (task) => title(task.name)],
  ["Records/s", (task) => count(task.records_per_second)],
  ["Busy", (task) => percent(task.busy)],
  ["Blocked", (task) => percent(task.backpressured)],
  ["Queue", (task) => bytes(task.queue_bytes)],
  ["Outbox", (task) => bytes(task.outbox_bytes)],
  ["Mailboxes", ({ actors }) => (actors ? `${count(actors.mailbox_messages)}, ${bytes(actors.mailbox_bytes)}` : "")],
  ["Waiting", ({ actors }) => (actors ? count(actors.waiting) : "")],
  ["State", (task) => `${count(task.state_rows)} rows, ${bytes(task.state_bytes)}`],
  ["Memory", (task) => (task.state_memory_bytes === null ? "" : bytes(task.state_memory_bytes))],
  ["Disk", (task) => (task.state_disk_bytes === null ? "" : bytes(task.state_disk_bytes))],
  ["Hits", (task) => (task.state_hit_rate === null ? "" : percent(task.state_hit_rate))],
  ["Standby lag", (task) => count(task.standby_lag)],
  ["Watermark", (task) => moment(task.watermark)],
  ["Late", (task) => count(task.late)],
  ["Dead letters", (task) => count(task.dead_letters)],
];

/** @type {(snapshot: Snapshot) => void} */
function drawWaiting({ time, tasks }) {
  const lines = tasks.flatMap(({ name, actors }) => (actors?.longest_waiting ?? []).map((it) => {
    const span = duration(Math.max(0, millis(time) - millis(it.since)) / 1000);
    const about = make("span", "faint", ` has waited for ${span}, with ${count(it.mailbox_messages)} behind it`);
    const held = it.held === null ? "" : `, and is held: ${it.held}`;
    return make("li", held && "bad", make("b", "", `${name.operator} ${it.message}`), about, held);
  }));
  fill("waiting", ...lines);
  document.getElementById("handlers")?.toggleAttribute("hidden", lines.length === 0);
}

/** The totals of all requests at each refresh, for up to five minutes. @type {{at: number, count: number, time: number}[]} */
const totals = [];

/** @type {(id: string, name: string, values: number[], show: (value: number) => string) => void} */
function plot(id, name, values, show) {
  const most = Math.max(0, ...values);
  const points = values.map((value, index) => `${(100 * index) / Math.max(1, values.length - 1)},${98 - (96 * value) / (most || 1)}`);
  fill(`${id}-title`, `${name} since this page was opened, from 0 to ${show(most)}`);
  fill(id, shape("polyline", { points: points.join(" ") }));
}

/** @type {(snapshot: Snapshot) => void} */
function drawRequests({ requests, effects }) {
  /** @type {(value: (it: Requests) => number) => number} */
  const sum = (value) => requests.reduce((total, it) => total + value(it), 0);
  totals.push({ at: performance.now() / 1000, count: sum((it) => it.count), time: sum((it) => seconds(it.time)) });
  totals.splice(0, totals.length - 600);
  const steps = totals.slice(1).map((now, index) => ({ now, before: totals[index], more: Math.max(0, now.count - totals[index].count) }));
  plot("rates", "Requests a second", steps.map(({ now, before, more }) => more / (now.at - before.at)), count);
  plot("latencies", "Their mean time", steps.map(({ now, before, more }) => more && (now.time - before.time) / more), duration);

  /** @type {(it: Requests, share: number) => string} */
  const bound = (it, share) => {
    const bucket = it.within.find(([, within]) => within >= share * it.count);
    return bucket ? duration(seconds(bucket[0])) : "longer";
  };
  /** @type {(id: string, title: string, rows: Requests[]) => void} */
  const list = (id, title, rows) => {
    const cells = rows.map((it) => [`${it.operator} ${it.message}`, it.outcome, count(it.count), bound(it, 0.5), bound(it, 0.99)]);
    const head = [title, "Outcome", "Count", "Half within", "99% within"];
    fill(id, make("tr", "", ...head.map((name) => make("th", "", name))), ...cells.map((row) => make("tr", "", ...row.map((it) => make("td", "", it)))));
    document.getElementById(id)?.toggleAttribute("hidden", rows.length === 0);
  };
  list("requests", "Requests from this process", requests);
  list("effects", "Attempts at effects", effects);
  document.getElementById("asked")?.toggleAttribute("hidden", requests.length + effects.length === 0);
}

/** @type {(snapshot: Snapshot, told: string[]) => void} */
function draw(snapshot, told) {
  const { job, node, supervisor, health, report, checkpoint, tasks } = snapshot;
  document.title = `${job} · Standfast`;
  fill("job", job);
  fill("verdict", health.problems.length ? make("span", "bad", "stalled") : make("span", "good", "healthy"));
  fill("where", node === null ? "one process" : `node ${node}, supervised by ${supervisor ?? "nobody"}`);
  fill("health", ...health.problems.map((it) => make("li", "bad", it)), ...health.notes.map((it) => make("li", "warn", it)));
  const figures = [
    ["Records in, out", `${count(report.records_in)}, ${count(report.records_out)}`],
    ["Slack", duration(seconds(snapshot.slack))],
    ["Availability", `${(100 * snapshot.availability).toFixed(2)}%`],
    ["Failovers, rollbacks", `${report.failovers}, ${report.rollbacks}`],
    ["Last checkpoint took", checkpoint ? duration(seconds(checkpoint.took)) : "none yet"],
    ["Its age", duration(seconds(snapshot.checkpoint_age))],
  ];
  fill("figures", ...figures.map(([name, value]) => make("div", "", make("span", "faint", name), make("b", "", value))));
  drawGraph(tasks);
  drawRequests(snapshot);
drawWaiting(snapshot);
  drawHistory(snapshot, told);
  const rows = tasks.map((task) => make("tr", "", ...COLUMNS.map(([, value]) => make("td", "", value(task)))));
  fill("tasks", make("tr", "", ...COLUMNS.map(([name]) => make("th", "", name))), ...rows);
}

async function refresh() {
  try {
    const { snapshot, told } = await (await fetch("page.json", { signal: AbortSignal.timeout(5000) })).json();
    draw(snapshot, told);
  } catch (error) {
    fill("verdict", make("span", "bad", `no answer, so this is out of date (${error})`));
  }
  setTimeout(refresh, 500);
}

refresh();
