// Stepping through a stored trajectory, by slider, buttons or keys.

import { card, html, note, patch } from "./dom.js";
import { count, writerName } from "./format.js";
import { drawStep } from "./step.js";
import { Trajectory } from "./trajectory.js";

const PLAY_MS = 100;
const KEYS = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };

export class Viewer {
  #writer = html("select", { "aria-label": "Writer", change: () => this.#choose() });
  #env = html("input", { type: "number", min: 0, value: 0, change: () => this.#choose() });
  #slider = html("input", { type: "range", max: 0, "aria-label": "Step", input: () => this.#show() });
  #play = html("button.play", { click: () => this.#setPlaying(!this.#timer) }, "Play");
  #caption = html("p.quiet.caption");
  #step = html("div.step");
  #trajectory = null;
  #shown = null; // the step's record
  #timer = null;
  #isLoading = false;

  constructor(path) {
    this.path = path;
    const stepper = (label, text, by) => html("button", { "aria-label": label, click: () => this.#move(by) }, text);
    const buttons = [this.#play, stepper("Previous step", "←", -1), stepper("Next step", "→", 1)];
    const reload = html("button", { click: () => this.#choose() }, "Reload");
    this.choices = html("div.controls", { hidden: true }, this.#writer, html("label", {}, "env ", this.#env), reload);
    this.controls = html("div.controls", { hidden: true }, buttons, this.#slider);
    this.element = card("viewer", "Trajectory", this.choices, this.#step, this.controls, this.#caption);
    this.element.tabIndex = 0;
    this.element.addEventListener("keydown", (event) => this.#onKey(event));
  }

  /** Resolves to whether it is up to date. */
  async update(info, { writers }) {
    this.info = info;
    this.writers = writers;
    this.choices.hidden = this.controls.hidden = !writers.length;
    if (!writers.length) {
      this.#trajectory = null;
      return this.#say(info.next_segment ? "All segments have been evicted or deleted." : "No steps yet.");
    }
    const chosen = this.#writer.value;
    const names = writers.map((writer) => writer.name ?? "").sort();
    patch(
      this.#writer,
      names.map((name) => html("option", { value: name }, writerName(name || null))),
    );
    const remains = this.#trajectory !== null && names.includes(chosen);
    this.#writer.value = remains ? chosen : (writers[0].name ?? "");
    if (!remains) return this.#choose();
    await this.#trajectory.measure();
    if (!this.#shown) return this.#show();
    this.#describe();
    return true;
  }

  #choose() {
    const writer = this.writers.find(({ name }) => (name ?? "") === this.#writer.value);
    this.#env.max = writer.envs - 1;
    this.#env.value = Math.max(Math.min(Math.trunc(this.#env.valueAsNumber) || 0, writer.envs - 1), 0);
    this.#trajectory = new Trajectory(this.path, writer.name, this.#env.value);
    return this.#show();
  }

  #onKey(event) {
    if ([this.#writer, this.#env].includes(event.target) || event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key in KEYS) this.#move(KEYS[event.key]);
    else if (event.key === " " && event.target.tagName !== "BUTTON") this.#setPlaying(!this.#timer);
    else return;
    event.preventDefault();
  }

  #move(by) {
    this.#slider.value = Math.max(Math.min(this.#slider.valueAsNumber + by, this.#slider.max), 0);
    this.#show();
  }

  #setPlaying(playing) {
    const advance = () => {
      if (!this.element.isConnected || this.#slider.value === this.#slider.max) this.#setPlaying(false);
      else if (!this.#isLoading) this.#move(1);
    };
    clearInterval(this.#timer);
    this.#timer = playing ? setInterval(advance, PLAY_MS) : null;
    patch(this.#play, playing ? "Pause" : "Play");
  }

  /** One request at a time: when it ends, go on to wherever the controls are by then. */
  async #show() {
    if (this.#isLoading) return false;
    this.#isLoading = true;
    try {
      while (this.#trajectory) {
        const [trajectory, position] = [this.#trajectory, this.#slider.valueAsNumber];
        const page = await trajectory.pageAt(position);
        this.#fitSlider(trajectory);
        if (trajectory !== this.#trajectory || position !== this.#slider.valueAsNumber) continue;
        if (!page) return this.#say("These steps have been evicted or deleted.");
        this.#shown = page.steps[position - page.start];
        drawStep(this.#step, page, position - page.start);
        this.#describe();
        break;
      }
      return true;
    } catch (error) {
      this.#say(error.status === 410 ? "These steps were evicted just now." : error.message);
      return false;
    } finally {
      this.#isLoading = false;
    }
  }

  #fitSlider({ length }) {
    this.#slider.max = Math.max(length - 1, 0);
  }

  #describe() {
    const { step, iteration, segment } = this.#shown;
    this.#fitSlider(this.#trajectory);
    const parts = [
      `${count(this.#slider.valueAsNumber + 1)} of ${count(this.#trajectory.length)}`,
      step !== null && `step ${count(step)}`,
      iteration !== null && `iteration ${count(iteration)}`,
      `segment ${count(segment)}${segment < this.info.first_live_segment ? ", since evicted" : ""}`,
    ];
    patch(this.#caption, parts.filter(Boolean).join(" · "));
  }

  #say(text) {
    this.#shown = null;
    this.#setPlaying(false);
    this.#step.replaceChildren(note(text));
    patch(this.#caption);
    return true;
  }
}
