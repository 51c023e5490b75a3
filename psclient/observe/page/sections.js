// Describes each section of the page, from the data that `page_data.py` makes.

import { chart, lane, lookOf, timeAxis } from "./charts.js";
import { element as e } from "./elements.js";
import { bytes, counted, duration, figure, whole } from "./formats.js";

const FOLDED_CHARACTERS = 300;
const FOLDED_LINES = 4;
const unfolded = new Set();

const note = (text) => e("p", { class: "note" }, text);
const badge = (state) => e("span", { class: `state ${state}` }, state);
const bar = (value, max) => e("progress", { value, max });
const when = (ago, now) => `${duration(ago)} ${now.ended ? "before the end" : "ago"}`;
const card = (attributes, title, ...content) => e("section", attributes, e("h2", {}, title), content);
const row = (id, ...cards) => e("div", { id, class: "row" }, cards);

export const banner = ({ level, title, evidence, advice }) =>
  e(
    "section",
    { class: `banner ${level}`, key: title },
    e("h2", level === "alarm" ? { role: "alert" } : {}, title),
    e("p", {}, evidence),
    advice !== "" && e("p", { class: "advice" }, advice),
  );

const tile = (id, title, value, tone, ...rest) =>
  card({ id, class: "tile" }, title, e("p", { class: `value ${tone}` }, value), rest);

function rateTile({ ended, steps, age, workers }) {
  const [title, rate] = ended ? ["Mean steps a second", steps / age] : ["Steps a second", workers.rate];
  return tile("speed", title, figure(rate), "", note(`${counted(steps, "step")} in all`));
}

function workersTile({ workers: { count, live, lost }, ended }) {
  const others = [lost && `${whole(lost)} lost`, count - live - lost && `${whole(count - live - lost)} waiting to rejoin`];
  const detail = others.filter(Boolean).join(", ") || (ended ? "at the end" : "none lost");
  return tile("live", "Workers", `${whole(count - lost)} of ${whole(count)}`, lost ? "bad" : "", note(detail));
}

function epochTile({ epoch: report, banners, ended }) {
  if (!report) return null;
  const { epoch, epochs, batches, done, total, unit, stage, seconds_left: left } = report;
  const moving = !ended && banners.every(({ level }) => level !== "alarm");
  const details = [
    total !== null && `${whole(done)} of ${whole(total)} ${unit}`,
    (total === null || unit !== "batches") && counted(batches, "batch", "batches"),
    stage !== "training" && (stage === "finished" && unit === "batches" && done < total ? "ended early" : stage),
    moving && left !== null && `${duration(left)} left`,
  ];
  const value = whole(epoch + 1) + (epochs === null ? "" : ` of ${whole(epochs)}`);
  return tile("epoch", "Epoch", value, "", total > 0 && bar(done, total), note(details.filter(Boolean).join(", ")));
}

function checkpointTile({ checkpoint: { age, set_up: isSetUp }, ended }) {
  if (age !== null) {
    return tile("checkpoint", "Last checkpoint", duration(age), "", note(ended ? "before the end" : "ago"));
  }
  const why = isSetUp ? "none has been saved" : "client.checkpoint is not set up";
  return tile("checkpoint", "Last checkpoint", "None", "", note(why));
}

function closures({ closures: counts }) {
  const names = { queued: "queued", inflight: "running", finished: "finished", failed: "failed", cancelled: "cancelled" };
  const items = Object.entries(names).map(([state, name]) =>
    e("li", { class: state === "failed" && counts.failed ? "bad" : "" }, e("b", {}, whole(counts[state])), ` ${name}`),
  );
  return card({ id: "closures" }, "Closures", e("ul", {}, items));
}

function curves(now) {
  const byName = new Map(now.curves);
  const names = [...new Set([...byName.keys()].map((name) => name.replace(/^val_/, "")))];
  names.sort((a, b) => (b === "loss") - (a === "loss"));
  const seconds = Math.max(1, ...now.curves.map(([, points]) => points[0][0]));
  const cards = names.map((name) => {
    const series = [
      { kind: "training", points: byName.get(name) },
      { kind: "validation", points: byName.get(`val_${name}`) },
    ].filter(({ points }) => points);
    const latest = series.map(({ kind, points }) =>
      e("span", { class: `key ${kind}` }, `${kind} `, e("b", {}, figure(points.at(-1)[1], 4))),
    );
    return card({ key: name }, [e("span", {}, name), latest], chart(series, seconds, now.ended));
  });
  return cards.length > 0 && row("curves", cards);
}

function counts(id, title, values, now) {
  const points = values.map((value, at) => [values.length - 1 - at, value]);
  return card({ id }, title, chart([{ kind: "filled", points }], values.length - 1, now.ended));
}

function message(key, text, redraw) {
  const start = text.slice(0, FOLDED_CHARACTERS).split("\n").slice(0, FOLDED_LINES).join("\n");
  if (start === text) return e("pre", {}, text);
  const open = unfolded.has(key);
  const onclick = () => (open ? unfolded.delete(key) : unfolded.add(key), redraw());
  return [
    e("pre", {}, open ? text : `${start}…`),
    e("button", { onclick, "aria-expanded": open }, open ? "Show less" : "Show the whole message"),
  ];
}

function errors(now, redraw) {
  const { lines, more } = now.errors;
  const items = lines.map(({ key, text, count, workers, ago }) => {
    const where = workers.length === 1 ? `worker ${workers[0]}` : counted(workers.length, "worker");
    const times = count > 1 ? `${whole(count)} times` : "Once";
    const details = `${workers.length ? ` on ${where}` : ""}, ${count > 1 ? "most recently " : ""}${when(ago, now)}`;
    return e("li", { key }, e("p", { class: "note" }, e("b", { class: "bad" }, times), details), message(key, text, redraw));
  });
  const rest = more > 0 && note(`Not shown: ${counted(more, "earlier error")}.`);
  return items.length > 0 && card({ id: "errors" }, "Errors", e("ul", {}, items), rest);
}

function events(now) {
  const { lines, more } = now.events;
  const items = lines.map(({ key, text, kind, ago }) =>
    e("li", { key, class: kind }, e("p", { class: "note" }, when(ago, now)), e("p", {}, text)),
  );
  const rest = more > 0 && note(`Not shown: ${counted(more, "earlier event")}. The trace has them.`);
  return items.length > 0 && card({ id: "events" }, "Faults and changes", e("ul", {}, items), rest);
}

function workers(now) {
  const { rows, count } = now.workers;
  const cell = (name, ...content) => e("div", { class: name }, content);
  const items = rows.map(({ index, address, state, steps, rate, function: running }) =>
    e(
      "li",
      { key: index },
      cell("name", e("b", {}, `worker ${index}`), " ", e("span", { class: "note" }, address)),
      cell("status", badge(now.ended && state !== "lost" ? "ended" : state)),
      cell("rate", now.ended || state === "lost" || state === "waiting" ? "" : `${figure(rate)}/s`),
      cell("steps", counted(steps, "step")),
      cell("running", now.ended ? "" : (running ?? "")),
      lane(now.lanes[index], now.problems.filter(([, where]) => where === null || where === index), now.lane_times),
    ),
  );
  const looks = new Map(Object.values(now.lanes).flat().map(lookOf));
  const legend = [...looks].sort().map(([name, tint]) => e("span", { class: `key ${tint}` }, name));
  const hidden = count - rows.length;
  return card(
    { id: "workers" },
    [e("span", {}, "Workers"), legend],
    e("ul", {}, items),
    timeAxis(now.lane_times[0], now.ended),
    hidden > 0 && note(`Not shown: the ${counted(hidden, "fastest worker")}. The metrics have them all.`),
  );
}

function usage({ usage: used, plain, state }) {
  const fact = (name, text, ...rest) => [e("dt", {}, name), e("dd", {}, e("span", {}, text), rest)];
  if (used) {
    const cores = `${figure(used.cores)} ${used.cores === 1 ? "core" : "cores"}`;
    return e(
      "dl",
      {},
      fact("Memory", `${bytes(used.memory)} of ${bytes(used.memory_limit)}`, bar(used.memory, used.memory_limit)),
      fact("CPU", `${whole((100 * used.cpu) / used.cores)}% of ${cores}`, bar(used.cpu, used.cores)),
      fact("Traffic", `${bytes(used.received)}/s in, ${bytes(used.sent)}/s out`),
    );
  }
  let why = state === "lost" ? "this ps is lost" : "this ps has not reported them lately";
  if (plain && state !== "lost") why = "this is a plain tf.distribute.Server. Start it with psclient.serve to see them";
  return note(`Memory, CPU and traffic are not known, because ${why}.`);
}

function ps(task) {
  const { index, address, state, variables, largest } = task;
  const items = largest.map(({ name, bytes: size, slot_bytes: slots }) =>
    e("li", {}, e("span", {}, name), e("span", {}, bytes(size) + (slots ? ` + ${bytes(slots)} in slots` : ""))),
  );
  const total = `${counted(variables, "variable")}, ${bytes(task.bytes)} in all`;
  return card(
    { key: index, class: state },
    [e("span", {}, `ps ${index} `, e("span", { class: "note" }, address)), badge(state)],
    usage(task),
    e("h3", {}, variables > largest.length ? `${total}. The largest:` : total),
    e("ul", { class: "sizes" }, items),
  );
}

function dynamicTables({ dynamic }) {
  const cards = Object.entries(dynamic).map(([name, { rows, capacity, admissions, evictions }]) =>
    card(
      { key: name },
      `Dynamic table ${name}`,
      e("p", {}, `${whole(rows)} of ${counted(capacity, "row")} in use`),
      bar(rows, capacity),
      note(`${counted(admissions, "admission")}, ${counted(evictions, "eviction")}`),
    ),
  );
  return cards.length > 0 && row("dynamic", cards);
}

// `redraw` is called when the reader has changed how something is shown.
export function sections(now, redraw) {
  const problems = [errors(now, redraw), events(now)];
  return [
    row("tiles", rateTile(now), workersTile(now), epochTile(now), checkpointTile(now)),
    closures(now),
    curves(now),
    row("history", counts("rate", "Steps a second", now.rate, now), counts("depth", "Queued closures", now.depth, now)),
    problems.some(Boolean) && row("problems", problems),
    workers(now),
    row("ps", now.ps.map(ps)),
    dynamicTables(now),
  ].filter(Boolean);
}
