// Fetches an export's files, checks them, and keeps them in the browser's storage.
/** @import { DataFile, Manifest } from "./format.js" */

const NEWEST_VERSION = 1;
// Each holds one shard, and so bounds the page's memory.
const PARALLEL_SHARDS = 4;
const SILENT_SECONDS = 20;

const ignore = () => undefined;
const cutOff = (/** @type {string} */ path) => new Error(`The connection was lost while downloading ${path}.`);
const damaged = (/** @type {string} */ path) => new Error(`${path} is damaged: its hash is not the one in model.json.`);

/** Frees them now, by sending them to a closed port. The garbage collector lets hundreds of MiB pile up first.
 * @param {Iterable<ArrayBuffer>} buffers */
function discard(buffers) {
  const { port1, port2 } = new MessageChannel();
  port2.close();
  port1.postMessage(null, [...buffers]);
}

export class Files {
  #cache;
  #onProgress;
  #progress = { loaded: 0, total: 0 };
  #canceller = new AbortController();
  /** @type {Map<(error: Error) => void, string>} What fails each wait for the network, and what it waits for. */
  #waits = new Map();
  #silence = 0;

  /** @param {string | URL} folder @param {import("../torchwick.js").LoadOptions["onProgress"]} onProgress */
  constructor(folder, onProgress) {
    const url = new URL(folder, location.href);
    this.folder = new URL(url.pathname.replace(/\/?$/, "/"), url.href);
    this.#onProgress = onProgress;
    // Without storage, as in some private windows, every visit downloads the model.
    this.#cache = globalThis.caches?.open(`torchwick ${this.folder}`).catch(ignore);
  }

  /** @returns {Promise<Manifest>} */
  async manifest() {
    const manifest = await this.#smallJson("model.json");
    if (manifest?.format !== "torchwick-export") throw new Error(`${this.folder}model.json is damaged, or no export.`);
    if (manifest.version <= NEWEST_VERSION) return manifest;
    throw new Error(
      `This model needs a runtime for format ${manifest.version}, and this one reads up to ${NEWEST_VERSION}. ` +
        `Use the torchwick.js of ${manifest.exporter} or later.`,
    );
  }

  /** That of the runtime which the server has now, in this one's place. A bundled runtime has none to ask for.
   * @returns {Promise<string | undefined>} */
  runtimeVersion() {
    return this.#smallJson(new URL("version.json", import.meta.url).href).catch(ignore);
  }

  /** Fails once nothing at all has come for a while. On a slow line, one file may wait long behind the others.
   * @template T @param {string} name @param {Promise<T>} coming @returns {Promise<T>} */
  unlessSilent(name, coming) {
    return new Promise((resolve, reject) => {
      this.#waits.set(reject, name);
      this.#restartClock();
      coming.then(resolve, reject).finally(() => {
        this.#waits.delete(reject);
        this.#restartClock();
      });
    });
  }

  #restartClock() {
    const giveUp = () => {
      for (const [fail, name] of this.#waits)
        fail(new Error(`The download of ${name} stalled: nothing has come for ${SILENT_SECONDS} seconds.`));
    };
    clearTimeout(this.#silence);
    if (this.#waits.size > 0) this.#silence = setTimeout(giveUp, 1000 * SILENT_SECONDS);
  }

  /** @param {string} path @param {Response} response */
  async *#piecesOf(path, response) {
    const reader = response.body?.getReader();
    while (reader) {
      const coming = reader.read().catch(() => Promise.reject(cutOff(path)));
      const { value } = await this.unlessSilent(path, coming);
      if (!value) return;
      yield value;
    }
  }

  /** Undefined if it is not JSON. @param {string} path */
  async #smallJson(path) {
    const pieces = [];
    for await (const piece of this.#piecesOf(path, await this.#fetch(path, "no-cache"))) pieces.push(piece);
    return new Response(new Blob(pieces)).json().catch(ignore);
  }

  /** Removes the files of earlier exports, and starts to count progress.
   * @param {Manifest} manifest @param {DataFile[]} coming */
  async expect(manifest, coming) {
    this.#progress = { loaded: 0, total: coming.reduce((sum, file) => sum + file.bytes, 0) };
    const [cache, hashes] = [await this.#cache, JSON.stringify(manifest)];
    for (const { url } of (await cache?.keys()) ?? [])
      if (!hashes.includes(url.split("?")[1])) await cache?.delete(url);
  }

  /** @param {DataFile} file */
  async json(file) {
    return JSON.parse(new TextDecoder().decode(await this.#read(file)));
  }

  /** `take` gets each shard and its offset in their stream.
   * @param {DataFile[]} shards @param {(bytes: Uint8Array<ArrayBuffer>, offset: number) => Promise<void>} take */
  async stream(shards, take) {
    const waiting = [...shards];
    let end = 0;
    const work = async () => {
      for (let shard = waiting.shift(); shard; shard = waiting.shift()) {
        const offset = end;
        end += shard.bytes;
        const bytes = await this.#read(shard);
        await take(bytes, offset);
        discard([bytes.buffer]);
      }
    };
    await Promise.all(Array.from({ length: PARALLEL_SHARDS }, work));
  }

  cancel() {
    this.#onProgress = undefined;
    this.#canceller.abort();
    this.#waits.clear();
  }

  /** @param {string} path @param {RequestCache} cache */
  async #fetch(path, cache) {
    const options = { cache, signal: this.#canceller.signal };
    const response = await this.unlessSilent(path, fetch(new URL(path, this.folder), options).catch(ignore));
    if (response?.ok) return response;
    throw new Error(`${path} could not be downloaded: ${response ? `status ${response.status}` : "no connection"}.`);
  }

  /** @param {number} bytes */
  #count(bytes) {
    this.#progress.loaded += bytes;
    if (this.#progress.total) this.#onProgress?.({ ...this.#progress });
  }

  /** @param {DataFile} file */
  async #read(file) {
    const [cache, key] = [await this.#cache, new URL(`${file.path}?${file.sha256}`, this.folder)];
    // Chromium reads a blob in half the time of a response's body.
    const blob = await (await cache?.match(key).catch(ignore))?.blob().catch(ignore);
    const stored = await blob?.arrayBuffer().catch(ignore);
    // It was hashed when it came, and doing so again would double the time of a later visit.
    if (stored?.byteLength === file.bytes) {
      this.#count(file.bytes);
      return new Uint8Array(stored);
    }
    const bytes = await this.#download(file);
    // Given the bytes themselves, a Response would hold a copy until it is collected.
    const body = new ReadableStream({ start: (stream) => [stream.enqueue(bytes), stream.close()] });
    await cache?.put(key, new Response(body)).catch((error) => console.warn(`${file.path} is not kept: ${error}`));
    return bytes;
  }

  /** @param {DataFile} file */
  async #download(file) {
    const [response, bytes] = [await this.#fetch(file.path, "no-store"), new Uint8Array(file.bytes)];
    const spent = new Set();
    let filled = 0;
    for await (const piece of this.#piecesOf(file.path, response)) {
      if (filled + piece.length > file.bytes) throw damaged(file.path);
      bytes.set(piece, filled);
      filled += piece.length;
      spent.add(piece.buffer);
      this.#count(piece.length);
    }
    discard(spent);
    // Without a stated length, a lost connection looks like the file's end.
    if (filled < file.bytes && !response.headers.has("Content-Length")) throw cutOff(file.path);
    const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
    if (Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("") === file.sha256) return bytes;
    throw damaged(file.path);
  }
}
