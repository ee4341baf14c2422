// A variant's buffers, and its plans bound to them.
/** @import { Dispatch, Manifest, ProgramFile } from "./format.js" */
/** @typedef {Dispatch & { pipeline: GPUComputePipeline, group: GPUBindGroup, uniform: Uniform }} Launch */
/** @typedef {{ buffer: GPUBuffer, offset: number, size: number }} Uniform */

const UNIFORM_ALIGNMENT = 256;
const FAULT_BYTES = 32;
const FAULTS = [
  "An index is out of range, such as a token that the model lacks.",
  "An integer was divided by zero.",
  "The model's scores are not finite.",
];
export const NOT_FINITE = FAULTS[2];

const roundUp = (/** @type {number} */ count, /** @type {number} */ step) => Math.ceil(count / step) * step;

export class Program {
  #file;
  #buffers;
  /** @type {Promise<{ pipeline: GPUComputePipeline, layout: GPUBindGroupLayout }>[]} */
  #pipelines = [];
  /** @type {Record<string, Promise<Launch[]>>} */
  #plans = {};

  /** @param {import("./gpu.js").Gpu} gpu @param {ProgramFile} file */
  constructor(gpu, file) {
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    this.gpu = gpu;
    this.#file = file;
    this.#buffers = file.buffers.map(({ name, bytes }) => gpu.device.createBuffer({ label: name, size: bytes, usage }));
  }

  /** @param {string} name */
  buffer(name) {
    return this.#buffers[this.#file.buffers.findIndex((buffer) => buffer.name === name)];
  }

  /** Puts a range of the weights' stream into each buffer that holds part of it.
   * @param {Manifest["weights"]} weights @param {Uint8Array<ArrayBuffer>} range @param {number} start */
  upload(weights, range, start) {
    /** @type {Parameters<typeof this.gpu.upload>[1]} */
    const parts = [];
    for (const [number, { name, offset, bytes }] of this.#file.buffers.entries()) {
      if (!Object.hasOwn(weights, name)) continue;
      const origin = weights[name].offset + offset;
      const first = Math.max(start, origin);
      const end = Math.min(start + range.length, origin + Math.min(bytes, roundUp(weights[name].bytes, 4) - offset));
      if (first < end) parts.push([first - start, this.#buffers[number], first - origin, end - first]);
    }
    return this.gpu.upload(range, parts);
  }

  /** @param {string} name @param {ArrayBufferView} elements */
  write(name, { buffer, byteOffset, byteLength }) {
    const words = new Uint8Array(roundUp(byteLength, 4));
    words.set(new Uint8Array(buffer, byteOffset, byteLength));
    // A write would overtake dispatches that have not been submitted.
    this.gpu.submit();
    this.gpu.device.queue.writeBuffer(this.buffer(name), 0, words);
  }

  /** Throws if a kernel has met bad data. @param {[name: string, bytes: number][]} starts */
  async read(starts) {
    const all = /** @type {typeof starts} */ ([["@faults", FAULT_BYTES], ...starts]);
    const [faults, ...copies] = await this.gpu.read(all.map(([name, bytes]) => [this.buffer(name), roundUp(bytes, 4)]));
    const [fault] = new Uint32Array(faults);
    if (fault === 0) return copies;
    this.write("@faults", new Uint8Array(FAULT_BYTES));
    throw new RangeError(FAULTS[fault - 1] ?? "An assertion in the model failed.");
  }

  /** Compiles and binds a plan, once. @param {string} plan */
  prepare(plan) {
    this.#plans[plan] ??= this.#bind(this.#file.plans[plan]);
    return this.#plans[plan];
  }

  /** @param {number} shader */
  async #compile(shader) {
    const [{ device }, { name, writable, source }] = [this.gpu, this.#file.shaders[shader]];
    /** @type {GPUBufferBindingType[]} */
    const types = ["uniform", ...writable.map((writes) => (writes ? "storage" : "read-only-storage"))];
    const entries = types.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }));
    const layout = device.createBindGroupLayout({ entries });
    const compute = { module: device.createShaderModule({ label: name, code: source }) };
    const pipeline = await device
      .createComputePipelineAsync({ layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }), compute })
      .catch(async (error) => {
        await this.gpu.check();
        throw new Error(`This GPU cannot compile the kernel ${name}: ${error.message}`);
      });
    return { pipeline, layout };
  }

  /** @param {Dispatch[]} dispatches */
  async #bind(dispatches) {
    const { device } = this.gpu;
    for (const { shader } of dispatches) this.#pipelines[shader] ??= this.#compile(shader);
    const compiled = await Promise.all(dispatches.map(({ shader }) => this.#pipelines[shader]));
    const size = roundUp(4 * Math.max(1, ...dispatches.map(({ parameters }) => parameters.length)), UNIFORM_ALIGNMENT);
    const words = new Uint32Array((dispatches.length * size) / 4);
    const usage = GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST;
    const buffer = device.createBuffer({ size: words.byteLength, usage });
    const launches = dispatches.map((dispatch, i) => {
      const uniform = { buffer, offset: i * size, size };
      const ranges = dispatch.bindings.map(([id, offset, size]) => ({ buffer: this.#buffers[id], offset, size }));
      const entries = [uniform, ...ranges].map((resource, binding) => ({ binding, resource }));
      const { pipeline, layout } = compiled[i];
      words.set(dispatch.parameters, uniform.offset / 4);
      return { ...dispatch, pipeline, uniform, group: device.createBindGroup({ layout, entries }) };
    });
    device.queue.writeBuffer(buffer, 0, words);
    return launches;
  }

  /** Queues a plan, waiting wherever a submission is full. Only there can `signal` interrupt it.
   * @param {string} plan @param {AbortSignal} [signal] */
  async run(plan, signal) {
    for (const launch of await this.prepare(plan)) {
      if (!this.gpu.hasRoomFor(launch.work)) {
        await this.gpu.submitTimed();
        signal?.throwIfAborted();
      }
      if (launch.work > this.gpu.budget && launch.workgroups > 1) await this.#runInSlices(launch);
      else this.#encode(launch, launch.workgroups);
    }
  }

  /** @param {Launch} launch @param {number} workgroups */
  #encode(launch, workgroups) {
    const { gridWidth } = this.#file;
    const pass = this.gpu.passFor((launch.work * workgroups) / launch.workgroups, !launch.mayDoLess);
    pass.setPipeline(launch.pipeline);
    pass.setBindGroup(0, launch.group);
    pass.dispatchWorkgroups(Math.min(workgroups, gridWidth), Math.ceil(workgroups / gridWidth));
  }

  /** No workgroup depends on another, so running a few at a time changes no result. @param {Launch} launch */
  async #runInSlices(launch) {
    const { uniform, parameters, workgroups, work } = launch;
    const offset = uniform.offset + 4 * (parameters.length - 2);
    const select = (/** @type {number[]} */ ...range) =>
      this.gpu.device.queue.writeBuffer(uniform.buffer, offset, new Uint32Array(range));
    this.gpu.submit();
    for (let first = 0, count = 0; first < workgroups; first += count) {
      count = Math.min(workgroups - first, Math.ceil((this.gpu.budget * workgroups) / work));
      select(first, first + count);
      this.#encode(launch, count);
      await this.gpu.submitTimed();
    }
    select(0, workgroups);
  }
}
