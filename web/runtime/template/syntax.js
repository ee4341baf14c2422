// Parses a template with @huggingface/jinja. Tags are found here, because that library trims whitespace with patterns
// that also match inside strings, and keeps the carriage returns that Jinja drops.
import { strip } from "./methods.js";
import { fail } from "./values.js";

/** @typedef {{ type: string, value: string }} Token */

const OPENING = /\{([{%#])([-+]?)/g;
const INSIDE = /"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|([-+]?)([%}])\}|[{}]/gs;
const END_OF_COMMENT = /([-+]?)#\}/g;
const END_OF_RAW = /\{(%)([-+]?)(?=\s*endraw\s*[-+]?%\})/g;
// These follow a test without being its argument.
const KEYWORDS = ["and", "or", "else", "if", "is"];

/** @param {RegExp} pattern @param {string} source @param {number} start */
function search(pattern, source, start) {
  pattern.lastIndex = start;
  return pattern.exec(source);
}

/** Finds a tag's end, past any strings and dicts. @param {string} source @param {number} start */
function endOfTag(source, start) {
  for (let [place, depth] = [start, 0]; ; ) {
    const found = search(INSIDE, source, place) ?? fail("a tag is not closed");
    if (found[2] && depth === 0) return found;
    depth += { "{": 1, "}": -1 }[found[0][0]] ?? 0;
    place = found.index + (found[2] ? 1 : found[0].length);
  }
}

/** The library's parser knows no test with an argument. So `is sameas x` becomes `| is("sameas", x)`.
 * @param {Token[]} tokens @param {(source: string) => Token[]} tokenize */
function withTestsAsFilters(tokens, tokenize) {
  const isWord = (/** @type {number} */ i, /** @type {string[]} */ ...words) =>
    tokens[i]?.type === "Identifier" && words.includes(tokens[i].value);
  for (let i = tokens.length - 3; i >= 0; i--) {
    const first = i + (isWord(i + 1, "not") ? 3 : 2);
    const hasArgument = /Literal|Identifier|Open/.test(tokens[first]?.type ?? "") && !isWord(first, ...KEYWORDS);
    if (!isWord(i, "is") || !hasArgument) continue;
    let end = first;
    for (let depth = 0; end === first || depth > 0 || /Dot/.test(tokens[end - 1].type + tokens[end].type); end++)
      depth += Number(tokens[end].type.startsWith("Open")) - Number(tokens[end].type.startsWith("Close"));
    const call = tokenize(`{{ | ${first - i > 2 ? "is_not" : "is"}("${tokens[first - 1].value}",) }}`).slice(1, -1);
    tokens.splice(i, end - i, ...call.slice(0, -1), ...tokens.slice(first, end), ...call.slice(-1));
  }
  return tokens;
}

/** As with transformers' settings, `trim_blocks` and `lstrip_blocks`.
 * @param {string} template @param {typeof import("@huggingface/jinja")} library @returns {any} */
export function parse(template, library) {
  const source = template.replace(/\r\n?/g, "\n").replace(/\n$/, "");
  /** @type {any[]} */
  const tokens = [];
  for (let [place, isRaw] = [0, false]; place < source.length; ) {
    const opening = search(isRaw ? END_OF_RAW : OPENING, source, place);
    let text = source.slice(place, opening?.index);
    const [mark, kind, before] = opening ?? [];
    if (before === "-") text = strip(text, null, false, true);
    else if (before === "" && kind !== "{") {
      const line = text.lastIndexOf("\n") + 1;
      const startsLine = line > 0 || place === 0 || source[place - 1] === "\n";
      if (startsLine && !strip(text.slice(line), null)) text = text.slice(0, line);
    }
    tokens.push({ type: "Text", value: text });
    if (!opening || !mark) break;

    const start = opening.index + mark.length;
    const end = kind === "#" ? search(END_OF_COMMENT, source, start) : endOfTag(source, start);
    if (!end) return fail("a comment is not closed");
    const inside = source.slice(start, end.index);
    const word = kind === "%" ? inside.trim() : "";
    isRaw = word === "raw";
    if (kind !== "#" && !/^(end)?(raw|generation)$/.test(word)) {
      const tag = library.tokenize(kind === "{" ? `{{ ${inside} }}` : `{% ${inside} %}`);
      tokens.push(...withTestsAsFilters(tag, library.tokenize));
    }
    place = end.index + end[0].length;
    if (end[1] === "-") while (place < source.length && !strip(source[place], null)) place++;
    else if (end[1] === "" && kind !== "{" && !isRaw && source[place] === "\n") place++;
  }
  return library.parse(tokens);
}
