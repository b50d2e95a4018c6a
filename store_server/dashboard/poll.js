// Repeating a task without burdening a store that is feeding a trainer.

const REST_FOR_WORK = 10;
const LONGEST_REST_MS = 15_000;

/** Runs `task` now and again until `signal` aborts: less often if it is slow, and not while the tab is hidden. */
export async function poll(task, everyMs, signal) {
  while (!signal.aborted) {
    const started = performance.now();
    if (!document.hidden) await task();
    const rest = Math.min(REST_FOR_WORK * (performance.now() - started), LONGEST_REST_MS);
    await new Promise((resolve) => setTimeout(resolve, Math.max(everyMs, rest)));
  }
}
