// Rows as pictures. Nothing stored says that a field is an image, so its shape and values decide.

import { html } from "./dom.js";

const MIN_SIDE = 5;
const MAX_GRID_SIDE = 64;
const MAX_PLANES = 16;
const BACKGROUND = [16, 20, 26];
const NOT_FINITE = [255, 0, 255];
const [POSITIVE, NEGATIVE] = [
  [86, 180, 233],
  [230, 159, 0],
];
const CHANNELS = [
  POSITIVE,
  [255, 255, 255],
  [120, 132, 148],
  NEGATIVE,
  [0, 178, 130],
  [204, 121, 167],
  [240, 228, 66],
  [213, 94, 0],
  [40, 114, 198],
  [160, 220, 130],
];

function canvas(label, width, height, colourAt) {
  const image = new ImageData(width, height);
  image.data.fill(255);
  for (let pixel = 0; pixel < width * height; pixel++) image.data.set(colourAt(pixel), 4 * pixel);
  const element = html("canvas", { width, height, role: "img", "aria-label": label });
  element.getContext("2d").putImageData(image, 0, 0);
  return element;
}

/** Where a row's pixels and planes lie, or null if it does not look like an image. */
function layoutOf(shape) {
  const axes = shape.filter((length) => length > 1);
  const frames = axes.length === 4 && axes[3] === 3 ? axes.shift() : 1;
  if (axes.length === 2) axes.push(1);
  if (axes.length !== 3) return null;
  const [a, b, c] = axes;
  const planesLast = frames > 1 || c === 1 || a === b || (b !== c && c <= a);
  const [height, width, planes] = planesLast ? [a, b, c] : [b, c, a];
  if (Math.min(height, width) < MIN_SIDE) return null;
  const at = planesLast ? (pixel, plane) => pixel * planes + plane : (pixel, plane) => plane * height * width + pixel;
  return { frames, height, width, planes, at };
}

/** From a value to 0..255. Values that look like 0 to 1 or 0 to 255 keep that scale; others are stretched. */
function brightnessFor({ low, high }) {
  if (low >= 0 && high <= 1) return (value) => 255 * value;
  if (low >= 0 && high >= 32 && high <= 255) return (value) => value;
  return (value) => (255 * (value - low)) / (high - low || 1);
}

const upTo = (length) => [...Array(Math.min(length, MAX_PLANES)).keys()];

export function pictures(field, row) {
  const layout = layoutOf(field.shape);
  if (!layout) return null;
  const { frames, height, width, planes, at } = layout;
  const draw = (label, colourAt) => canvas(`${field.name}, ${label}`, width, height, colourAt);
  const omitted = Math.max(frames, planes) - MAX_PLANES;
  const more = omitted > 0 && html("span.quiet", {}, `and ${omitted} more`);

  const isColour = planes === 3 && (frames > 1 || !field.isBinary || field.dtype.startsWith("float"));
  if (field.isBinary && !isColour && planes > 1 && Math.max(height, width) <= MAX_GRID_SIDE) {
    const all = [...Array(planes).keys()];
    const colours = (chosen) => (pixel) => {
      const top = chosen.findLast((plane) => row[at(pixel, plane)]);
      return top === undefined ? BACKGROUND : CHANNELS[top % CHANNELS.length];
    };
    const separate = upTo(planes).map((plane) => draw(`channel ${plane}`, colours([plane])));
    return html("div.pictures", {}, draw("all channels", colours(all)), html("div.planes", {}, separate, more));
  }

  const brightness = brightnessFor(field);
  const shade = (values) => (values.every(Number.isFinite) ? values.map(brightness) : NOT_FINITE);
  const colour = (frame) => (pixel) =>
    shade([0, 1, 2].map((plane) => row[3 * frame * height * width + at(pixel, plane)]));
  const grey = (plane) => (pixel) => shade(Array(3).fill(row[at(pixel, plane)]));
  const drawn = upTo(isColour ? frames : planes).map((index) =>
    draw(`frame ${index}`, (isColour ? colour : grey)(index)),
  );
  return html(drawn.length > 1 ? "div.pictures.stack" : "div.pictures", {}, drawn, more);
}

/** A long vector, in lines like text: blue above 0 and orange below. */
export function heatMap({ name, low, high }, row) {
  const width = Math.min(row.length, 2 ** Math.ceil(Math.log2(Math.max(32, 1.5 * Math.sqrt(row.length)))));
  const bound = Math.max(-low, high) || 1;
  const colourAt = (index) => {
    if (index >= row.length) return [0, 0, 0, 0];
    if (!Number.isFinite(row[index])) return NOT_FINITE;
    const [full, share] = [row[index] < 0 ? NEGATIVE : POSITIVE, Math.abs(row[index]) / bound];
    return BACKGROUND.map((dark, part) => dark + share * (full[part] - dark));
  };
  return html("div.heat", {}, canvas(name, width, Math.ceil(row.length / width), colourAt));
}
