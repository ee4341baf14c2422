// Turns a prompt into tokens, and a reply's tokens into text, with Hugging Face's libraries.
/** @import { GenerateOptions, Message, Model } from "../torchwick.js" */
import { sharedLength } from "./decoder.js";

// Enough to hold one character's bytes, and to show whether the next token starts a word.
const CONTEXT_TOKENS = 6;

/** A template that was written for images may pass over a message that is plain text, or fail on it.
 * @param {(messages: object[]) => string} fill */
function takesPlainText(fill) {
  try {
    return fill([{ role: "user", content: "Hello" }]).includes("Hello");
  } catch {
    return false;
  }
}

/** @param {import("./format.js").Tokenizer} entry @param {import("./files.js").Files} files */
export async function loadTokenizer({ file, specialTokens, chatTemplate }, files) {
  const library = (/** @type {string} */ path) =>
    import(new URL(path, files.folder).href).catch(() => Promise.reject(new Error(`${path} could not be loaded.`)));
  /** @type {[typeof import("@huggingface/tokenizers"), typeof import("@huggingface/jinja"), object]} */
  const [{ Tokenizer }, { Template }, definition] = await Promise.all([
    library("lib/tokenizers.js"),
    library("lib/jinja.js"),
    files.json(file),
  ]);
  const tokenizer = new Tokenizer(definition, specialTokens);

  /** @param {Message[]} messages @param {boolean} opensReply */
  const render = (messages, opensReply) => {
    if (chatTemplate === null) throw new TypeError("This model has no chat template, so it can only continue text.");
    // Templates tell these nulls, which transformers gives them, from names that are undefined.
    const names = { ...specialTokens, tools: null, documents: null, add_generation_prompt: opensReply };
    const fill = (/** @type {object[]} */ turns) => new Template(chatTemplate).render({ ...names, messages: turns });
    if (takesPlainText(fill)) return fill(messages);
    return fill(messages.map((message) => ({ ...message, content: [{ type: "text", text: message.content }] })));
  };
  return {
    ofText: (/** @type {string} */ text) => tokenizer.encode(text).ids,
    ofMessages: (/** @type {Message[]} */ messages, /** @type {boolean} */ opensReply) =>
      tokenizer.encode(render(messages, opensReply), { add_special_tokens: false }).ids,
    textOf: (/** @type {number[]} */ tokens) => {
      // A model's vocabulary may be padded beyond its tokenizer's.
      const known = tokens.filter((token) => tokenizer.id_to_token(token) !== undefined);
      const options = { skip_special_tokens: true, clean_up_tokenization_spaces: false };
      return known.length > 0 ? tokenizer.decode(known, options) : "";
    },
  };
}

/** @typedef {Awaited<ReturnType<typeof loadTokenizer>> | null} Tokenizer */

/** `lasting` counts the tokens that the next turn will share, though a template may rewrite how this reply opens.
 * @param {Parameters<Model["generate"]>[0]} prompt @param {Tokenizer} tokenizer */
function tokensOf(prompt, tokenizer) {
  const items = typeof prompt === "string" ? [prompt] : Array.from(/** @type {ArrayLike<any>} */ (prompt ?? []));
  if (items.every((item) => typeof item === "number" || typeof item === "bigint")) {
    return { tokens: items.map(Number), lasting: items.length, context: items.map(Number) };
  }
  if (!tokenizer) throw new TypeError("This model was exported without a tokenizer, so it takes only token ids.");
  if (typeof prompt === "string") {
    const tokens = tokenizer.ofText(prompt);
    return { tokens, lasting: tokens.length, context: tokens };
  }
  if (!items.every((item) => typeof item?.role === "string" && typeof item.content === "string")) {
    throw new TypeError("A prompt is text, token ids, or messages whose role and content are text.");
  }
  const tokens = tokenizer.ofMessages(items, true);
  return { tokens, lasting: sharedLength(tokens, tokenizer.ofMessages(items, false)), context: [] };
}

/** Gives each character once it is whole.
 * @param {Parameters<Model["generate"]>[0]} prompt @param {GenerateOptions} options
 * @param {import("./decoder.js").Decoder} decoder @param {Tokenizer} tokenizer */
export async function* replyTo(prompt, options, decoder, tokenizer) {
  const { tokens, lasting, context } = tokensOf(prompt, tokenizer);
  const textOf = tokenizer?.textOf ?? (() => "");
  let [given, waiting] = [context.slice(-CONTEXT_TOKENS), /** @type {number[]} */ ([])];
  for await (const { token, isLast } of decoder.generate(tokens, lasting, options)) {
    if (!decoder.text.endTokens.includes(token)) waiting.push(token);
    const [before, whole] = [textOf(given), textOf([...given, ...waiting])];
    // One broken byte can turn the bytes before it into broken ones too.
    const piece = whole.startsWith(before) ? whole.slice(before.length) : textOf(waiting);
    const text = isLast || !piece.endsWith("\uFFFD") ? piece : "";
    if (text) [given, waiting] = [waiting, []];
    yield { token, text };
  }
}
