// Opens the GPU, and picks the first variant of the kernels that it can run.
/** @import { Manifest, Needs } from "./format.js" */
import { Gpu } from "./gpu.js";
import { Program } from "./program.js";

export async function findAdapter() {
  if (!isSecureContext) throw new Error("WebGPU needs a page that is served over HTTPS, or from localhost.");
  const ask = () => navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  // The first request can come before the browser's GPU process is ready.
  const adapter = (await ask()) ?? (await ask());
  if (!adapter) throw new Error("This browser has no WebGPU, or has it turned off for this GPU.");
  return adapter;
}

/** @param {GPUAdapter} adapter @param {Needs} needs */
function offers({ info, features, limits }, needs) {
  // Apple's subgroups are wider than browsers may report. A probe confirms any width.
  const subgroupSize = info.vendor === "apple" ? 32 : (info.subgroupMinSize ?? 1);
  return (
    (info.isFallbackAdapter || !needs.fallbackAdapter) &&
    subgroupSize >= needs.subgroupSize &&
    needs.features.every((feature) => features.has(feature)) &&
    needs.languageFeatures.every((feature) => navigator.gpu.wgslLanguageFeatures?.has(feature)) &&
    Object.entries(needs.limits).every(([limit, least]) => Reflect.get(limits, limit) >= least)
  );
}

/** Whether the GPU does what a variant counts on, and WGSL does not promise. @param {Program} probe */
async function passes(probe) {
  await probe.run("probe");
  const [failures] = await probe.read([["@failures", probe.buffer("@failures").size]]);
  return new Uint32Array(failures).every((word) => word === 0);
}

/** @param {GPUAdapter} adapter @param {Manifest} manifest @param {import("./files.js").Files} files */
export async function openDevice(adapter, manifest, files) {
  for (const variant of manifest.variants.filter(({ needs }) => offers(adapter, needs))) {
    const { features, limits } = variant.needs;
    const gpu = new Gpu(await adapter.requestDevice({ requiredFeatures: features, requiredLimits: limits }), adapter);
    let isChosen = false;
    try {
      isChosen = !variant.probe || (await passes(new Program(gpu, await files.json(variant.probe))));
    } finally {
      if (!isChosen) gpu.destroy();
    }
    if (isChosen) return { gpu, variant };
    // An adapter gives only one device.
    adapter = await findAdapter();
  }
  throw new Error("This GPU's limits are too low for this model.");
}
