// A device's queue: short submissions, readbacks, and errors in plain words.

// Watchdogs reset a GPU that spends about 2 seconds on one submission, and the display stands still until it ends.
const SECONDS_A_SUBMISSION = 0.1;
// A short submission says little about a much longer one.
const MOST_GROWTH = 8;
/** @type {GPUErrorFilter[]} */
const SCOPES = ["validation", "out-of-memory"];
const LOST = "The connection to the GPU was lost. Load the model again.";

export class Gpu {
  /** Why the device can no longer be used. */
  #failure = "";
  /** @type {{ encoder: GPUCommandEncoder, pass: GPUComputePassEncoder } | null} */
  #open = null;
  #unsubmitted = { work: 0, sureWork: 0 };
  /** @type {GPUBuffer[]} */
  #idleStaging = [];
  #slowest;
  /** In work a second. It starts at a speed that any such adapter has. */
  #speed;

  /** @param {GPUDevice} device @param {GPUAdapter} adapter */
  constructor(device, adapter) {
    this.device = device;
    this.#speed = this.#slowest = adapter.info.isFallbackAdapter ? 1e9 : 5e10;
    device.lost.then(() => this.destroy(LOST));
    for (const scope of SCOPES) device.pushErrorScope(scope);
  }

  destroy(reason = "The model has been destroyed.") {
    this.#failure ||= reason;
    this.device.destroy();
  }

  /** Throws if any call so far has failed, since all later results would be wrong. */
  async check() {
    const popped = SCOPES.map(() => this.device.popErrorScope().catch(() => null));
    for (const scope of SCOPES) this.device.pushErrorScope(scope);
    const [lackOfMemory, invalid] = await Promise.all(popped);
    if (lackOfMemory) this.destroy("The GPU has too little free memory for this model.");
    if (invalid) this.destroy(`The GPU refused this model: ${invalid.message.split("\n")[0]}`);
    if (this.#failure) throw new Error(this.#failure);
  }

  /** The work that one submission may hold. */
  get budget() {
    return this.#speed * SECONDS_A_SUBMISSION;
  }

  /** @param {number} work */
  hasRoomFor(work) {
    return this.#unsubmitted.work === 0 || this.#unsubmitted.work + work <= this.budget;
  }

  /** Returns the pass that takes this work. Only sure work says how fast the GPU is.
   * @param {number} work @param {boolean} isSure */
  passFor(work, isSure) {
    this.#unsubmitted.work += work;
    this.#unsubmitted.sureWork += isSure ? work : 0;
    if (!this.#open) {
      const encoder = this.device.createCommandEncoder();
      this.#open = { encoder, pass: encoder.beginComputePass() };
    }
    return this.#open.pass;
  }

  /** @param {[GPUBuffer, number, GPUBuffer, number, number][]} copies They follow the dispatches. */
  submit(copies = []) {
    if (!this.#open && copies.length === 0) return;
    this.#open?.pass.end();
    const encoder = this.#open?.encoder ?? this.device.createCommandEncoder();
    for (const copy of copies) encoder.copyBufferToBuffer(...copy);
    this.device.queue.submit([encoder.finish()]);
    this.#open = null;
    this.#unsubmitted = { work: 0, sureWork: 0 };
  }

  async finish() {
    this.submit();
    await this.device.queue.onSubmittedWorkDone().catch(() => this.destroy(LOST));
    await this.check();
  }

  /** Submits, and learns the GPU's speed from how long that takes. */
  async submitTimed() {
    await this.device.queue.onSubmittedWorkDone().catch(() => {});
    const [{ sureWork }, start] = [this.#unsubmitted, performance.now()];
    await this.finish();
    if (sureWork < this.budget / MOST_GROWTH) return;
    const measured = (1000 * sureWork) / (performance.now() - start);
    this.#speed = Math.max(this.#slowest, Math.min(measured, MOST_GROWTH * this.#speed));
  }

  /** Browsers would make new staging memory for each large write, which takes longer than the copy.
   * @param {number} size @param {number} usage */
  #takeStaging(size, usage) {
    const idle = this.#idleStaging.findIndex((buffer) => buffer.size === size && buffer.usage === usage);
    return idle >= 0 ? this.#idleStaging.splice(idle, 1)[0] : this.device.createBuffer({ size, usage });
  }

  /** @param {GPUBuffer} staging @param {number} mode */
  async #map(staging, mode) {
    const [mapping, checked] = await Promise.allSettled([staging.mapAsync(mode), this.check()]);
    if (mapping.status === "rejected" || checked.status === "rejected") this.destroy(LOST);
    if (this.#failure) throw new Error(this.#failure);
    return staging.getMappedRange();
  }

  freeStaging() {
    for (const buffer of this.#idleStaging.splice(0)) buffer.destroy();
  }

  /** @param {Uint8Array} bytes @param {[from: number, to: GPUBuffer, offset: number, bytes: number][]} parts */
  async upload(bytes, parts) {
    const staging = this.#takeStaging(bytes.length, GPUBufferUsage.MAP_WRITE | GPUBufferUsage.COPY_SRC);
    new Uint8Array(await this.#map(staging, GPUMapMode.WRITE)).set(bytes);
    staging.unmap();
    this.submit(parts.map((part) => [staging, ...part]));
    this.#idleStaging.push(staging);
  }

  /** Submits at once, so that more can be queued while the copies are on their way.
   * @param {[GPUBuffer, number][]} starts Buffers, and how many of their first bytes to read, in whole words. */
  async read(starts) {
    const offsetOf = (/** @type {number} */ i) => starts.slice(0, i).reduce((sum, [, bytes]) => sum + bytes, 0);
    const staging = this.#takeStaging(offsetOf(starts.length), GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST);
    this.submit(starts.map(([from, bytes], i) => [from, 0, staging, offsetOf(i), bytes]));
    const mapped = await this.#map(staging, GPUMapMode.READ);
    const copies = starts.map((_, i) => mapped.slice(offsetOf(i), offsetOf(i + 1)));
    staging.unmap();
    this.#idleStaging.push(staging);
    return copies;
  }
}
