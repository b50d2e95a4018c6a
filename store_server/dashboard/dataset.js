// One dataset's part of the page, which follows it as it changes, goes, or is created again.

import { datasetPath, get } from "./api.js";
import { card, html, note, patch, table } from "./dom.js";
import { Fields } from "./fields.js";
import { ago, bytes, count, plural, writerName } from "./format.js";
import { Means } from "./means.js";
import { poll } from "./poll.js";
import { Viewer } from "./viewer.js";

export function showDataset(element, name, now, signal) {
  let panels = null;
  element.replaceChildren();

  async function refresh() {
    try {
      const info = await get(datasetPath(name));
      if (signal.aborted) return;
      if (panels?.uid !== info.uid) panels = new Panels(info, now);
      if (!panels.element.isConnected) element.replaceChildren(panels.element);
      await panels.update(info);
    } catch (error) {
      if (signal.aborted || ![404, 422].includes(error.status)) return; // the banner tells of an outage
      const why = panels ? "This dataset has been deleted." : "The store has no dataset of this name.";
      element.replaceChildren(html("section.card.empty", {}, html("h2", {}, name), note(why)));
    }
  }
  poll(refresh, 2000, signal);
}

class Panels {
  #summary = html("p.quiet");
  #writers = html("div.scrolls");
  #attrs = html("div.scrolls");
  #seen = null; // the state of the dataset that the panels show
  #writerList = null;

  constructor({ name, uid }, now) {
    Object.assign(this, { uid, now, path: datasetPath(name) });
    this.means = new Means(this.path);
    this.viewer = new Viewer(this.path);
    this.fields = new Fields(this.path);
    this.element = html(
      "div.panels",
      {},
      html("header", {}, html("h2", {}, name), this.#summary),
      this.means.element,
      this.viewer.element,
      this.fields.element,
      card("writers", "Writers", false, this.#writers),
      card("attrs", "Configuration", false, this.#attrs),
    );
  }

  async update(info) {
    patch(this.#summary, summary(info));
    patch(this.#attrs, attrList(info.attrs));
    const state = `${info.next_segment} ${info.segments} ${info.fields.length}`;
    if (state !== this.#seen) {
      this.#writerList = await get(`${this.path}/writers`);
      const updates = [this.means.update(info), this.fields.update(info), this.viewer.update(info, this.#writerList)];
      if ((await Promise.all(updates)).every(Boolean)) this.#seen = state;
    }
    patch(this.#writers, writerTable(this.#writerList, this.now()));
  }
}

function summary({ segments, next_segment, max_steps, max_envs, retention }) {
  const kept = Object.entries(retention)
    .filter(([, limit]) => limit !== null)
    .map(([unit, limit]) => (unit === "bytes" ? bytes(limit) : plural(limit, unit.slice(0, -1))));
  const parts = [
    plural(segments, "segment") +
      (segments ? ` of up to ${plural(max_steps, "step")} × ${plural(max_envs, "env")}` : ""),
    next_segment > segments && `${count(next_segment - segments)} evicted or deleted`,
    kept.length ? `keeps the last ${kept.join(" and ")}` : "keeps everything",
  ];
  return parts.filter(Boolean).join(" · ");
}

function writerTable({ writers, total }, now) {
  if (!total) return note("No live segments, so no writers.");
  const columns = [
    ["Name", "name", (one) => writerName(one.name)],
    ["Segments", "number.minor", (one) => count(one.segments)],
    ["Steps", "number", (one) => count(one.steps)],
    ["Iteration", "number.minor", (one) => count(one.last_iteration)],
    ["Last append", "number", (one) => ago(now - one.last_append)],
  ];
  return [table(columns, writers), total > writers.length && note(`and ${count(total - writers.length)} more`)];
}

/** Nested objects become dotted names. */
function flatten(value, path) {
  const isBranch = !Array.isArray(value) && typeof value === "object" && Object.keys(value ?? {}).length > 0;
  if (!isBranch) return [[path.join("."), value]];
  return Object.entries(value).flatMap(([key, inner]) => flatten(inner, [...path, key]));
}

function asText(value) {
  if (Array.isArray(value)) return `[${value.map(asText).join(", ")}]`;
  if (value === null || typeof value !== "object") return String(value);
  return `{${Object.entries(value)
    .map(([key, inner]) => `${key}: ${asText(inner)}`)
    .join(", ")}}`;
}

function attrList(attrs) {
  if (!Object.keys(attrs).length) return note("This dataset has no attrs.");
  const entry = ([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, asText(value)));
  return html("dl", {}, flatten(attrs, []).map(entry));
}
