// Numbers and statistics as text.

export const UNKNOWN = "–";

export const formatCount = (count) => Number(count ?? 0).toLocaleString("en");

export function formatBytes(byteCount) {
  if (!Number(byteCount)) return UNKNOWN; // hidden from a key that is limited to scopes
  const exponent = Math.min(Math.floor(Math.log2(Number(byteCount)) / 10), 4);
  const size = Number(byteCount) / 1024 ** exponent;
  return `${size.toFixed(exponent ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][exponent]}`;
}

export function formatVector(vector) {
  if (!vector || vector.every(Number.isNaN)) return "";
  const items = vector.slice(0, 6).map((item) => Number(item.toPrecision(4)));
  return items.join(", ") + (vector.length > items.length ? ", …" : "");
}

export function formatHitRate(stats) {
  return Number(stats?.cues) ? `${((100 * stats.hits) / stats.cues).toFixed(1)}%` : UNKNOWN;
}

/** Returns the upper bound of the histogram bucket that holds `quantile` of the recalls. */
export function formatLatency(stats, quantile) {
  const counts = stats?.latencyCounts.map(Number) ?? [];
  let remaining = quantile * counts.reduce((sum, count) => sum + count, 0);
  if (!remaining) return UNKNOWN;
  const seconds = stats.latencyBounds[counts.findIndex((count) => (remaining -= count) <= 0)];
  if (seconds === undefined) return `> ${stats.latencyBounds.at(-1)} s`;
  return `≤ ${seconds < 1e-3 ? `${Math.round(seconds * 1e6)} µs` : `${seconds * 1e3} ms`}`;
}
