// Generates tokens, and keeps the model's state between calls.
/** @import { GenerateOptions } from "../torchwick.js" */
import { NOT_FINITE } from "./program.js";

// A readback takes milliseconds, so steps are submitted ahead. They are wasted when the reply ends.
const MILLISECONDS_AHEAD = 50;
const MOST_STEPS_AHEAD = 24;
// Shaders for wider chunks are compiled when a prompt needs them.
const WIDEST_PREPARED = 32;
// Ends a list of held tokens when the state has gone on in an unknown way. No prompt shares it.
const UNKNOWN = -1;

const int64s = (/** @type {number[]} */ numbers) => BigInt64Array.from(numbers, BigInt);

/** @param {number[]} one @param {number[]} other */
export function sharedLength(one, other) {
  const first = one.findIndex((token, i) => token !== other[i]);
  return first < 0 ? one.length : first;
}

/** @param {string} name @param {unknown} value @param {number} least @param {number} most */
function checkRange(name, value, least, most, isWhole = true) {
  if (typeof value === "number" && value >= least && value <= most && (!isWhole || Number.isInteger(value))) return;
  throw new RangeError(`${name} is ${value}. It must be a ${isWhole ? "whole " : ""}number from ${least} to ${most}.`);
}

export class Decoder {
  #program;
  /** @type {number[]} The tokens that the state has read. */
  #held = [];
  /** How many of those the snapshot has read. */
  #saved = 0;
  #hasLongRope = false;
  #isBusy = false;

  /** @param {import("./program.js").Program} program @param {import("./format.js").Text} text */
  constructor(program, text) {
    this.#program = program;
    this.text = text;
  }

  prepare() {
    const plans = this.text.readers.filter(({ width }) => width <= WIDEST_PREPARED).map(({ plan }) => plan);
    return Promise.all([...plans, this.#setUpSampling({})].map((plan) => this.#program.prepare(plan)));
  }

  /** Returns the plan that chooses a token. @param {GenerateOptions} options */
  #setUpSampling(options) {
    const { sampling, vocabulary, greedy, draws } = this.text;
    const isDrawn = sampling.draws || options.topK !== undefined || options.topP !== undefined;
    const { temperature = isDrawn ? sampling.temperature : 0, topK = sampling.topK, topP = sampling.topP } = options;
    const { seed = Math.floor(Math.random() * Number.MAX_SAFE_INTEGER) } = options;
    if (temperature !== 0) checkRange("temperature", temperature, 1e-6, 1e6, false);
    checkRange("topK", topK, 0, Number.MAX_SAFE_INTEGER);
    checkRange("topP", topP, 0, 1, false);
    checkRange("seed", seed, 0, Number.MAX_SAFE_INTEGER);
    const kept = topK < vocabulary ? topK : 0;
    this.#program.write("@reals", Float32Array.of(temperature, topP));
    this.#program.write("@integers", int64s([seed, 0, kept]));
    const fewestRanked = kept || (topP < 1 ? vocabulary : 0);
    return temperature === 0 ? greedy : draws.filter(({ ranked }) => ranked >= fewestRanked)[0].plan;
  }

  /** @param {number[]} prompt @param {number} lasting How much of it the next prompt is likely to share.
   * @param {GenerateOptions} options */
  async *generate(prompt, lasting, options) {
    const { maxLength, vocabulary, endTokens, ropeChange } = this.text;
    const { maxNewTokens = maxLength, signal } = options;
    checkRange("maxNewTokens", maxNewTokens, 0, Number.MAX_SAFE_INTEGER);
    for (const token of prompt) checkRange("A token", token, 0, vocabulary - 1);
    if (prompt.length === 0) throw new RangeError("The prompt is empty.");
    if (prompt.length >= maxLength) {
      const message = `The text has ${prompt.length} tokens, and with its reply it must fit in ${maxLength}.`;
      throw new RangeError(message, { cause: "length" });
    }
    if (this.#isBusy) throw new Error("The model is still writing another reply. Finish or stop that one first.");
    const chooser = this.#setUpSampling(options);
    const [sequence, end] = [[...prompt], Math.min(maxLength, prompt.length + maxNewTokens)];
    this.#isBusy = true;
    try {
      // Some models read their text again once it outgrows their short RoPE.
      for (const stop of ropeChange?.rereads ? [Math.min(ropeChange.after + 1, end), end] : [end]) {
        if (sequence.length >= stop || signal?.aborted) continue;
        await this.#readPrompt(sequence, lasting, signal);
        for await (const token of this.#decode([...sequence], stop - sequence.length, chooser)) {
          if (signal?.aborted) return;
          sequence.push(token);
          yield { token, isLast: endTokens.includes(token) || sequence.length === end };
          if (endTokens.includes(token) || signal?.aborted) return;
        }
      }
    } catch (error) {
      if (signal?.aborted && error === signal.reason) return;
      // A value that is not finite may have spoilt the keys of any token in its chunk.
      [this.#held, this.#saved] = [[UNKNOWN], 0];
      throw error;
    } finally {
      this.#isBusy = false;
    }
  }

  /** Leaves the last token to the first step.
   * @param {number[]} prompt @param {number} lasting @param {AbortSignal} [signal] */
  async #readPrompt(prompt, lasting, signal) {
    const { snapshots, ropeChange } = this.text;
    const hasLongRope = prompt.length > (ropeChange?.after ?? Infinity);
    let known = hasLongRope === this.#hasLongRope ? Math.min(sharedLength(this.#held, prompt), prompt.length - 1) : 0;
    // Keys can be cut back to any length, but a recurrent state only to its snapshot.
    if (snapshots && known < this.#held.length) {
      known = this.#saved = this.#saved <= known ? this.#saved : 0;
      await this.#program.run(known > 0 ? snapshots.restore : snapshots.clear);
    }
    [this.#held, this.#hasLongRope] = [[...prompt.slice(0, known), UNKNOWN], hasLongRope];
    const cut = Math.min(lasting, prompt.length - 1);
    if (snapshots && cut >= known && cut > this.#saved) {
      await this.#read(prompt, known, cut, signal);
      await this.#program.run(snapshots.save);
      known = this.#saved = cut;
    }
    await this.#read(prompt, known, prompt.length - 1, signal);
  }

  /** The widest prefill plan that pads little. @param {number} known @param {number} count */
  #prefillFor(known, count) {
    return this.text.readers.filter(({ width, reach }) => width <= 2 * count + 4 && known + width <= reach)[0];
  }

  /** @param {number[]} prompt @param {number} first @param {number} count @param {number} width */
  #place(prompt, first, count, width) {
    this.#program.write("@tokens", int64s([...prompt.slice(first, first + count), ...Array(width - count).fill(0)]));
    this.#program.write("@length", int64s([first]));
    this.#program.write("@chunk", int64s([count - 1, prompt.length]));
    this.#program.write("@ended", int64s([0]));
  }

  /** @param {number[]} prompt @param {number} known @param {number} end @param {AbortSignal} [signal] */
  async #read(prompt, known, end, signal) {
    while (known < end) {
      signal?.throwIfAborted();
      const { plan, width } = this.#prefillFor(known, end - known);
      const count = Math.min(width, end - known);
      this.#place(prompt, known, count, width);
      await this.#program.run(plan, signal);
      await this.#program.read([]);
      known += count;
      this.#held = [...prompt.slice(0, known), UNKNOWN];
    }
  }

  /** @param {number} known @param {string} chooser */
  async #queueStep(known, chooser) {
    await this.#program.run(this.text.readers.filter(({ width, reach }) => width === 1 && known < reach)[0].plan);
    await this.#program.run(chooser);
  }

  async #readToken() {
    const [token] = new Int32Array((await this.#program.read([["@tokens", 4]]))[0]);
    if (token < 0) throw new RangeError(NOT_FINITE);
    return token;
  }

  /** Yields up to `count` tokens. @param {number[]} prompt @param {number} count @param {string} chooser */
  async *#decode(prompt, count, chooser) {
    const seen = new Uint8Array(this.text.vocabulary);
    for (const token of prompt) seen[token] = 1;
    this.#program.write("@seen", seen);
    this.#place(prompt, prompt.length - 1, 1, 1);
    const [start, steps] = [performance.now(), /** @type {Promise<number>[]} */ ([])];
    try {
      for (let done = 0; done < count; done++) {
        const ahead = Math.min(MOST_STEPS_AHEAD, (MILLISECONDS_AHEAD * done) / (performance.now() - start + 1));
        while (steps.length <= done + ahead && steps.length < count) {
          const queued = this.#queueStep(prompt.length + steps.length - 1, chooser);
          steps.push(queued.then(() => this.#readToken()));
          // It may fail before its turn to be awaited.
          steps.at(-1)?.catch(() => {});
          await queued;
        }
        yield await steps[done];
      }
    } finally {
      // Steps in flight change the state too, but not once an end token has been chosen.
      const tokens = await Promise.all(steps.map((step) => step.catch(() => UNKNOWN)));
      const end = tokens.findIndex((token) => this.text.endTokens.includes(token));
      if (!tokens.includes(UNKNOWN)) this.#held = [...prompt, ...tokens.slice(0, end)];
    }
  }
}
