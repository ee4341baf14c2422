// For Node.js, and no part of a site. It runs the tokenizer and the chat template of the export that its argument names,
// for python/torchwick/_export/comparing.py.
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const folder = pathToFileURL(`${process.argv[2]}/`);
const { entry, texts, ids, chats } = JSON.parse(readFileSync(0, "utf8"));
let now = 0;
globalThis.Date = class extends Date {
  constructor() {
    super(now);
  }
};

const { loadTokenizer } = await import(new URL("runtime/text.js", folder));
const json = (/** @type {{ path: string }} */ { path }) => JSON.parse(readFileSync(new URL(path, folder), "utf8"));
const loading = loadTokenizer(entry, { folder, json });

/** @param {unknown[]} inputs @param {(tokenizer: any, input: any) => unknown} act */
const forEach = (inputs, act) =>
  Promise.all(
    inputs.map((input) => loading.then((own) => act(own, input)).catch(({ message }) => ({ error: message }))),
  );

const answer = {
  ids: await forEach(texts, (own, text) => own.ofText(text)),
  texts: await forEach(ids, (own, tokens) => own.textOf(tokens)),
  prompts: await forEach(chats, (own, [messages, second]) => {
    now = 1000 * second;
    return own.promptOf(messages, true);
  }),
};
console.log(JSON.stringify(answer));
