// Turns a prompt into tokens, and a reply's tokens into text, with Hugging Face's libraries.
/** @import { GenerateOptions, Message, Model } from "../torchwick.js" */
import { sharedLength } from "./decoder.js";
import { render } from "./template/render.js";
import { parse } from "./template/syntax.js";
import { openTokenizer } from "./tokenizer.js";
import { VERSION } from "./version.js";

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
    import(new URL(path + VERSION, files.folder).href).catch(() =>
      Promise.reject(new Error(`${path} could not be loaded.`)),
    );
  /** @type {[typeof import("@huggingface/tokenizers"), typeof import("@huggingface/jinja"), any]} */
  const [tokenizers, jinja, definition] = await Promise.all([
    library("lib/tokenizers.js"),
    library("lib/jinja.js"),
    files.json(file),
  ]);
  const { encode, decode } = openTokenizer(tokenizers, definition, specialTokens);

  /** @param {Message[]} messages @param {boolean} opensReply */
  const promptOf = (messages, opensReply) => {
    if (chatTemplate === null) throw new TypeError("This model has no chat template, so it can only continue text.");
    // Templates tell these nulls, which transformers gives them, from names that are undefined.
    const names = { ...specialTokens, tools: null, documents: null, add_generation_prompt: opensReply };
    try {
      const template = parse(chatTemplate, jinja);
      const fill = (/** @type {object[]} */ turns) => render(template, { ...names, messages: turns });
      if (takesPlainText(fill)) return fill(messages);
      return fill(messages.map((message) => ({ ...message, content: [{ type: "text", text: message.content }] })));
    } catch (cause) {
      throw new TypeError(`The chat template failed: ${/** @type {Error} */ (cause).message}`, { cause });
    }
  };
  return {
    promptOf,
    ofText: (/** @type {string} */ text) => encode(text, true),
    ofMessages: (/** @type {Message[]} */ messages, /** @type {boolean} */ opensReply) =>
      encode(promptOf(messages, opensReply), false),
    textOf: decode,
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
 * @param {import("./decoder.js").Decoder} decoder @param {Tokenizer} tokenizer
 * @returns {ReturnType<Model["generate"]>} */
export async function* replyTo(prompt, options, decoder, tokenizer) {
  const { tokens, lasting, context } = tokensOf(prompt, tokenizer);
  const textOf = tokenizer?.textOf ?? (() => "");
  let [given, waiting] = [context.slice(-CONTEXT_TOKENS), /** @type {number[]} */ ([])];
  for await (const { token, isLast } of decoder.generate(tokens, lasting, options)) {
    const isEnd = decoder.text.endTokens.includes(token);
    if (!isEnd) waiting.push(token);
    const [before, whole] = [textOf(given), textOf([...given, ...waiting])];
    // One broken byte can turn the bytes before it into broken ones too.
    const piece = whole.startsWith(before) ? whole.slice(before.length) : textOf(waiting);
    const text = isLast || !piece.endsWith("\uFFFD") ? piece : "";
    if (text) [given, waiting] = [waiting, []];
    yield isLast ? { token, text, finishReason: isEnd ? "stop" : "length" } : { token, text };
  }
}
