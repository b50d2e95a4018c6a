// Line charts of `[x, y]` points. They stretch to fit their box, so they need no redrawing when it changes.

import { html, patch, svg } from "./dom.js";
import { count, number } from "./format.js";

const SIDE = 1000;
const GRID_LINES = 4;

function extent(values) {
  const finite = values.filter(Number.isFinite);
  return finite.length ? [Math.min(...finite), Math.max(...finite)] : [0, 0];
}

/** A y that is not finite leaves a gap. `marked` is the x of a vertical line. */
function plot(points, [low, high], { filled = false, marked = null, grid = [] }) {
  const [first, last] = extent(points.map(([x]) => x));
  const across = (x) => (last > first ? (SIDE * (x - first)) / (last - first) : SIDE / 2).toFixed(1);
  const down = (y) => (high > low ? SIDE - SIDE * ((y - low) / (high - low)) : SIDE).toFixed(1);
  const isDrawn = (index) => Number.isFinite(points[index]?.[1]);
  const line = points
    .map(([x, y], index) => (isDrawn(index) ? `${isDrawn(index - 1) ? "L" : "M"}${across(x)} ${down(y)}h0` : ""))
    .join("");
  const path = (kind, d) => svg("path", { class: kind, d });
  return svg(
    "svg",
    { class: "plot", viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none", "aria-hidden": true },
    path("grid", grid.map((y) => `M0 ${down(y)}H${SIDE}`).join("")),
    filled && line !== "" && path("area", `${line}V${SIDE}H${across(first)}Z`),
    path("line", line),
    path("dots", points.length > 32 ? "" : line.replaceAll("L", "M")),
    marked !== null && path("mark", `M${across(marked)} 0V${SIDE}`),
  );
}

/** A small chart without axes, whose range includes 0. */
export const sparkline = (points, options = { filled: true }) =>
  html("div.sparkline", {}, plot(points, extent([0, ...points.map(([, y]) => y)]), options));

/** Round numbers that span the values. */
function ticksFor(values) {
  const [low, high] = extent(values);
  const rough = (high - low || Math.abs(high) || 1) / GRID_LINES;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(low / step);
  const length = Math.max(Math.ceil(high / step) - first, 1) + 1;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

/** A chart with axes, which gives the values of the point nearest the pointer, or else of the last. */
export class LineChart {
  #points = [];

  constructor(xName) {
    this.xName = xName;
    this.element = html("div.chart", {
      pointermove: (event) => this.#draw(this.#nearest(event.clientX)),
      pointerleave: () => this.#draw(),
    });
  }

  show(points) {
    this.#points = points;
    this.#draw();
  }

  #nearest(clientX) {
    const { left, width } = this.element.querySelector("svg").getBoundingClientRect();
    const [first, last] = extent(this.#points.map(([x]) => x));
    const distance = ([x]) => Math.abs(first + ((last - first) * (clientX - left)) / width - x);
    return this.#points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
  }

  #draw(pointed) {
    const points = this.#points;
    if (!points.length) return patch(this.element);
    const ticks = ticksFor(points.map(([, y]) => y));
    const [x, y] = pointed ?? points.at(-1);
    const labels = (kind, texts) =>
      html(
        `div.${kind}`,
        {},
        texts.map((text) => html("span", {}, text)),
      );
    patch(
      this.element,
      html("p.reading", {}, html("strong", {}, number(y)), ` in ${this.xName} ${count(x)}`),
      labels("y-axis", ticks.map(number)),
      plot(points, extent(ticks), { grid: ticks, marked: pointed ? x : null }),
      labels("x-axis", [count(points[0][0]), this.xName, count(points.at(-1)[0])]),
    );
  }
}
