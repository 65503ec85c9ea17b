// The page of one channel: its figures, its entries, and a trial recall.

import { callMethod, decodeRows, decodeTags, describeChannel, encodeTag } from "./api.js";
import { drawHistogram, drawProjection } from "./charts.js";
import * as dom from "./dom.js";
import * as format from "./format.js";

const PAGE_SIZE = 50;
const SAMPLE_SIZE = 400;
const MAX_SAMPLE_NUMBERS = 200_000; // keeps the projection of long keys quick
const MAX_LISTED_SCOPES = 1000;
const RESULT_COUNT = 10;
const ROW_COLUMNS = {
  Id: (row) => row.id,
  Label: (row) => row.label,
  Payload: (row) => row.payload,
  Metadata: (row) => row.metadata,
  Value: (row) => format.formatVector(row.value),
  Expires: (row) => (Number.isFinite(row.expires) ? new Date(1e3 * row.expires).toJSON() : ""),
};

/** Returns the headings of the columns that any of `rows` fills, and a function for their cells. */
function selectColumns(rows) {
  const isUsed = (getCell) => rows.some((row) => (getCell(row) ?? "") !== "");
  const columns = Object.entries(ROW_COLUMNS).filter(([, getCell]) => isUsed(getCell));
  return [columns.map(([heading]) => heading), (row) => columns.map(([, get]) => get(row))];
}

function parseCue(text) {
  const items = text.split(/[\s,;[\]]+/).filter(Boolean);
  const invalidItem = items.find((item) => Number.isNaN(Number(item)) && item !== "NaN");
  if (!items.length) throw new Error("Enter the numbers of a cue, or try an entry's key.");
  if (invalidItem) throw new Error(`"${invalidItem}" is not a number.`);
  return items;
}

class ChannelPage {
  constructor(info, scopes, scopeCounts) {
    this.info = info;
    this.scopes = scopes;
    const createOption = (scope, index) => {
      const name = typeof scope === "bigint" ? `${scope} (integer)` : (scope ?? "Default scope");
      return dom.createElement("option", {}, `${name}: ${format.formatCount(scopeCounts[index])}`);
    };
    this.scopeInput = dom.createElement("select", { change: () => this.applySelection() });
    this.scopeInput.append(...scopes.map(createOption));
    this.filterInput = dom.createElement("input", { placeholder: '{"year": {"$gte": 2020}}' });
    this.cueInput = dom.createElement("input", { placeholder: `${info.keyDim} numbers` });
    for (const name of ["summary", "histogram", "projection", "entries", "results"]) {
      this[name] = dom.createElement("div");
    }
  }

  get scope() {
    return this.scopes[this.scopeInput.selectedIndex] ?? null;
  }

  get selection() {
    const where = this.filterInput.value.trim() || undefined;
    return { channel: this.info.name, scope: encodeTag(this.scope), where };
  }

  mount(main) {
    const { createElement, createField, createForm, createSection } = dom;
    const fields = [createField("Scope", this.scopeInput), createField("Filter", this.filterInput, "wide")];
    const cueField = createField("Cue", this.cueInput, "wide");
    main.replaceChildren(
      createElement("section", {}, createElement("h1", {}, this.info.name), this.summary),
      createElement(
        "div",
        { class: "columns" },
        createSection("Best score of each cue", this.histogram),
        createSection("Keys in two dimensions", this.projection),
      ),
      createSection("Try a cue", createForm("Recall", () => this.recallCue(), cueField), this.results),
      createSection("Entries", createForm("Apply", () => this.applySelection(), ...fields), this.entries),
    );
    dom.renderPeriodically(this.summary, () => this.renderSummary());
    this.applySelection();
  }

  applySelection() {
    this.results.replaceChildren();
    dom.renderInto(this.summary, () => this.renderSummary());
    dom.renderInto(this.entries, () => this.renderEntries([0]));
    dom.renderInto(this.projection, () => this.renderProjection());
  }

  async renderSummary() {
    const { info, stats } = await describeChannel(this.info.name, this.scope);
    const threshold = info.minScore ?? 0;
    const absence = stats ? "No recall since startup." : "Metrics are off, or not open to this key.";
    this.histogram.replaceChildren(
      Number(stats?.cues)
        ? drawHistogram(stats.scoreBounds, stats.scoreCounts, threshold)
        : dom.createEmptyState(absence),
    );
    const figures = {
      Kind: info.kind,
      Dimensions: info.valueDim ? `${info.keyDim} → ${info.valueDim}` : info.keyDim,
      Entries: format.formatCount(info.entries),
      Labels: Number(info.labels) ? format.formatCount(info.labels) : undefined,
      Size: format.formatBytes(info.bytes),
      Threshold: threshold.toFixed(3),
      "Hit rate": format.formatHitRate(stats),
      "Recall p50": format.formatLatency(stats, 0.5),
      "Recall p99": format.formatLatency(stats, 0.99),
      "Rolling error": info.rollingError?.toPrecision(3),
    };
    const createFigure = ([name, value]) =>
      dom.createElement("div", {}, dom.createElement("dt", {}, name), dom.createElement("dd", {}, value));
    const items = Object.entries(figures).filter(([, value]) => value !== undefined);
    return dom.createElement("dl", {}, items.map(createFigure));
  }

  async scanEntries(limit, cursor = 0) {
    // Without entries no scope is listed, and the key may have no access to the default one.
    const { info } = await callMethod("Admin/Info", { channel: this.info.name });
    if (!Number(info.entries)) return { rows: [] };
    const reply = await callMethod("Data/Scan", { ...this.selection, limit, cursor });
    return { rows: decodeRows(reply), nextCursor: Number(reply.cursor) };
  }

  createNoEntriesState() {
    return dom.createEmptyState(this.selection.where ? "No entry passes the filter." : "No entries.");
  }

  /** `cursors` has the start of every page so far, with the current one last. */
  async renderEntries(cursors) {
    const { rows, nextCursor } = await this.scanEntries(PAGE_SIZE, cursors.at(-1));
    if (!rows.length) return this.createNoEntriesState();
    const createButton = (text, click) => dom.createElement("button", { class: "quiet", click }, text);
    const createPager = (text, newCursors) =>
      createButton(text, () => dom.renderInto(this.entries, () => this.renderEntries(newCursors)));
    const [headings, getCells] = selectColumns(rows);
    const createEntryRow = (row) =>
      dom.createRow([createButton("Try its key", () => this.recallKey(row)), ...getCells(row)]);
    const footer = dom.createNote(`Page ${cursors.length} `);
    if (cursors.length > 1) footer.append(createPager("Previous", cursors.slice(0, -1)));
    if (nextCursor) footer.append(createPager("Next", [...cursors, nextCursor]));
    return [dom.createTable(["", ...headings], rows.map(createEntryRow)), footer];
  }

  async renderProjection() {
    const limit = Math.min(SAMPLE_SIZE, Math.ceil(MAX_SAMPLE_NUMBERS / this.info.keyDim));
    const { rows } = await this.scanEntries(limit);
    if (!rows.length) return this.createNoEntriesState();
    const note = `Principal components of the first ${rows.length} selected entries, by label.`;
    return [drawProjection(rows, (row) => this.recallKey(row)), dom.createNote(note)];
  }

  async recallKey(row) {
    this.cueInput.value = row.key.join(", ");
    await this.recallCue();
    this.results.parentElement.scrollIntoView({ block: "nearest" });
  }

  recallCue() {
    return dom.renderInto(this.results, () => this.renderResults());
  }

  async renderResults() {
    const { channel, scope } = this.selection;
    // A channel that estimates values gives one result for each cue.
    const k = this.info.valueDim && !["sparse", "chain"].includes(this.info.kind) ? 1 : RESULT_COUNT;
    const cues = { floats: parseCue(this.cueInput.value) };
    const [reply, { info }] = await Promise.all([
      callMethod("Data/Recall", { ...this.selection, cues, k, minScore: -1 }),
      callMethod("Admin/Info", { channel, scope }),
    ]);
    const rows = decodeRows(reply).filter((row) => row.found);
    if (!rows.length) return dom.createEmptyState("The channel has nothing to answer with.");
    const [headings, getCells] = selectColumns(rows);
    const threshold = info.minScore ?? 0;
    const isHit = (row) => Math.fround(row.score) >= Math.fround(threshold);
    const createResultRow = (row) =>
      dom.createRow([row.score.toFixed(3), ...getCells(row)], { class: isHit(row) ? "hit" : "miss" });
    const text = `Threshold ${threshold.toFixed(3)}: a lower score is a miss`;
    const cell = dom.createElement("td", { colspan: headings.length + 1 }, text);
    const divider = dom.createElement("tr", { class: "threshold" }, cell);
    const tableRows = rows.map(createResultRow).toSpliced(rows.filter(isHit).length, 0, divider);
    return dom.createTable(["Score", ...headings], tableRows);
  }
}

export async function showChannelPage(main, channel) {
  const content = dom.createElement("section");
  main.replaceChildren(content);
  await dom.renderInto(content, async () => {
    const { info } = await callMethod("Admin/Info", { channel });
    const listing = Number(info.entries) ? await callMethod("Data/ListScopes", { channel }) : {};
    const counts = listing.counts?.slice(0, MAX_LISTED_SCOPES) ?? [0];
    const page = new ChannelPage(info, decodeTags(listing.scopes, counts.length), counts);
    if (content.isConnected) page.mount(main);
    return [];
  });
}
