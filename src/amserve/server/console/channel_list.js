// The page that lists the channels.

import { callMethod, describeChannel } from "./api.js";
import * as dom from "./dom.js";
import { UNKNOWN, formatBytes, formatCount, formatHitRate, formatLatency } from "./format.js";

const MAX_LISTED_CHANNELS = 100;
const HEADINGS = [
  ...["Channel", "Kind", "Entries", "Size", "Calls", "Calls/s"],
  ...["Hit rate", "Recall p50", "Recall p99", "Aliases"],
];

export function showChannelList(main) {
  const previousSamples = new Map();

  function formatCallRate(name, stats) {
    const sample = { calls: Number(stats.calls), seconds: performance.now() / 1000 };
    const previous = previousSamples.get(name);
    previousSamples.set(name, sample);
    if (!previous || sample.calls < previous.calls) return UNKNOWN;
    return ((sample.calls - previous.calls) / (sample.seconds - previous.seconds)).toFixed(1);
  }

  async function createChannelRow(name, aliases) {
    const link = dom.createElement("a", { href: `#${new URLSearchParams({ channel: name })}` }, name);
    try {
      const { info, stats } = await describeChannel(name);
      return dom.createRow([
        ...[link, info.kind, formatCount(info.entries), formatBytes(info.bytes)],
        ...(stats ? [formatCount(stats.calls), formatCallRate(name, stats)] : [UNKNOWN, UNKNOWN]),
        ...[formatHitRate(stats), formatLatency(stats, 0.5), formatLatency(stats, 0.99)],
        Object.keys(aliases).filter((alias) => aliases[alias] === name).join(", "),
      ]);
    } catch (error) {
      const cell = dom.createElement("td", { colspan: HEADINGS.length - 1 });
      cell.append(dom.createErrorState(error));
      return dom.createElement("tr", {}, dom.createElement("td", {}, link), cell);
    }
  }

  async function renderChannels() {
    const { names, aliases, shard, shards } = await callMethod("Admin/Channels", {});
    if (!names.length) {
      const command = "amserve create NAME --kind sparse --key-dim 384";
      return dom.createEmptyState(`There are no channels yet. Create one with: ${command}`);
    }
    const matches = names.filter((name) => name.toLowerCase().includes(search.value.toLowerCase()));
    if (!matches.length) return dom.createEmptyState("No channel has such a name.");
    const listed = matches.slice(0, MAX_LISTED_CHANNELS);
    const rows = await Promise.all(listed.map((name) => createChannelRow(name, aliases ?? {})));
    const source = shards ? `This is a replica of shard ${shard} of ${shards}. ` : "";
    const note = `${listed.length} of ${names.length} channels. ${source}Traffic is since startup.`;
    return [dom.createTable(HEADINGS, rows), dom.createNote(note)];
  }

  const content = dom.createElement("div");
  const search = dom.createElement("input", { type: "search" });
  const applySearch = () => dom.renderInto(content, () => renderChannels());
  const form = dom.createForm("Search", applySearch, dom.createField("Name", search, "wide"));
  main.replaceChildren(dom.createSection("Channels", form, content));
  dom.renderPeriodically(content, renderChannels);
}
