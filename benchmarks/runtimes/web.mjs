// As engines.py, for onnxruntime-web's WebAssembly build: node web.mjs FOLDER FILE...
// FOLDER holds node_modules.
import { readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { resolve } from "node:path";

const [folder, ...files] = process.argv.slice(2);
const ort = createRequire(resolve(folder, "index.js"))("onnxruntime-web");
ort.env.wasm.numThreads = 1;
ort.env.logLevel = "fatal";

const ARRAYS = { float32: Float32Array, int64: BigInt64Array, bool: Uint8Array };

function decode({ type, shape, data }) {
  const bytes = Uint8Array.from(Buffer.from(data, "base64"));
  return new ort.Tensor(type, new ARRAYS[type](bytes.buffer), shape);
}

function encode({ type, dims, data }) {
  const bytes = Buffer.from(data.buffer, data.byteOffset, data.byteLength);
  return { type, shape: dims, data: bytes.toString("base64") };
}

async function answer(file) {
  const job = JSON.parse(readFileSync(file.replace(/onnx$/, "inputs.json")));
  const session = await ort.InferenceSession.create(readFileSync(file), { logSeverityLevel: 4 });
  const results = [];
  for (const call of job.calls) {
    const outputs = await session.run(Object.fromEntries(call.map((x) => [x.name, decode(x)])));
    results.push(job.outputs.map((name) => encode(outputs[name])));
  }
  return { results };
}

for (const file of files) {
  const result = await answer(file).catch((error) => ({ error: String(error) }));
  writeFileSync(file.replace(/onnx$/, "web.json"), JSON.stringify(result));
}
