// The methods of Python's strings, lists and dicts. transformers forbids those that change a value.
/** @import { Callable } from "./values.js" */
import { declare, equals, fail, isText, itemsOf, Namespace, pairsOf, repr, slice, str, Tuple } from "./values.js";

// Python's whitespace is not JavaScript's.
const SPACE = "[\\t-\\r\\x1c-\\x20\\x85\\p{Z}]";
const IS_SPACE = new RegExp(`^${SPACE}+$`, "u");
const LINE_END = "\\r\\n|[\\n-\\r\\x1c-\\x1e\\x85\\u2028\\u2029]";

/** @param {string} text @param {any} letters @param {boolean} left @param {boolean} right */
export function strip(text, letters, left = true, right = true) {
  const items = [...text];
  const stays = (/** @type {string} */ each) => !(isText(letters) ? letters.includes(each) : IS_SPACE.test(each));
  const first = items.findIndex(stays);
  return first < 0 ? "" : items.slice(left ? first : 0, right ? items.findLastIndex(stays) + 1 : undefined).join("");
}

/** @param {string} text @param {any} separator @param {any} most @returns {string[]} */
function split(text, separator, most = -1) {
  if (separator === "") fail("the separator is empty");
  const isSpaces = !isText(separator);
  const parts = isSpaces ? strip(text, null, true, false).split(new RegExp(`(${SPACE}+)`, "u")) : text.split(separator);
  // Cuts at whitespace leave it in every second part.
  const [stride, glue] = isSpaces ? [2, ""] : [1, separator];
  const cut = most < 0 ? parts.length : stride * Number(most);
  const kept = parts.slice(0, cut).filter((_, i) => i % stride === 0);
  if (cut < parts.length) kept.push(parts.slice(cut).join(glue));
  return isSpaces ? kept.filter(Boolean) : kept;
}

const reversed = (/** @type {any} */ text) => (isText(text) ? [...text].reverse().join("") : text);
/** @type {typeof split} */
const rsplit = (text, separator, most) => split(reversed(text), reversed(separator), most).map(reversed).reverse();

/** @param {string} text @param {any} keepsEnds */
export function splitlines(text, keepsEnds = false) {
  const lines = [...text.matchAll(new RegExp(`(?!$)(.*?)(?:${LINE_END}|$)`, "gs"))];
  return lines.map(([whole, bare]) => (keepsEnds ? whole : bare));
}

/** @param {string} text @param {string} old @param {string} replacement @param {any} most */
export function replace(text, old, replacement, most) {
  if (old !== "") return split(text, old, most ?? -1).join(replacement);
  return [...text, ""].map((letter, i) => ((most ?? -1) < 0 || i < most ? replacement : "") + letter).join("");
}

export const capitalize = (/** @type {string} */ text) => text.toLowerCase().replace(/^./u, (it) => it.toUpperCase());

/** @param {"indexOf" | "lastIndexOf"} search @param {boolean} mustFind */
const finder = (search, mustFind) =>
  declare("self sub start end", (text, part, start, end) => {
    const [before, window] = [slice(text, [0, start ?? 0]), String(slice(text, [start, end]))];
    const place = window[search](part);
    if (place < 0) return mustFind ? fail(`${repr(part)} was not found`) : -1n;
    return BigInt([...(before + window.slice(0, place))].length);
  });

/** @param {"startsWith" | "endsWith"} test */
const affixTest = (test) =>
  declare("self affix start end", (text, affix, start, end) =>
    (isText(affix) ? [affix] : itemsOf(affix)).some((each) => String(slice(text, [start, end]))[test](each)),
  );

/** @type {Callable} */
function format([text, ...values], keywords) {
  let next = 0;
  return String(text).replace(/\{\{|\}\}|\{([^{}]*)\}/g, (whole, name) => {
    if (name === undefined) return whole[0];
    if (!/^\w*$/.test(name)) fail(`the format ${whole} is not supported`);
    return str(/^\d*$/.test(name) ? values[name || next++] : keywords.get(name));
  });
}

const matcher = (/** @type {RegExp} */ pattern) => declare("self", (text) => pattern.test(text));

/** @type {Record<string, Callable>} */
export const STRING_METHODS = {
  strip: declare("self chars", strip),
  lstrip: declare("self chars", (text, letters) => strip(text, letters, true, false)),
  rstrip: declare("self chars", (text, letters) => strip(text, letters, false, true)),
  split: declare("self sep maxsplit", split),
  rsplit: declare("self sep maxsplit", rsplit),
  splitlines: declare("self keepends", splitlines),
  partition: declare("self sep", (text, separator) => {
    const [before, after] = split(text, separator, 1);
    return Tuple.of(before, after === undefined ? "" : separator, after ?? "");
  }),
  rpartition: declare("self sep", (text, separator) => {
    const [after, before] = rsplit(text, separator, 1).reverse();
    return Tuple.of(before ?? "", before === undefined ? "" : separator, after);
  }),
  replace: declare("self old new count", replace),
  removeprefix: declare("self prefix", (text, start) => (text.startsWith(start) ? text.slice(start.length) : text)),
  removesuffix: declare("self suffix", (text, end) => (end && text.endsWith(end) ? text.slice(0, -end.length) : text)),
  startswith: affixTest("startsWith"),
  endswith: affixTest("endsWith"),
  find: finder("indexOf", false),
  rfind: finder("lastIndexOf", false),
  index: finder("indexOf", true),
  rindex: finder("lastIndexOf", true),
  count: declare("self sub", (text, part) => BigInt(split(text, part).length - 1)),
  join: declare("self iterable", (glue, parts) => itemsOf(parts).join(glue)),
  format,
  lower: declare("self", (text) => text.toLowerCase()),
  upper: declare("self", (text) => text.toUpperCase()),
  capitalize: declare("self", capitalize),
  title: declare("self", (text) => text.replace(/\p{Cased}+/gu, capitalize)),
  isspace: matcher(IS_SPACE),
  isalpha: matcher(/^\p{L}+$/u),
  isalnum: matcher(/^[\p{L}\p{N}]+$/u),
  isdecimal: matcher(/^\p{Nd}+$/u),
  isdigit: matcher(/^[\p{Nd}²³¹⁰⁴-⁹₀-₉①-⑨]+$/u),
  islower: matcher(/^(?=.*\p{Lowercase})[^\p{Uppercase}\p{Lt}]*$/su),
  isupper: matcher(/^(?=.*\p{Uppercase})[^\p{Lowercase}\p{Lt}]*$/su),
};

/** @type {Record<string, Callable>} */
const LIST_METHODS = {
  count: declare("self value", (list, value) => BigInt(itemsOf(list).filter((item) => equals(item, value)).length)),
  index: declare("self value", (list, value) => {
    const place = itemsOf(list).findIndex((item) => equals(item, value));
    return place < 0 ? fail(`${repr(value)} was not found`) : BigInt(place);
  }),
};

/** @type {Record<string, Callable>} */
const DICT_METHODS = {
  get: ([dict, key, ...otherwise]) => (dict.has(key) ? dict.get(key) : otherwise.length > 0 ? otherwise[0] : null),
  items: declare("self", pairsOf),
  keys: declare("self", (dict) => [...dict.keys()]),
  values: declare("self", (dict) => [...dict.values()]),
  copy: declare("self", (dict) => new Map(dict)),
};

/** `owner.name`, if that is a method. @param {any} owner @param {any} name @returns {Callable | undefined} */
function methodOf(owner, name) {
  /** @type {Record<string, Callable>} */
  const methods = isText(owner) ? STRING_METHODS : owner instanceof Map ? DICT_METHODS : LIST_METHODS;
  if (!Object.hasOwn(methods, name) || (methods === LIST_METHODS && !Array.isArray(owner))) return;
  return (values, keywords) => methods[name]([owner, ...values], keywords);
}

/** `owner[key]` or `owner.key`. Jinja tries both, and a dot prefers a method.
 * @param {any} owner @param {any} key @param {boolean} isDotted */
export function memberOf(owner, key, isDotted = false) {
  if (owner === undefined) fail(`an undefined value has no ${repr(key)}`);
  if (owner instanceof Namespace) return owner.fields.get(key);
  if (typeof key === "bigint" && (isText(owner) || Array.isArray(owner))) return itemsOf(owner).at(Number(key));
  const method = isText(key) ? methodOf(owner, key) : undefined;
  return owner instanceof Map && owner.has(key) && !(isDotted && method) ? owner.get(key) : method;
}
