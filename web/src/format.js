// Figures as people read them.

/** @param {number} value */
export function count(value) {
  return Math.round(value).toLocaleString("en");
}

/**
 * Three digits, or all before the point.
 * @param {number} value
 */
export function figure(value) {
  return value >= 100 || value === 0 ? count(value) : value.toFixed(value >= 10 ? 1 : 2);
}

/** @param {number} share From 0 to 1. */
export function percent(share) {
  return `${(100 * share).toFixed(1)}%`;
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < 0.1) return `${count(ms * 1000)} µs`;
  return ms < 1000 ? `${figure(ms)} ms` : `${figure(ms / 1000)} s`;
}

/** @param {number} bytes */
export function size(bytes) {
  const units = ["KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.max(Math.floor(Math.log2(bytes) / 10), 1), units.length);
  return `${figure(bytes / 1024 ** power)} ${units[power - 1]}`;
}
