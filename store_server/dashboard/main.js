// Keeps the page in step with the store, and with the dataset that the address names.

import { get, token } from "./api.js";
import { showDataset } from "./dataset.js";
import { patch } from "./dom.js";
import { lastAppend, overview } from "./overview.js";
import { poll } from "./poll.js";

const $ = (selector) => document.querySelector(selector);

let status = null;
let polling = new AbortController();
let shown = null; // the dataset's name, and the controller that ends its requests

/** By the store's clock, which the browser's may not match. */
const now = () => status.time;

function draw() {
  const [latest] = status.datasets.toSorted((a, b) => lastAppend(b) - lastAppend(a));
  const name = location.hash.slice(1) || shown?.name || latest?.name;
  patch($("#overview"), overview(status, name));
  if (name && name !== shown?.name) {
    shown?.requests.abort();
    shown = { name, requests: new AbortController() };
    showDataset($("#dataset"), name, now, shown.requests.signal);
  }
}

function askForToken(wasRefused) {
  polling.abort();
  shown?.requests.abort();
  token.forget();
  status = shown = null;
  for (const id of ["#overview", "#dataset"]) $(id).replaceChildren();
  $("main").hidden = $("#forget").hidden = $("#trouble").hidden = true;
  $("#login").hidden = false;
  $("#refused").hidden = !wasRefused;
  $("#token").focus();
}

async function refresh(signal) {
  const reply = await get("status").catch((error) => error);
  if (signal.aborted) return;
  if (reply.status === 401) return askForToken(token.get() !== null);
  const failed = reply instanceof Error;
  $("#trouble").hidden = !failed;
  $("main").classList.toggle("stale", failed);
  if (failed) {
    const since = status ? ` This is how it stood at ${new Date(1000 * now()).toLocaleTimeString()}.` : "";
    return patch($("#trouble"), reply.status ? reply.message : `${reply.message}${since} Trying again…`);
  }
  status = reply;
  $("#login").hidden = true;
  $("main").hidden = false;
  $("#forget").hidden = !token.get();
  draw();
}

function start() {
  polling.abort();
  const { signal } = (polling = new AbortController());
  poll(() => refresh(signal), 1000, signal);
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set($("#token").value.trim());
  $("#token").value = "";
  start();
});
$("#forget").addEventListener("click", () => askForToken(false));
addEventListener("hashchange", () => status && draw());
start();
