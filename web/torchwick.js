// Runs a model that Torchwick has exported. torchwick.d.ts describes this interface.
import { findAdapter, openDevice } from "./runtime/adapter.js";
import { Decoder } from "./runtime/decoder.js";
import { Files } from "./runtime/files.js";
import { moduleRunner } from "./runtime/module.js";
import { Program } from "./runtime/program.js";
import { loadTokenizer, replyTo } from "./runtime/text.js";
import { VERSION } from "./runtime/version.js";

/** @type {typeof import("./torchwick.js").load} */
export async function load(folder, options = {}) {
  const files = new Files(folder, options.onProgress);
  // This file may have come from the HTTP cache. If the server has another runtime by now, that one takes over.
  const latest = VERSION.startsWith("?v=") && (await files.runtimeVersion());
  if (latest && latest !== VERSION && latest !== new URL(import.meta.url).search) {
    const runtime = await files.unlessSilent("torchwick.js", import(new URL(latest, import.meta.url).href));
    return runtime.load(folder, options);
  }
  const adapter = await findAdapter();
  const manifest = await files.manifest();
  const { name, text, module, shards, weights } = manifest;
  const { gpu, variant } = await openDevice(adapter, manifest, files);
  try {
    await files.expect(manifest, [variant.program, ...shards, ...(text?.tokenizer ? [text.tokenizer.file] : [])]);
    const program = new Program(gpu, await files.json(variant.program));
    // A model that does not fit is refused before its weights are downloaded.
    await gpu.check();
    const decoder = text && new Decoder(program, text);
    const [tokenizer] = await Promise.all([
      text?.tokenizer ? files.unlessSilent("the tokenizer", loadTokenizer(text.tokenizer, files)) : null,
      files.stream(shards, (bytes, offset) => program.upload(weights, bytes, offset)),
      module ? program.prepare(module.plan) : decoder?.prepare(),
    ]);
    await gpu.finish();
    gpu.freeStaging();
    return {
      name,
      variant: variant.name,
      inputs: (module?.inputs ?? []).map(({ memory, ...info }) => info),
      outputs: (module?.outputs ?? []).map(({ memory, ...info }) => info),
      async *generate(prompt, options = {}) {
        if (!decoder) throw new TypeError(`${name} is not a text model. Call run().`);
        yield* replyTo(prompt, options, decoder, tokenizer);
      },
      run: module
        ? moduleRunner(program, module)
        : () => Promise.reject(new TypeError(`${name} is a text model. Call generate().`)),
      destroy: () => gpu.destroy(),
    };
  } catch (error) {
    gpu.destroy();
    files.cancel();
    throw error;
  }
}
