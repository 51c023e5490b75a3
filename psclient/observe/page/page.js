// Draws now.json once a second. Text only ever enters the page as text nodes.
"use strict";

const TINTS = 5;
const tints = new Map();
const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);

function tintOf(name) {
  if (!tints.has(name)) tints.set(name, `tint${tints.size % TINTS}`);
  return tints.get(name);
}

function drawTable(id, [heading, ...rows]) {
  const cell = (text) => html("td", { title: text, class: text === "lost" ? "lost" : "" }, text);
  byId(id).replaceChildren(
    html("tr", {}, ...heading.map((text) => html("th", {}, text))),
    ...rows.map((row) => html("tr", {}, ...row.map(cell))),
  );
}

function timeAxis(left, right, bottom, seconds) {
  return [label(left, bottom, "start", `${seconds} s ago`), label(right, bottom, "end", "now")];
}

function drawSeries(id, values, seconds) {
  const [left, right, top, bottom] = [50, 498, 8, 112];
  const most = Math.max(1, ...values);
  const step = (right - left) / (values.length - 1);
  const points = values.map((v, i) => `${left + i * step},${bottom - (v / most) * (bottom - top)}`);
  byId(id).replaceChildren(
    svg("line", { class: "grid", x1: left, x2: right, y1: top, y2: top }),
    label(left - 6, top + 4, "end", most.toLocaleString()),
    label(left - 6, bottom + 4, "end", "0"),
    svg("polygon", { class: "series", points: `${left},${bottom} ${points.join(" ")} ${right},${bottom}` }),
    ...timeAxis(left, right, 127, seconds),
  );
}

function drawTimeline({ lanes: spansByWorker, problems, seconds }) {
  const [left, right, pitch] = [70, 1058, 22];
  const x = (ago) => right - (Math.min(ago, seconds) / seconds) * (right - left);
  const shapes = [];
  const legend = new Map();
  Object.entries(spansByWorker).forEach(([worker, calls], row) => {
    const y = row * pitch;
    shapes.push(label(0, y + 13, "start", `worker ${worker}`));
    shapes.push(svg("line", { class: "grid", x1: left, x2: right, y1: y + 9, y2: y + 9 }));
    for (const [began, ended, name, ending] of calls) {
      const ordinary = ending === "finished" || ending === "running";
      const tint = ordinary ? tintOf(name) : ending;
      const box = { class: tint, x: x(began), y, width: Math.max(1, x(ended) - x(began)), height: 18 };
      shapes.push(svg("rect", box, svg("title", {}, `${name}: ${ending}`)));
      legend.set(ordinary ? name : `(${ending})`, tint);
    }
    for (const [ago, where, text] of problems) {
      if (ago < seconds && (where === null || String(where) === worker)) {
        const stroke = { class: "problem", x1: x(ago), x2: x(ago), y1: y - 2, y2: y + 20 };
        shapes.push(svg("line", stroke, svg("title", {}, text)));
      }
    }
  });
  const height = Object.keys(spansByWorker).length * pitch + 14;
  byId("timeline").setAttribute("viewBox", `0 0 1060 ${height}`);
  byId("timeline").replaceChildren(...shapes, ...timeAxis(left, right, height - 2, seconds));
  byId("legend").replaceChildren(...[...legend].map(([name, tint]) => html("span", { class: tint }, name)));
}

function draw(now) {
  const { bottleneck, evidence, advice } = now.diagnosis;
  const [verdict, reasons] = byId("diagnosis").children;
  byId("diagnosis").classList.toggle("alarm", bottleneck !== null);
  verdict.textContent = bottleneck ? `Bottleneck: ${bottleneck}` : "No bottleneck found";
  reasons.textContent = `${evidence} ${advice}`;
  ["closures", "workers", "ps", "timers"].forEach((id, i) => drawTable(id, now.tables[i]));
  byId("dynamic-section").hidden = !now.tables[4];
  if (now.tables[4]) drawTable("dynamic", now.tables[4]);
  drawSeries("rate", now.rate, now.seconds);
  drawSeries("depth", now.depth, now.seconds);
  drawTimeline(now);
  const items = now.problems.map(([ago, , text]) =>
    html("li", {}, html("time", {}, `${Math.round(ago).toLocaleString()} s ago`), text),
  );
  byId("problems").replaceChildren(...(items.length ? items : [html("li", {}, "None.")]));
}

async function refresh() {
  const now = await fetch("now.json", { signal: AbortSignal.timeout(10000) })
    .then((response) => response.json())
    .catch(() => null);
  setTimeout(refresh, 1000);
  document.body.classList.toggle("stale", !now);
  byId("connection").textContent = now ? "Live" : "The client is not answering. This is its last state.";
  // Redrawing would take away the selection of somebody who is copying an error.
  if (now && getSelection().isCollapsed) draw(now);
}

refresh();
