// The store as a whole: traffic, room, and the list of datasets.

import { sparkline } from "./charts.js";
import { html, note, table } from "./dom.js";
import { ago, bytes, count, plural, ratio } from "./format.js";

const RATE_SECONDS = 5;

const sum = (values) => values.reduce((total, value) => total + value, 0);

export const lastAppend = (dataset) => dataset.growth.at(-1)?.[0] ?? 0;

const tile = (kind, title, figure, ...rest) =>
  html(`section.card.tile.${kind}`, {}, html("h3", {}, title), html("p.figure", {}, figure), ...rest);

function rateTile(kind, title, seconds) {
  const rate = sum(seconds.slice(-RATE_SECONDS)) / RATE_SECONDS;
  const peak = `${seconds.length / 60} min peak: ${bytes(Math.max(...seconds))}/s`;
  return tile(kind, title, `${bytes(rate)}/s`, note(peak), sparkline([...seconds.entries()]));
}

function storedTile(datasets) {
  const [raw_bytes, stored_bytes] = ["raw_bytes", "stored_bytes"].map((key) => sum(datasets.map((one) => one[key])));
  const saving = stored_bytes > 0 && note(`${bytes(raw_bytes)} raw, ${ratio({ raw_bytes, stored_bytes })} compression`);
  return tile("stored", "Stored", bytes(stored_bytes), note(plural(datasets.length, "dataset")), saving);
}

function roomTile({ room_bytes, quota_bytes, disk_bytes, disk_free_bytes }) {
  const whole = Math.min(Number(quota_bytes ?? Infinity), disk_bytes);
  const used = 1 - room_bytes / whole;
  return tile(
    "room",
    "Room left",
    bytes(room_bytes),
    note(`disk: ${bytes(disk_free_bytes)} free of ${bytes(disk_bytes)}`),
    quota_bytes !== null && note(`quota: ${bytes(quota_bytes)}`),
    html(used > 0.9 ? "progress.bad" : "progress", { value: used, "aria-label": "Share of the room in use" }),
  );
}

function datasetTable({ datasets, time }, chosen) {
  const link = ({ name }) => html("a", { href: `#${name}`, "aria-current": name === chosen && "true" }, name);
  const columns = [
    ["Dataset", "name", link],
    ["Segments", "number.minor", (one) => count(one.segments)],
    ["Rows", "number.minor", (one) => count(one.rows)],
    ["Stored", "number", (one) => bytes(one.stored_bytes)],
    ["Compression", "number", ratio],
    ["Growth", "trend.minor", (one) => sparkline(one.growth)],
    ["Last append", "number.minor", (one) => (lastAppend(one) ? ago(time - lastAppend(one)) : "–")],
  ];
  return html("div.scrolls", {}, table(columns, datasets));
}

function noDatasets() {
  const command = html("code", {}, `spillway-train ppo --env CartPole-v1 --store ${location.origin}`);
  return html(
    "div.empty",
    {},
    html("h2", {}, "No datasets yet"),
    note("They appear as soon as a trainer writes:"),
    command,
  );
}

export function overview(status, chosen) {
  const rates = [rateTile("ingest", "Ingest", status.ingest_bytes), rateTile("read", "Reads", status.read_bytes)];
  return [
    html("div.tiles", {}, rates, storedTile(status.datasets), roomTile(status)),
    html("section.card.datasets", {}, status.datasets.length ? datasetTable(status, chosen) : noDatasets()),
  ];
}
