// A scalar field's mean by iteration: the reward's, until another is chosen.

import { get } from "./api.js";
import { LineChart } from "./charts.js";
import { card, html, patch } from "./dom.js";

const isScalar = (field) => !field.per_segment && field.shape.every((length) => length === 1);

export class Means {
  #chart = new LineChart("iteration");
  #note = html("p.quiet");
  #choice = html("select", { "aria-label": "Field to average", hidden: true, change: () => this.#load() });

  constructor(path) {
    this.path = path;
    this.element = card("means", "Mean by iteration", this.#choice, this.#chart.element, this.#note);
  }

  /** Resolves to whether it is up to date. */
  update(info) {
    this.info = info;
    if (this.#choice.hidden) {
      const names = info.fields.filter(isScalar).map((field) => field.name);
      this.#choice.replaceChildren(...names.map((name) => html("option", { value: name }, name)));
      const likeliest = [/^rewards?$/i, /reward/i].map((pattern) => names.find((name) => pattern.test(name)));
      this.#choice.value = likeliest.find(Boolean) ?? names[0];
      this.#choice.hidden = !names.length;
    }
    return this.#load();
  }

  async #load() {
    const field = this.#choice.value;
    if (!this.info.segments) return this.#show([], "No rows to average.");
    if (!field) return this.#show([], "No field has one number a row.");
    try {
      const { iterations } = await get(`${this.path}/means`, { field });
      if (field !== this.#choice.value) return false;
      const notes = [
        !iterations.length && "These segments have no iteration numbers.",
        iterations.length && this.info.next_segment > this.info.segments && "Evicted segments are not counted.",
        iterations.some((one) => one.rows_read < one.rows) && "From a sample of each iteration's rows.",
      ];
      const points = iterations.map((one) => [Number(one.iteration), one.mean]);
      return this.#show(points, notes.filter(Boolean).join(" "));
    } catch (error) {
      if (error.status) this.#show([], error.message);
      return false;
    }
  }

  #show(points, text) {
    this.#chart.show(points);
    patch(this.#note, text);
    return true;
  }
}
