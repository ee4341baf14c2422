// Python's values, as a template sees them. An int is a BigInt, a float is a number, a dict is a Map, None is null, and
// Jinja's Undefined is undefined.

export class Tuple extends Array {}
/** What filters such as `select` give. It is true even if it is empty. */
export class Generator extends Array {}
export class Namespace {
  /** @param {Map<any, any>} fields */
  constructor(fields) {
    this.fields = fields;
  }
}

/** @typedef {(values: any[], keywords: Map<string, any>) => any} Callable */

/** @param {string} message @returns {never} */
export function fail(message) {
  throw new TypeError(message);
}

/** Makes a function callable as Python's are. Arguments that it does not declare are refused, never passed over.
 * @param {string} parameters Their names, with spaces between. @param {(...values: any[]) => any} body
 * @returns {Callable} */
export function declare(parameters, body) {
  const names = parameters.split(" ");
  return (values, keywords) => {
    if (values.length > names.length) fail(`a call has more arguments than (${names.join(", ")})`);
    for (const name of keywords.keys()) if (!names.includes(name)) fail(`the keyword ${name} is not supported`);
    return body(...names.map((name, i) => (i < values.length ? values[i] : keywords.get(name))));
  };
}

/** @param {any} value @returns {any} */
export function fromJson(value) {
  if (Number.isInteger(value)) return BigInt(value);
  if (Array.isArray(value)) return value.map(fromJson);
  if (value === null || typeof value !== "object") return value;
  return new Map(Object.entries(value).flatMap(([key, each]) => (each === undefined ? [] : [[key, fromJson(each)]])));
}

export const isText = (/** @type {unknown} */ value) => typeof value === "string";
export const isNumber = (/** @type {unknown} */ value) => ["bigint", "number", "boolean"].includes(typeof value);

/** @param {any} value */
export function isTrue(value) {
  if (Array.isArray(value)) return value instanceof Generator || value.length > 0;
  return value instanceof Map ? value.size > 0 : Boolean(value);
}

/** A text's items are whole characters, and a dict's are its keys. @param {any} value @returns {any[]} */
export function itemsOf(value = []) {
  if (value instanceof Map) return [...value.keys()];
  return isText(value) || Array.isArray(value) ? [...value] : fail(`${repr(value)} is not iterable`);
}

export const pairsOf = (/** @type {Map<any, any>} */ dict) => [...dict].map((pair) => Tuple.from(pair));

/** @param {any} one @param {any} other @returns {boolean} */
export function equals(one, other) {
  if (isNumber(one) && isNumber(other)) return Number(one) === Number(other);
  if (one === other || !one || one.constructor !== other?.constructor) return one === other;
  if (Array.isArray(one)) return one.length === other.length && one.every((item, i) => equals(item, other[i]));
  if (!(one instanceof Map) || one.size !== other.size) return false;
  return [...one].every(([key, value]) => other.has(key) && equals(value, other.get(key)));
}

/** Negative if `one` comes first. @param {any} one @param {any} other @returns {number} */
export function compare(one, other) {
  const codes = (/** @type {string} */ text) => Array.from(text, (letter) => letter.codePointAt(0));
  if (isNumber(one) && isNumber(other)) return Number(one) - Number(other);
  if (isText(one) && isText(other)) return compare(codes(one), codes(other));
  if (!Array.isArray(one) || !Array.isArray(other)) fail(`${repr(one)} and ${repr(other)} have no order`);
  const first = one.findIndex((item, i) => i < other.length && !equals(item, other[i]));
  return first < 0 ? one.length - other.length : compare(one[first], other[first]);
}

/** @param {any} whole @param {any} part */
export function contains(whole, part) {
  if (!isText(whole)) return itemsOf(whole).some((item) => equals(item, part));
  return isText(part) ? whole.includes(part) : fail(`a text cannot contain ${repr(part)}`);
}

/** @param {any} whole @param {any[]} bounds The start, the stop and the step. */
export function slice(whole, bounds) {
  const [items, step] = [itemsOf(whole), Number(bounds[2] ?? 1) || fail("a slice's step cannot be 0")];
  const [least, most] = step > 0 ? [0, items.length] : [-1, items.length - 1];
  const [start, stop] = (step > 0 ? [least, most] : [most, least]).map((usual, i) => {
    const place = Number(bounds[i] ?? Number.NaN);
    return Number.isNaN(place) ? usual : Math.min(Math.max(place < 0 ? place + items.length : place, least), most);
  });
  const part = Array.from({ length: Math.ceil((stop - start) / step) }, (_, i) => items[start + i * step]);
  return isText(whole) ? part.join("") : whole instanceof Tuple ? Tuple.from(part) : part;
}

/** @param {string} text */
function quoted(text) {
  const quote = text.includes("'") && !text.includes('"') ? '"' : "'";
  const escaped = text.replace(/['\\]|(?! )[\p{C}\p{Z}]/gu, (letter) => {
    const short = { "\n": "\\n", "\r": "\\r", "\t": "\\t", "\\": "\\\\", "'": quote === "'" ? "\\'" : "'" }[letter];
    const code = Number(letter.codePointAt(0)).toString(16);
    const [mark, digits] = code.length <= 2 ? ["x", 2] : code.length <= 4 ? ["u", 4] : ["U", 8];
    return short ?? `\\${mark}${code.padStart(digits, "0")}`;
  });
  return quote + escaped + quote;
}

/** @param {any} value @returns {string} */
export function repr(value) {
  if (isText(value)) return quoted(value);
  if (value === undefined) return "Undefined";
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value === "bigint") return String(value);
  if (typeof value === "number") {
    const isPlain = value === 0 || (Math.abs(value) >= 1e-4 && Math.abs(value) < 1e16);
    if (!isPlain) return value.toExponential().replace(/(?<=e.)\d$/, "0$&");
    return Number.isInteger(value) ? value.toFixed(1) : String(value);
  }
  if (value instanceof Map) return `{${[...value].map((pair) => pair.map(repr).join(": ")).join(", ")}}`;
  if (!Array.isArray(value)) return fail("a function or a namespace cannot be printed");
  const items = value.map(repr).join(", ");
  return value instanceof Tuple ? `(${items}${value.length === 1 ? "," : ""})` : `[${items}]`;
}

export const str = (/** @type {any} */ value = "") => (isText(value) ? value : repr(value));
