// Runs a tokenizer.json with @huggingface/tokenizers, and corrects that library where it differs from Python's. Its
// built-in patterns have JavaScript's digits and whitespace, and it never cuts at a Metaspace's marks. It does translate
// the patterns that a tokenizer spells out, so those are spelled out.

const GPT_2 = String.raw`'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`;

const split = (/** @type {string} */ Regex) => ({
  type: "Split",
  pattern: { Regex },
  behavior: "Isolated",
  invert: false,
});
const sequence = (/** @type {object[]} */ ...pretokenizers) => ({ type: "Sequence", pretokenizers });

/** @param {any} step The `pre_tokenizer` of a tokenizer.json. @returns {object | null} */
function withExactSplitting(step) {
  switch (step?.type) {
    case "Sequence":
      return sequence(...step.pretokenizers.map(withExactSplitting));
    case "Digits":
      return split(step.individual_digits ? "\\p{N}" : "\\p{N}+");
    case "ByteLevel":
      return step.use_regex && !step.add_prefix_space ? sequence(split(GPT_2), { ...step, use_regex: false }) : step;
    case "Metaspace":
      return step.split ? sequence(step, split(`${step.replacement}[^${step.replacement}]*`)) : step;
    default:
      return step;
  }
}

/** Matches the whitespace that marks swallow. @param {{ content: string, lstrip: boolean, rstrip: boolean }[]} marks */
function swallowedBy(marks) {
  const anyWith = (/** @type {"lstrip" | "rstrip"} */ flag) =>
    marks.flatMap((mark) => (mark[flag] ? mark.content.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&") : [])).join("|") || "[]";
  const spaces = "\\p{White_Space}+";
  return new RegExp(
    `(?=\\p{White_Space})(?:(?<=${anyWith("rstrip")})${spaces}|${spaces}(?=${anyWith("lstrip")}))`,
    "gu",
  );
}

/** @param {typeof import("@huggingface/tokenizers")} library @param {any} definition @param {object} specialTokens */
export function openTokenizer({ Tokenizer }, definition, specialTokens) {
  const swallowed = swallowedBy(definition.added_tokens);
  const corrections = {
    pre_tokenizer: withExactSplitting(definition.pre_tokenizer),
    added_tokens: definition.added_tokens.map((/** @type {object} */ mark) => ({
      ...mark,
      lstrip: false,
      rstrip: false,
    })),
  };
  const tokenizer = new Tokenizer({ ...definition, ...corrections }, specialTokens);
  // Its decoder of single bytes would drop a byte order mark.
  for (const step of /** @type {any} */ (tokenizer.decoder)?.decoders ?? [])
    step.text_decoder &&= new TextDecoder("utf-8", { ignoreBOM: true });
  return {
    encode: (/** @type {string} */ text, /** @type {boolean} */ addsMarks) =>
      tokenizer.encode(text.replace(swallowed, ""), { add_special_tokens: addsMarks }).ids,
    decode: (/** @type {number[]} */ tokens) => {
      // A model's vocabulary may be padded beyond its tokenizer's.
      const known = tokens.filter((token) => tokenizer.id_to_token(token) !== undefined);
      const options = { skip_special_tokens: true, clean_up_tokenization_spaces: false };
      return known.length > 0 ? tokenizer.decode(known, options) : "";
    },
  };
}
