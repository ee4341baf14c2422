// Runs a plain module, with typed arrays in and out.
/** @import { Elements, TensorInfo } from "../torchwick.js" */

const ARRAYS = {
  float32: Float32Array,
  int64: BigInt64Array,
  int32: Int32Array,
  int16: Int16Array,
  int8: Int8Array,
  uint8: Uint8Array,
  bool: Uint8Array,
};

const countOf = (/** @type {TensorInfo} */ { shape }) => shape.reduce((count, size) => count * size, 1);

/** @param {import("./program.js").Program} program @param {import("./format.js").Module} module */
export function moduleRunner(program, { plan, inputs, outputs }) {
  /** @type {Promise<unknown>} Calls share their buffers, so they take turns. */
  let latest = Promise.resolve();

  const run = async (/** @type {Elements[]} */ arrays) => {
    for (const [i, { memory }] of inputs.entries()) program.write(memory, arrays[i]);
    await program.run(plan);
    const read = await program.read(outputs.map((of) => [of.memory, countOf(of) * ARRAYS[of.dtype].BYTES_PER_ELEMENT]));
    return outputs.map((output, i) => new ARRAYS[output.dtype](read[i], 0, countOf(output)));
  };

  return async (/** @type {Elements[]} */ arrays) => {
    const fits = (/** @type {TensorInfo} */ input, /** @type {number} */ i) =>
      arrays[i] instanceof ARRAYS[input.dtype] && arrays[i].length === countOf(input);
    if (!Array.isArray(arrays) || arrays.length !== inputs.length || !inputs.every(fits)) {
      const expected = inputs.map((input) => `${ARRAYS[input.dtype].name}(${countOf(input)})`);
      throw new TypeError(`run() takes [${expected.join(", ")}].`);
    }
    // The caller may fill its arrays anew while this call waits for its turn.
    const copies = arrays.map((array) => array.slice());
    const result = latest.then(() => run(copies));
    latest = result.catch(() => {});
    return result;
  };
}
