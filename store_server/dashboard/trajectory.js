// One env's steps, fetched a page at a time.

import { get } from "./api.js";

const ARRAYS = {
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  float32: Float32Array,
  float64: Float64Array,
};

/** `low` and `high` span the page's finite values, so that colours keep their meaning from step to step. */
function decode({ name, shape, dtype, data }) {
  const text = atob(data);
  const raw = new Uint8Array(text.length);
  for (let index = 0; index < raw.length; index++) raw[index] = text.charCodeAt(index);
  const exact = new ARRAYS[dtype](raw.buffer);
  const values = dtype.endsWith("int64") ? Float64Array.from(exact, Number) : exact;
  let [low, high, isBinary] = [Infinity, -Infinity, true];
  for (const value of values) {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
    isBinary &&= value === 0 || value === 1;
  }
  if (low > high) low = high = 0;
  const size = shape.reduce((product, length) => product * length, 1);
  return { name, shape, dtype, size, exact, values, low, high, isBinary };
}

export class Trajectory {
  length = 0;
  #page = null;

  constructor(path, writer, env) {
    this.fetch = (query) => get(`${path}/trajectory`, { writer, env, ...query });
  }

  async measure() {
    this.length = (await this.fetch({ count: 0 })).length;
  }

  /** The page that has this position, or null past the end. It stays whole even if its segments are then evicted. */
  async pageAt(position) {
    const has = (page) => page && position >= page.start && position < page.start + page.steps.length;
    const last = this.#page;
    if (has(last)) return last;
    // Going back, end the new page where the old one starts.
    const isBefore = last && position < last.start && position >= last.start - last.steps.length;
    const start = isBefore ? Math.max(last.start - last.steps.length, 0) : position;
    const ask = () => this.fetch({ start });
    // The oldest steps may be evicted during the request.
    const { length, steps, fields } = await ask().catch((error) =>
      error.status === 410 ? ask() : Promise.reject(error),
    );
    this.length = length;
    this.#page = { start, steps, fields: fields.map(decode) };
    return has(this.#page) ? this.#page : null;
  }
}
