// An amserve client built from the proto file alone: unary calls, an error, and a multiplexed stream.
// Reads AMSERVE_ADDRESS and AMSERVE_API_KEY. Creates a temporary channel and drops it on exit.
import { join } from "node:path";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const KEY_DIM = 64;
const TIMEOUT_MS = 10_000;

const protoPath = join(import.meta.dirname, "../../protos/amserve/v1/amserve.proto");
// Decode 64-bit integers as strings, because a JavaScript number has only 53 bits of precision.
const definition = protoLoader.loadSync(protoPath, { longs: String, defaults: true, oneofs: true });
const { Admin, Data } = grpc.loadPackageDefinition(definition).amserve.v1;

const { AMSERVE_ADDRESS: address = "localhost:50051", AMSERVE_API_KEY: apiKey } = process.env;
const metadata = new grpc.Metadata();
if (apiKey) metadata.set("authorization", `Bearer ${apiKey}`);
// For TLS, use grpc.credentials.createSsl().
const clientArgs = [address, grpc.credentials.createInsecure(), { "grpc.enable_http_proxy": 0 }];
const adminClient = new Admin(...clientArgs);
const dataClient = new Data(...clientArgs);

function callUnary(client, method, request) {
  const deadline = Date.now() + TIMEOUT_MS;
  return promisify(client[method]).call(client, request, metadata, { deadline });
}

/** Multiplexes calls on one stream. Replies arrive in any order, and large ones in chunks. */
class CallStream {
  #stream = dataClient.stream(metadata);
  #pendingCalls = new Map();
  #lastCallId = 0;
  #error;

  constructor() {
    this.#stream.on("data", ({ replies }) => replies.forEach((reply) => this.#handleReply(reply)));
    this.#stream.on("error", (error) => {
      this.#error = error;
      this.#pendingCalls.forEach(({ reject }) => reject(error));
    });
  }

  /** Send `request`, such as { recall: { ... } }, and resolve to the chunks of its reply. */
  async sendRequest(request) {
    if (this.#error) throw this.#error;
    const callId = String(++this.#lastCallId);
    const { promise, resolve, reject } = Promise.withResolvers();
    this.#pendingCalls.set(callId, { resolve, reject, chunks: [] });
    this.#stream.write({ calls: [{ callId, ...request }] });
    return promise;
  }

  [Symbol.dispose]() {
    this.#stream.end();
  }

  #handleReply(reply) {
    const { resolve, reject, chunks } = this.#pendingCalls.get(reply.callId);
    chunks.push(reply[reply.result]);
    if (reply.more) return;
    this.#pendingCalls.delete(reply.callId);
    if (reply.error) reject(Object.assign(new Error(reply.error.message), reply.error));
    else resolve(chunks);
  }
}

/** Encode `rows` of numbers as little-endian float32 bytes, which is faster than `floats`. */
function packRows(rows) {
  const values = rows.flat();
  const packed = Buffer.alloc(4 * values.length);
  values.forEach((value, index) => packed.writeFloatLE(value, 4 * index));
  return { packed, dim: rows[0].length };
}

const labels = ["low", "middle", "high"];
const generateSine = (frequency) =>
  Array.from({ length: KEY_DIM }, (_, index) => Math.sin((frequency * index) / 10));
const addNoise = (key) => key.map((value, index) => value + 0.1 * Math.cos(index * index));
const keys = labels.map((_, row) => generateSine(row + 1));

const channel = `node-example-${crypto.randomUUID()}`;
await callUnary(adminClient, "create", {
  channel,
  kind: "sparse",
  options: { fields: { key_dim: { numberValue: KEY_DIM } } },
});
await using cleanup = new AsyncDisposableStack();
cleanup.defer(() => callUnary(adminClient, "drop", { channel }));

await callUnary(dataClient, "store", {
  channel,
  keys: packRows(keys),
  labels: { texts: labels },
  requestId: crypto.randomUUID(), // makes a retry of this write idempotent
});
const result = await callUnary(dataClient, "recall", {
  channel,
  cues: { floats: addNoise(keys[1]) },
});
console.log("unary:", result.labels.texts[0], result.scores[0].toFixed(2));

using stream = new CallStream();
const recallCue = (cue) => stream.sendRequest({ recall: { channel, cues: packRows([cue]) } });
// A failed call does not close the stream.
await recallCue([1, 2, 3]).catch((error) => console.log("error:", error.reason));
const replies = await Promise.all(keys.map(addNoise).map(recallCue));
console.log("stream:", ...replies.map(([chunk]) => chunk.found[0] && chunk.labels.texts[0]));
