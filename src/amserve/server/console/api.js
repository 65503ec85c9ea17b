// The Connect protocol with JSON. An integer id, label or scope is a BigInt here.

const KEY_ITEM = "amserve.apiKey";

export const getApiKey = () => sessionStorage.getItem(KEY_ITEM);

export function setApiKey(key) {
  if (key) sessionStorage.setItem(KEY_ITEM, key);
  else sessionStorage.removeItem(KEY_ITEM);
}

export class ApiError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** Calls a method such as "Data/Recall". Throws ApiError. */
export async function callMethod(method, request) {
  const headers = { "Content-Type": "application/json" };
  if (getApiKey()) headers.Authorization = `Bearer ${getApiKey()}`;
  let response, reply;
  try {
    const body = JSON.stringify(request);
    response = await fetch(`amserve.v1.${method}`, { method: "POST", headers, body });
    reply = await response.json();
  } catch {
    throw new ApiError("unavailable", "The server does not answer.");
  }
  if (!response.ok) throw new ApiError(reply.code, reply.message);
  return reply;
}

export function encodeTag(tag) {
  if (tag === null) return undefined;
  return typeof tag === "string" ? { text: tag } : { bigNumber: String(tag) };
}

export function decodeTags({ texts = [], numbers = [], kinds = [] } = {}, rowCount) {
  const textItems = texts.values();
  const numberItems = numbers.values();
  const uniformKind = texts.length ? "KIND_TEXT" : numbers.length ? "KIND_NUMBER" : "KIND_NONE";
  return Array.from({ length: rowCount }, (_, row) => {
    const kind = kinds[row] ?? uniformKind;
    if (kind === "KIND_NONE") return null;
    const item = (kind === "KIND_NUMBER" ? numberItems : textItems).next().value;
    return kind === "KIND_TEXT" ? item : BigInt(item);
  });
}

function decodeVector(vectors, row) {
  return vectors?.floats?.slice(row * vectors.dim, (row + 1) * vectors.dim).map(Number) ?? null;
}

function decodePayload(base64) {
  const bytes = Uint8Array.fromBase64(base64);
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    return `(${bytes.length} bytes of binary data)`;
  }
}

/** Returns one object for each row of an EntriesReply or a RecallReply. */
export function decodeRows(reply) {
  const rowCount = (reply.scores ?? reply.expires).length;
  const [ids, labels] = [reply.ids, reply.labels].map((tags) => decodeTags(tags, rowCount));
  return ids.map((id, row) => ({
    id,
    label: labels[row],
    key: decodeVector(reply.keys, row),
    value: decodeVector(reply.values, row),
    payload: decodePayload(reply.payloads?.items?.[row] ?? ""),
    metadata: reply.metadata?.[row] ?? "",
    expires: Number(reply.expires?.[row] ?? Infinity),
    score: reply.scores?.[row],
    found: reply.found?.[row],
  }));
}

/** Returns the info of a channel, and its statistics or null if they are not available. */
export async function describeChannel(channel, scope = null) {
  const [{ info }, stats] = await Promise.all([
    callMethod("Admin/Info", { channel, scope: encodeTag(scope) }),
    callMethod("Admin/Stats", { channel }).catch(() => null),
  ]);
  return { info, stats };
}
