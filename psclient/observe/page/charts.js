// Charts and timelines. Their shapes stretch to any width. Their labels are HTML, and do not.

import { element as e } from "./elements.js";
import { duration, figure } from "./formats.js";

const [WIDTH, HEIGHT] = [1000, 100];
const TINTS = 5;
const tints = new Map();

const drawing = (kind, ...shapes) =>
  e("svg", { class: kind, viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" }, shapes);

export function timeAxis(seconds, ended) {
  const [before, last] = ended ? ["before the end", "the end"] : ["ago", "now"];
  return e("div", { class: "times" }, e("span", {}, `${duration(seconds)} ${before}`), e("span", {}, last));
}

// Each series has a `kind` and `points`, which are pairs of seconds ago and a value. A "filled"
// chart starts at zero. A value that is not a number leaves a gap.
export function chart(series, seconds, ended) {
  const values = series.flatMap(({ points }) => points.map(([, y]) => y)).filter(Number.isFinite);
  const filled = series[0].kind === "filled";
  const low = filled || !values.length ? 0 : Math.min(...values);
  const most = Math.max(low, ...values);
  const high = most > low ? most : low + 1;
  const place = ([ago, y]) =>
    `${(WIDTH * (1 - ago / seconds)).toFixed(1)},${((HEIGHT * (high - y)) / (high - low)).toFixed(1)}`;
  const paths = series.map(({ kind, points }) => {
    const joins = (at) => at > 0 && Number.isFinite(points[at - 1][1]);
    const known = (draw) => points.map((p, at) => (Number.isFinite(p[1]) ? draw(p, at) : "")).join("");
    const line = known((point, at) => (joins(at) ? `L${place(point)}` : `M${place(point)}h0`));
    return [
      filled && e("path", { class: "area", d: `${line}V${HEIGHT}H0Z` }),
      e("path", { class: `line ${kind}`, d: line }),
      kind === "validation" && e("path", { class: `dots ${kind}`, d: known((p) => `M${place(p)}h0`) }),
    ];
  });
  return e(
    "div",
    { class: "chart" },
    e("div", { class: "scale" }, e("span", {}, figure(high)), e("span", {}, figure(low))),
    drawing("plot", paths),
    timeAxis(seconds, ended),
  );
}

// Returns the name that the legend has for a span, and the class that colours it.
export function lookOf([, , name, ending]) {
  if (ending !== "finished" && ending !== "running") return [`(${ending})`, ending];
  if (!tints.has(name)) tints.set(name, `tint${tints.size % TINTS}`);
  return [name, tints.get(name)];
}

// Draws one worker's spans from `start` to `end` seconds ago, with a mark for each of its problems.
export function lane(spans, problems, [start, end]) {
  const x = (ago) => (WIDTH * (start - Math.min(ago, start))) / (start - end);
  const boxes = spans.map((span) => {
    const [began, ended, name, ending] = span;
    const width = Math.max(2, x(ended) - x(began));
    const box = { class: lookOf(span)[1], x: Math.min(x(began), WIDTH - 2), width, height: HEIGHT };
    return e("rect", box, e("title", {}, `${name}: ${ending}`));
  });
  const marks = problems
    .filter(([ago]) => ago < start)
    .map(([ago, , text]) => e("line", { x1: x(ago), x2: x(ago), y2: HEIGHT }, e("title", {}, text)));
  return drawing("lane", boxes, marks);
}
