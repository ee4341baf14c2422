// Jinja's binary operators and its tests.
import { STRING_METHODS } from "./methods.js";
import { compare, contains, equals, fail, isNumber, isText, repr, str } from "./values.js";

/** Ints give an int, and any float a float. @param {(one: any, other: any) => any} operation */
const numeric = (operation) => (/** @type {any} */ one, /** @type {any} */ other) => {
  if (!isNumber(one) || !isNumber(other)) fail(`${repr(one)} and ${repr(other)} are not both numbers`);
  const convert = typeof one === "number" || typeof other === "number" ? Number : BigInt;
  return operation(convert(one), convert(other));
};

// Python's remainder has the divisor's sign.
const modulo = numeric((one, other) => ((one % other) + other) % other);
const add = numeric((one, other) => one + other);
const multiply = numeric((one, other) => one * other);

/** `text % values`. @param {string} text @param {any[]} values */
export function interpolate(text, values) {
  let next = 0;
  return text.replace(/%./g, (mark) => {
    if (mark === "%%") return "%";
    const value = values[next++];
    if (mark === "%s" || (mark === "%d" && typeof value === "bigint")) return str(value);
    return fail(`the format ${mark} is not supported`);
  });
}

/** @type {Record<string, (one: any, other: any) => any>} */
export const OPERATORS = {
  "+": (one, other) => {
    if (isText(one) && isText(other)) return one + other;
    return Array.isArray(one) && Array.isArray(other) ? one.concat(other) : add(one, other);
  },
  "-": numeric((one, other) => one - other),
  "*": (one, other) => {
    const [repeated, count] = isNumber(one) ? [other, one] : [one, other];
    if (isNumber(repeated) || typeof count !== "bigint") return multiply(one, other);
    const copies = Array.from({ length: Number(count) }, () => repeated);
    return isText(repeated) ? copies.join("") : copies.flat();
  },
  "/": numeric((one, other) => Number(one) / Number(other)),
  "//": numeric((one, other) => (one - modulo(one, other)) / other),
  "%": (one, other) => (isText(one) ? interpolate(one, [other].flat()) : modulo(one, other)),
  "**": numeric((one, other) => (other < 0 ? Number(one) ** Number(other) : one ** other)),
  "~": (one, other) => str(one) + str(other),
  "==": equals,
  "!=": (one, other) => !equals(one, other),
  "<": (one, other) => compare(one, other) < 0,
  "<=": (one, other) => compare(one, other) <= 0,
  ">": (one, other) => compare(one, other) > 0,
  ">=": (one, other) => compare(one, other) >= 0,
  in: (part, whole) => contains(whole, part),
  "not in": (part, whole) => !contains(whole, part),
};

const isIterable = (/** @type {any} */ value = "") => isText(value) || Array.isArray(value) || value instanceof Map;

/** @type {Record<string, (value: any, other?: any) => any>} */
const TESTS = {
  ...OPERATORS,
  eq: equals,
  equalto: equals,
  ne: OPERATORS["!="],
  lt: OPERATORS["<"],
  lessthan: OPERATORS["<"],
  le: OPERATORS["<="],
  gt: OPERATORS[">"],
  greaterthan: OPERATORS[">"],
  ge: OPERATORS[">="],
  sameas: (one, other) => one === other,
  divisibleby: (one, other) => equals(modulo(one, other), 0),
  even: (value) => equals(modulo(value, 2n), 0),
  odd: (value) => equals(modulo(value, 2n), 1),
  defined: (value) => value !== undefined,
  undefined: (value) => value === undefined,
  none: (value) => value === null,
  true: (value) => value === true,
  false: (value) => value === false,
  boolean: (value) => typeof value === "boolean",
  integer: (value) => typeof value === "bigint",
  float: (value) => typeof value === "number",
  number: isNumber,
  string: isText,
  mapping: (value) => value instanceof Map,
  iterable: isIterable,
  sequence: isIterable,
  callable: (value) => typeof value === "function",
  lower: (value) => STRING_METHODS.islower([str(value)], new Map()),
  upper: (value) => STRING_METHODS.isupper([str(value)], new Map()),
};

/** @param {string} name @param {any} value @param {any} [other] @returns {boolean} */
export function passes(name, value, other) {
  return Object.hasOwn(TESTS, name) ? TESTS[name](value, other) : fail(`the test ${name} is not supported`);
}
