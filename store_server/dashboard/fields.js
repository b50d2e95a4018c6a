// The schema, with statistics. Those cost the store some reading, so they are taken once, and again on request.

import { get } from "./api.js";
import { card, html, note, patch, table } from "./dom.js";
import { bytes, count, number, ratio } from "./format.js";

export class Fields {
  #table = html("div.scrolls");
  #note = html("p.quiet");
  #button = html("button", { click: () => this.#measure() }, "Refresh statistics");
  #statistics = null;

  constructor(path) {
    this.path = path;
    this.element = card("fields", "Fields", this.#button, this.#table, this.#note);
  }

  /** Resolves to whether it is up to date. */
  async update({ fields, segments }) {
    this.fields = fields;
    if (!segments) this.#statistics = null;
    this.#button.disabled = !segments;
    this.#draw();
    return !segments || this.#statistics !== null || this.#measure();
  }

  async #measure() {
    try {
      const { fields } = await get(`${this.path}/statistics`);
      this.#statistics = new Map(fields.map((field) => [field.name, field]));
      patch(this.#note, `Statistics as of ${new Date().toLocaleTimeString()}.`);
      this.#draw();
      return true;
    } catch (error) {
      patch(this.#note, `No statistics: ${error.message}`);
      return false;
    }
  }

  #draw() {
    if (!this.fields.length) return patch(this.#table, note("The first segment will fix the schema."));
    const measured = (cell) => (field) => {
      const found = this.#statistics?.get(field.name);
      return found ? cell(found) : "";
    };
    const nonFinite = ({ non_finite }) => html(non_finite ? "strong.bad" : "span", {}, count(non_finite));
    const rowsRead = ({ rows, rows_read }) =>
      rows_read < rows ? `${count(rows_read)} of ${count(rows)}` : count(rows);
    const columns = [
      ["Name", "name", (field) => [field.name, field.per_segment && html("span.quiet", {}, " per segment")]],
      ["Type", "code", (field) => `${field.dtype}[${field.shape.join(", ")}]`],
      ...["Min", "Max", "Mean", "Std"].map((key) => [key, "number", measured((one) => number(one[key.toLowerCase()]))]),
      ["Not finite", "number", measured(nonFinite)],
      ["Stored", "number", measured((one) => bytes(one.stored_bytes))],
      ["Compression", "number", measured(ratio)],
      ["Rows read", "number", measured(rowsRead)],
    ];
    patch(this.#table, table(columns, this.fields));
  }
}
