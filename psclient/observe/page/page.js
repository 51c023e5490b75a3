// Draws each update that the client sends, and says so when they stop coming.

import { updateChildren } from "./elements.js";
import { duration } from "./formats.js";
import { banner, sections } from "./sections.js";

const SILENT_SECONDS = 8;
const updates = new EventSource("updates");
let now = null; // the latest update
let heardAt = Date.now();
let connectionBroken = false;

const silentSeconds = () => (Date.now() - heardAt) / 1000;
const isSilent = () => !now?.ended && (connectionBroken || silentSeconds() > SILENT_SECONDS);

const silence = () => ({
  level: "alarm",
  title: "The client is not answering",
  evidence: `It has sent nothing for ${duration(silentSeconds())}, and has not said that the job ended.`,
  advice: "Its process may be killed or frozen, or the network may be down. All below is out of date.",
});

function draw() {
  const silent = isSilent();
  if (!now && !silent) return;
  const banners = silent ? [silence()] : now.banners;
  const state = silent ? "silent" : now.ended ? "ended" : "live";
  const words = {
    silent: () => "No connection",
    ended: () => `Ended at ${new Date(heardAt).toLocaleTimeString()}`,
    live: () => `Live, ${duration(now.age)} since the start`,
  };
  const urgent = state === "ended" || banners[0].level === "alarm";
  document.title = urgent ? `${banners[0].title} · psclient` : "psclient";
  document.body.className = state;
  document.querySelector("nav").hidden = state !== "live";
  updateChildren(document.getElementById("connection"), [words[state]()]);
  updateChildren(document.getElementById("banners"), banners.map(banner));
  if (now) updateChildren(document.querySelector("main"), sections(now, draw));
}

updates.onmessage = (message) => {
  [now, heardAt, connectionBroken] = [JSON.parse(message.data), Date.now(), false];
  if (now.ended) updates.close();
  draw();
};
updates.onerror = () => {
  connectionBroken = true; // the browser goes on trying to connect
  draw();
};
setInterval(() => isSilent() && draw(), 1000);
