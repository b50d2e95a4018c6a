// One step's fields, each in the form that suits its shape.

import { sparkline } from "./charts.js";
import { html, svg, table } from "./dom.js";
import { count, number } from "./format.js";
import { heatMap, pictures } from "./pictures.js";

const MAX_BARS = 16;
const MAX_CELLS = 16_384;

function bars(field, row) {
  const bound = Math.max(-field.low, field.high) || 1;
  const zero = field.low < 0 ? 0.5 : 0;
  const bar = (value) => {
    const width = Number.isFinite(value) ? (value / bound) * (1 - zero) : 0;
    const rect = svg("rect", { x: zero + Math.min(width, 0), width: Math.abs(width), height: 1 });
    return svg("svg", { class: "bar", viewBox: "0 0 1 1", preserveAspectRatio: "none" }, rect);
  };
  const line = (value, index) => [html("span.quiet", {}, index), bar(value), html("span", {}, number(value))];
  return html("div.bars", {}, [...row].flatMap(line));
}

function arrayFigure(field, index) {
  const row = field.values.subarray(index * field.size, (index + 1) * field.size);
  let [drawing, remark] = [pictures(field, row), ""];
  if (!drawing && field.size <= MAX_BARS) drawing = bars(field, row);
  if (!drawing) {
    drawing = heatMap(field, row.subarray(0, MAX_CELLS));
    remark = `, ${number(field.low)} to ${number(field.high)}`;
    if (field.size > MAX_CELLS) remark += `, the first ${count(MAX_CELLS)} values`;
  }
  const caption = html("figcaption", {}, field.name, html("span.quiet", {}, ` [${field.shape.join(", ")}]${remark}`));
  return html("figure", {}, caption, drawing);
}

function scalarTable(fields, index) {
  const columns = [
    ["Field", "name", (field) => field.name],
    ["Value", "number", (field) => number(field.exact[index])],
    ["Nearby steps", "trend", (field) => sparkline([...field.values.entries()], { marked: index })],
  ];
  return html("div.scalars", {}, table(columns, fields));
}

export function drawStep(element, page, index) {
  const arrays = page.fields.filter((field) => field.size > 1);
  const scalars = page.fields.filter((field) => field.size === 1);
  element.replaceChildren(...arrays.map((field) => arrayFigure(field, index)));
  if (scalars.length) element.append(scalarTable(scalars, index));
}
