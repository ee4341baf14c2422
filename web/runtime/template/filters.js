// Jinja's filters and global functions, with those that transformers adds.
/** @import { Callable } from "./values.js" */
import { capitalize, memberOf, replace, splitlines, strip } from "./methods.js";
import { interpolate, OPERATORS, passes } from "./operators.js";
import * as values from "./values.js";

const { compare, declare, fail, Generator, isNumber, isText, isTrue, itemsOf, pairsOf, repr, slice, str } = values;

/** `path` may name a member of a member, or be absent. @param {any} item @param {any} path */
function follow(item, path) {
  const keys = isText(path) ? path.split(".").map((key) => (/^\d+$/.test(key) ? BigInt(key) : key)) : [path];
  return path === undefined || path === null ? item : keys.reduce((owner, key) => memberOf(owner, key), item);
}

/** @param {any} mindsCase @param {any} path */
const sortKey = (mindsCase, path) => (/** @type {any} */ item) => {
  const key = follow(item, path);
  return isText(key) && !mindsCase ? key.toLowerCase() : key;
};

/** @param {any} items @param {any} descends @param {any} mindsCase @param {any} [path] */
function sort(items, descends, mindsCase, path) {
  const key = sortKey(mindsCase, path);
  return itemsOf(items).sort((one, other) => (descends ? -1 : 1) * compare(key(one), key(other)));
}

/** @param {boolean} keeps @param {boolean} takesPath @returns {Callable} */
const selector = (keeps, takesPath) => (given) => {
  const [items, path, test, other] = takesPath ? given : [given[0], null, ...given.slice(1)];
  const holds = (/** @type {any} */ value) => (test === undefined ? isTrue(value) : passes(test, value, other));
  return Generator.from(itemsOf(items || []).filter((item) => holds(follow(item, path)) === keeps));
};

/** @type {Callable} */
function map([items, name, ...others], keywords) {
  return Generator.from(itemsOf(items || []), (item) => {
    if (name !== undefined) return filter(name, [item, ...others], keywords);
    const found = follow(item, keywords.get("attribute"));
    return found === undefined ? (keywords.get("default") ?? undefined) : found;
  });
}

/** @param {any} whole @param {any} isAscii @param {any} indent @param {any} separators @param {any} sortsKeys */
function toJson(whole, isAscii, indent, separators, sortsKeys) {
  const step = isNumber(indent) ? " ".repeat(Number(indent)) : (indent ?? null);
  const [comma, colon] = separators ?? [step === null ? ", " : ",", ": "];
  /** @param {any} value @param {string} margin @returns {string} */
  const write = (value, margin) => {
    if (typeof value === "bigint" || typeof value === "number") return repr(value);
    const [isDict, inner] = [value instanceof Map, margin + (step ?? "")];
    if (isText(value) || typeof value === "boolean" || value === null) return JSON.stringify(value);
    if (!isDict && !Array.isArray(value)) fail(`${repr(value)} cannot be written as JSON`);
    const parts = (isDict && sortsKeys ? sort(value, false, true) : itemsOf(value)).map((item) =>
      isDict ? JSON.stringify(String(item)) + colon + write(value.get(item), inner) : write(item, inner),
    );
    const inside = parts.length > 0 ? inner + parts.join(comma + inner) + margin : "";
    return isDict ? `{${inside}}` : `[${inside}]`;
  };
  const escaped = (/** @type {string} */ unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const text = write(whole, step === null ? "" : "\n");
  return isAscii ? text.replace(/[\x7f-\uffff]/g, escaped) : text;
}

/** NaN for what Python's float() refuses. @param {any} value */
function toFloat(value) {
  const isNumeral = isText(value) && /^\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*$/i.test(value);
  return isNumber(value) || isNumeral ? Number(value) : Number.NaN;
}

const ENTITIES = new Map(Object.entries({ "&": "&amp;", "<": "&lt;", ">": "&gt;", "'": "&#39;", '"': "&#34;" }));
const escapeHtml = declare("s", (value) => Array.from(str(value), (each) => ENTITIES.get(each) ?? each).join(""));
const length = declare("value", (value) => BigInt(itemsOf(value).length));
const orDefault = declare("value default_value boolean", (value, otherwise = "", ifFalse) =>
  value === undefined || (ifFalse && !isTrue(value)) ? otherwise : value,
);
const extreme = (/** @type {boolean} */ isMost) =>
  declare("value case_sensitive attribute", (items, mindsCase, path) => sort(items, isMost, mindsCase, path)[0]);

/** @type {Record<string, Callable>} */
const FILTERS = {
  length,
  count: length,
  default: orDefault,
  d: orDefault,
  escape: escapeHtml,
  e: escapeHtml,
  map,
  select: selector(true, false),
  reject: selector(false, false),
  selectattr: selector(true, true),
  rejectattr: selector(false, true),
  min: extreme(false),
  max: extreme(true),
  sort: declare("value reverse case_sensitive attribute", sort),
  dictsort: declare("value case_sensitive by reverse", (dict, mindsCase, by, descends) =>
    sort(pairsOf(dict), descends, mindsCase, by === "value" ? 1n : 0n),
  ),
  unique: declare("value case_sensitive attribute", (items, mindsCase, path) => {
    const keys = itemsOf(items).map(sortKey(mindsCase, path));
    return Generator.from(itemsOf(items).filter((_, i) => !values.contains(keys.slice(0, i), keys[i])));
  }),
  sum: declare("iterable attribute start", (items, path, start = 0n) =>
    itemsOf(items).reduce((sum, item) => OPERATORS["+"](sum, follow(item, path)), start),
  ),
  join: declare("value d attribute", (items, glue, path) =>
    Array.from(itemsOf(items), (item) => str(follow(item, path))).join(str(glue)),
  ),
  list: declare("value", itemsOf),
  items: declare("value", (dict = new Map()) => Generator.from(pairsOf(dict))),
  first: declare("seq", (items) => itemsOf(items)[0]),
  last: declare("seq", (items) => itemsOf(items).at(-1)),
  reverse: declare("value", (items) => slice(items, [null, null, -1])),
  tojson: declare("x ensure_ascii indent separators sort_keys", toJson),
  string: declare("value", str),
  safe: declare("value", str),
  trim: declare("value chars", (value, letters) => strip(str(value), letters)),
  lower: declare("s", (value) => str(value).toLowerCase()),
  upper: declare("s", (value) => str(value).toUpperCase()),
  capitalize: declare("s", (value) => capitalize(str(value))),
  title: declare("s", (value) => str(value).replace(/[^-\s({[<]+/g, capitalize)),
  replace: declare("s old new count", (value, old, other, most) => replace(str(value), str(old), str(other), most)),
  format: ([text, ...others]) => interpolate(str(text), others),
  indent: declare("s width first blank", (text, width = 4n, indentsFirst, indentsBlank) => {
    const margin = isText(width) ? width : " ".repeat(Number(width));
    const isIndented = (/** @type {string} */ line, /** @type {number} */ i) =>
      i ? line || indentsBlank : indentsFirst;
    return Array.from(splitlines(`${text}\n`), (line, i) => (isIndented(line, i) ? margin : "") + line).join("\n");
  }),
  abs: declare("x", (value) => (value < 0 ? -value : value)),
  float: declare("value default", (value, otherwise = 0) => (Number.isNaN(toFloat(value)) ? otherwise : Number(value))),
  int: declare("value default", (value, otherwise = 0n) => {
    if (typeof value === "bigint" || (isText(value) && /^\d+$/.test(value))) return BigInt(value);
    return Number.isFinite(toFloat(value)) ? BigInt(Math.trunc(Number(value))) : otherwise;
  }),
};

/** @param {string} name @param {any[]} given @param {Map<string, any>} keywords @returns {any} */
export function filter(name, given, keywords) {
  return Object.hasOwn(FILTERS, name) ? FILTERS[name](given, keywords) : fail(`the filter ${name} is not supported`);
}

/** Python's names of days and months are English, whatever the visitor's language. @param {string} format */
function strftimeNow(format) {
  const now = new Date();
  const name = (/** @type {Intl.DateTimeFormatOptions} */ options) => now.toLocaleDateString("en-US", options);
  /** @type {Record<string, string | number>} */
  const fields = {
    ...{ Y: now.getFullYear(), y: now.getFullYear() % 100, m: now.getMonth() + 1, d: now.getDate() },
    ...{ H: now.getHours(), I: now.getHours() % 12 || 12, M: now.getMinutes(), S: now.getSeconds() },
    ...{ B: name({ month: "long" }), b: name({ month: "short" }), p: now.getHours() < 12 ? "AM" : "PM" },
    ...{ A: name({ weekday: "long" }), a: name({ weekday: "short" }), "%": "%" },
  };
  return format.replace(/%(-?)(.)/g, (mark, isBare, letter) => {
    const field = fields[letter] ?? fail(`the date format ${mark} is not supported`);
    return isText(field) ? field : String(field).padStart(isBare ? 1 : 2, "0");
  });
}

/** @type {Callable} */
const dict = ([first = []], keywords) => new Map([...first, ...keywords]);

export const GLOBALS = {
  ...{ true: true, True: true, false: false, False: false, none: null, None: null },
  dict,
  namespace: /** @type {Callable} */ (given, keywords) => new values.Namespace(dict(given, keywords)),
  range: declare("start stop step", (first, second, step = 1n) => {
    const [start, stop] = second === undefined ? [0n, first] : [first, second];
    return Array.from({ length: Math.ceil(Number(stop - start) / Number(step)) }, (_, i) => start + BigInt(i) * step);
  }),
  raise_exception: declare("message", (message) => fail(str(message))),
  strftime_now: declare("format", strftimeNow),
};
