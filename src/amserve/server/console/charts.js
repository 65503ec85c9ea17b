// The score histogram and the projection of keys, as SVG.

import { createShape } from "./dom.js";

const WIDTH = 480;
const HEIGHT = 170;
const MARGIN = 18;
const POWER_ITERATIONS = 20;

function createChart(label, ...shapes) {
  const attributes = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label };
  return createShape("svg", attributes, ...shapes);
}

/** Buckets differ in width, so a bar's area is its count. The outer ones join their neighbours. */
export function drawHistogram(bounds, bucketCounts, threshold) {
  const edges = [...bounds.slice(0, -1), 1];
  const counts = bucketCounts.slice(1, -1).map(Number);
  counts[0] += Number(bucketCounts[0]);
  counts[counts.length - 1] += Number(bucketCounts.at(-1));
  const densities = counts.map((count, index) => count / (edges[index + 1] - edges[index]));
  const scale = (HEIGHT - 2 * MARGIN) / Math.max(...densities);
  const toX = (score) => MARGIN + Math.max(score, 0) * (WIDTH - 2 * MARGIN);
  const bottom = HEIGHT - MARGIN;
  const bars = counts.map((count, index) => {
    const [low, high] = edges.slice(index);
    const height = count && Math.max(densities[index] * scale, 1);
    const box = { x: toX(low), y: bottom - height, width: toX(high) - toX(low) - 0.7, height };
    const title = createShape("title", {}, `${count} cues from ${low} to ${high}`);
    const isHit = (low + high) / 2 >= threshold;
    return createShape("rect", { ...box, class: isHit ? "hit" : "miss" }, title);
  });
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((score) =>
    createShape("text", { x: toX(score), y: HEIGHT - 3, "text-anchor": "middle" }, String(score)),
  );
  const x = toX(threshold);
  const line = createShape("line", { x1: x, x2: x, y1: 14, y2: bottom, class: "threshold" });
  const position = { x, y: 10, "text-anchor": threshold > 0.5 ? "end" : "start" };
  const caption = createShape("text", position, `threshold ${threshold.toFixed(3)}`);
  return createChart("Histogram of best scores", bars, ticks, line, caption);
}

const computeDot = (left, right) => left.reduce((sum, item, index) => sum + item * right[index], 0);

/** Returns each key's coordinates on the first two principal components, by power iteration. */
function projectKeys(keys) {
  const computeMean = (column) => keys.reduce((sum, key) => sum + (key[column] || 0), 0);
  const mean = keys[0].map((_, column) => computeMean(column) / keys.length);
  const rows = keys.map((key) => key.map((item, column) => item - mean[column] || 0));
  return [0, 1].map(() => {
    let coordinates = rows.map((_, row) => Math.sin(row + 1));
    let axis;
    for (let iteration = 0; iteration < POWER_ITERATIONS; iteration++) {
      axis = new Float64Array(mean.length);
      rows.forEach((row, index) => row.forEach((item, i) => (axis[i] += coordinates[index] * item)));
      const norm = Math.sqrt(computeDot(axis, axis)) || 1;
      axis = axis.map((item) => item / norm);
      coordinates = rows.map((row) => computeDot(row, axis));
    }
    rows.forEach((row, index) => row.forEach((_, i) => (row[i] -= coordinates[index] * axis[i])));
    return coordinates;
  });
}

function scaleToRange(values, size) {
  const low = Math.min(...values);
  const span = Math.max(...values) - low;
  return values.map((value) => 6 + (span ? (value - low) / span : 0.5) * (size - 12));
}

export function drawProjection(entries, onSelect) {
  const [first, second] = projectKeys(entries.map((entry) => entry.key));
  const [xs, ys] = [scaleToRange(first, WIDTH), scaleToRange(second, HEIGHT)];
  const labels = [...new Set(entries.map((entry) => entry.label))];
  const points = entries.map((entry, index) => {
    // Steps of the golden angle keep the hues of any number of labels apart.
    const fill = `oklch(62% 0.16 ${260 + 137.5 * labels.indexOf(entry.label)})`;
    const attributes = { cx: xs[index], cy: ys[index], r: 3, fill, click: () => onSelect(entry) };
    const title = createShape("title", {}, `${entry.id} ${entry.label ?? ""}`);
    return createShape("circle", attributes, title);
  });
  return createChart("Projection of keys", points);
}
