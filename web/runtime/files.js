// Fetches an export's files, checks them, and keeps them in the browser's storage.
/** @import { DataFile, Manifest } from "./format.js" */

const NEWEST_VERSION = 1;
// Each holds one shard, and so bounds the page's memory.
const PARALLEL_SHARDS = 4;

export class Files {
  #cache;
  #onProgress;
  #progress = { loaded: 0, total: 0 };
  #canceller = new AbortController();
  /** @type {DataFile[]} */
  #used = [];

  /** @param {string | URL} folder @param {import("../torchwick.js").LoadOptions["onProgress"]} onProgress */
  constructor(folder, onProgress) {
    const url = new URL(folder, location.href);
    this.folder = new URL(url.pathname.replace(/\/?$/, "/"), url.href);
    this.#onProgress = onProgress;
    // Without storage, as in some private windows, every visit downloads the model.
    this.#cache = globalThis.caches?.open(`torchwick ${this.folder}`).catch(() => undefined);
  }

  /** @returns {Promise<Manifest>} */
  async manifest() {
    const manifest = await (await this.#fetch("model.json", "no-cache")).json().catch(() => null);
    if (manifest?.format !== "torchwick-export") throw new Error(`${this.folder}model.json is damaged, or no export.`);
    if (manifest.version <= NEWEST_VERSION) return manifest;
    throw new Error(
      `This model needs a runtime for format ${manifest.version}, and this one reads up to ${NEWEST_VERSION}. ` +
        `Use the torchwick.js of ${manifest.exporter} or later.`,
    );
  }

  /** Names the files that are still to come, and removes those of earlier exports. @param {DataFile[]} files */
  async expect(files) {
    this.#progress = { loaded: 0, total: files.reduce((sum, file) => sum + file.bytes, 0) };
    const cache = await this.#cache;
    const wanted = new Set([...this.#used, ...files].map((file) => this.#keyOf(file)));
    for (const key of (await cache?.keys()) ?? []) if (!wanted.has(key.url)) await cache?.delete(key);
  }

  /** @param {DataFile} file */
  async json(file) {
    this.#used.push(file);
    return JSON.parse(new TextDecoder().decode(await this.#read(file, new Uint8Array(file.bytes))));
  }

  /** `take` gets each shard and its offset in their stream, and may not keep the bytes.
   * @param {DataFile[]} shards @param {(bytes: Uint8Array<ArrayBuffer>, offset: number) => Promise<void>} take */
  async stream(shards, take) {
    const waiting = [...shards];
    let end = 0;
    const work = async () => {
      const room = new Uint8Array(Math.max(0, ...shards.map((shard) => shard.bytes)));
      for (let shard = waiting.shift(); shard; shard = waiting.shift()) {
        const offset = end;
        end += shard.bytes;
        await take(await this.#read(shard, room.subarray(0, shard.bytes)), offset);
      }
    };
    await Promise.all(Array.from({ length: PARALLEL_SHARDS }, work));
  }

  cancel() {
    this.#onProgress = undefined;
    this.#canceller.abort();
  }

  /** @param {DataFile} file */
  #keyOf(file) {
    return new URL(`${file.path}?${file.sha256}`, this.folder).href;
  }

  /** @param {string} path @param {RequestCache} cache */
  async #fetch(path, cache) {
    const response = await fetch(new URL(path, this.folder), { cache, signal: this.#canceller.signal }).catch(() => {});
    if (response?.ok) return response;
    throw new Error(`${path} could not be downloaded: ${response ? `status ${response.status}` : "no connection"}.`);
  }

  /** @param {DataFile} file @param {Uint8Array<ArrayBuffer>} bytes */
  async #read(file, bytes) {
    const cache = await this.#cache;
    const stored = await cache?.match(this.#keyOf(file)).catch(() => undefined);
    if (stored && (await this.#fill(bytes, stored, file))) return bytes;
    if (!(await this.#fill(bytes, await this.#fetch(file.path, "no-store"), file))) {
      throw new Error(`${file.path} is damaged or incomplete: its hash is not the one in model.json.`);
    }
    const warn = (/** @type {Error} */ error) => console.warn(`${file.path} will be downloaded again: ${error}`);
    await cache?.put(this.#keyOf(file), new Response(bytes)).catch(warn);
    return bytes;
  }

  /** Returns whether the response held that very file.
   * @param {Uint8Array<ArrayBuffer>} bytes @param {Response} response @param {DataFile} file */
  async #fill(bytes, response, file) {
    const reader = response.body?.getReader();
    const next = async () => (await reader?.read().catch(() => {}))?.value;
    let filled = 0;
    for (let chunk = await next(); chunk && filled + chunk.length <= file.bytes; chunk = await next()) {
      bytes.set(chunk, filled);
      filled += chunk.length;
      this.#progress.loaded += chunk.length;
      if (this.#progress.total) this.#onProgress?.({ ...this.#progress });
    }
    const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes.subarray(0, filled)));
    if (Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("") === file.sha256) return true;
    this.#progress.loaded -= filled;
    return false;
  }
}
