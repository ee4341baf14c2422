// Runs a parsed chat template as Python's Jinja does. @huggingface/jinja's own interpreter has JavaScript's rules for
// strings, equality and printing, and passes over arguments that it does not know. Whatever is missing here is an error.
/** @import { Callable } from "./values.js" */
import { filter, GLOBALS } from "./filters.js";
import { memberOf } from "./methods.js";
import { OPERATORS, passes } from "./operators.js";
import { fail, fromJson, isTrue, itemsOf, Namespace, repr, slice, str, Tuple } from "./values.js";

/** @typedef {Record<string, any>} Scope Its prototype is the scope around it. */
/** @typedef {{ text: string, jump?: "Break" | "Continue" }} Output */

const ORDERINGS = ["<", "<=", ">", ">="];

/** @param {any[]} nodes @param {Scope} scope @returns {Parameters<Callable>} */
function argumentsOf(nodes, scope) {
  const [values, keywords] = [/** @type {any[]} */ ([]), new Map()];
  for (const node of nodes) {
    if (node.type === "KeywordArgumentExpression") keywords.set(node.key.value, evaluate(node.value, scope));
    else if (node.type === "SpreadExpression") values.push(...itemsOf(evaluate(node.argument, scope)));
    else if (node.type !== "KeywordSpreadExpression") values.push(evaluate(node, scope));
    else for (const [name, value] of evaluate(node.argument, scope)) keywords.set(name, value);
  }
  return [values, keywords];
}

/** @param {any} node @param {Scope} scope @param {Callable} [caller] */
function call({ callee, args }, scope, caller) {
  const [callable, [values, keywords]] = [evaluate(callee, scope), argumentsOf(args, scope)];
  if (typeof callable !== "function") fail(`the function ${(callee.property ?? callee).value} is not supported`);
  return callable(values, caller ? keywords.set("caller", caller) : keywords);
}

/** @param {any} node @param {any} value @param {Scope} scope */
function applyFilter(node, value, scope) {
  const [name, [values, keywords]] = [(node.callee ?? node).value, argumentsOf(node.args ?? [], scope)];
  if (name === "is" || name === "is_not") return passes(values[0], value, values[1]) === (name === "is");
  return filter(name, [value, ...values], keywords);
}

/** @param {any} node @param {Scope} scope @returns {any} */
function operate({ operator: { value: operator }, left, right }, scope) {
  const first = evaluate(left, scope);
  if (operator === "and" || operator === "or")
    return isTrue(first) === (operator === "or") ? first : evaluate(right, scope);
  // The parser takes `a < b < c` for `(a < b) < c`.
  if (ORDERINGS.includes(operator) && ORDERINGS.includes(left.operator?.value))
    return first && OPERATORS[operator](evaluate(left.right, scope), evaluate(right, scope));
  return OPERATORS[operator](first, evaluate(right, scope));
}

/** @param {any} node @param {Scope} scope @returns {any} */
function evaluate(node, scope) {
  const of = (/** @type {any} */ part) => part && evaluate(part, scope);
  switch (node.type) {
    case "StringLiteral":
    case "FloatLiteral":
      return node.value;
    case "IntegerLiteral":
      return BigInt(node.value);
    case "ArrayLiteral":
      return node.value.map(of);
    case "TupleLiteral":
      return Tuple.from(node.value, of);
    case "ObjectLiteral":
      return new Map(Array.from(node.value, ([key, value]) => [of(key), of(value)]));
    case "Identifier":
      return scope[node.value];
    case "MemberExpression": {
      const { object, property, computed } = node;
      if (property.type === "SliceExpression")
        return slice(of(object), [property.start, property.stop, property.step].map(of));
      const isName = !computed && property.type === "Identifier";
      return memberOf(of(object), isName ? property.value : of(property), isName);
    }
    case "CallExpression":
      return call(node, scope);
    case "FilterExpression":
      return applyFilter(node.filter, of(node.operand), scope);
    case "TestExpression":
      return passes(node.test.value, of(node.operand)) !== node.negate;
    case "BinaryExpression":
      return operate(node, scope);
    case "UnaryExpression":
      if (node.operator.value === "not") return !isTrue(of(node.argument));
      return OPERATORS[node.operator.value](0n, of(node.argument));
    case "Ternary":
      return of(isTrue(of(node.condition)) ? node.trueExpr : node.falseExpr);
    case "SelectExpression":
      return isTrue(of(node.test)) ? of(node.lhs) : undefined;
    default:
      return fail(`a ${node.type} is not supported`);
  }
}

/** @param {any} target @param {any} value @param {Scope} scope */
function assign(target, value, scope) {
  if (target.type === "Identifier") scope[target.value] = value;
  else if (target.type === "TupleLiteral") {
    const items = itemsOf(value);
    if (items.length !== target.value.length) fail(`${repr(value)} does not have ${target.value.length} items`);
    for (const [i, part] of target.value.entries()) assign(part, items[i], scope);
  } else {
    const owner = evaluate(target.object, scope);
    if (!(owner instanceof Namespace)) fail("only a namespace's attributes can be set");
    owner.fields.set(target.property.value, value);
  }
  return scope;
}

/** Each turn has a scope of its own. @param {any} node @param {Scope} scope @param {Output} output */
function loop({ loopvar, iterable, body, defaultBlock }, scope, output) {
  const { lhs = iterable, test = null } = iterable.type === "SelectExpression" ? iterable : {};
  const scopeOf = (/** @type {any} */ item) => assign(loopvar, item, Object.create(scope));
  const items = itemsOf(evaluate(lhs, scope)).filter((item) => !test || isTrue(evaluate(test, scopeOf(item))));
  const { length } = items;
  let hasFinishedATurn = false;
  for (const [i, item] of items.entries()) {
    const counts = {
      index0: i,
      index: i + 1,
      revindex0: length - i - 1,
      revindex: length - i,
      length,
      depth: 1,
      depth0: 0,
    };
    const fields = fromJson({ ...counts, first: i === 0, last: i === length - 1 });
    fields.set("previtem", items[i - 1]).set("nextitem", items[i + 1]);
    fields.set("cycle", (/** @type {any[]} */ values) => values[i % values.length]);
    run(body, Object.assign(scopeOf(item), { loop: new Namespace(fields) }), output);
    const { jump } = output;
    [output.jump, hasFinishedATurn] = [undefined, hasFinishedATurn || !jump];
    if (jump === "Break") break;
  }
  if (!hasFinishedATurn) run(defaultBlock, Object.create(scope), output);
}

/** @param {any[]} parameters @param {any[]} body @param {Scope} scope @returns {Callable} */
const macro = (parameters, body, scope) => (values, keywords) => {
  const [inner, others] = [Object.create(scope), new Map(keywords)];
  for (const [i, { key, value }] of parameters.entries()) {
    const name = key ? key.value : value;
    if (i < values.length) inner[name] = values[i];
    else inner[name] = others.delete(name) ? keywords.get(name) : key && evaluate(value, inner);
  }
  if (others.delete("caller")) inner.caller = keywords.get("caller");
  return textOf(body, Object.assign(inner, { varargs: Tuple.from(values.slice(parameters.length)), kwargs: others }));
};

/** @param {any[]} nodes @param {Scope} scope @param {Output} output */
function run(nodes, scope, output) {
  for (const node of nodes) {
    const { type, body } = node;
    if (output.jump) break;
    if (type === "Break" || type === "Continue") output.jump = type;
    else if (type === "If") run(isTrue(evaluate(node.test, scope)) ? body : node.alternate, scope, output);
    else if (type === "For") loop(node, scope, output);
    else if (type === "Set")
      assign(node.assignee, node.value ? evaluate(node.value, scope) : textOf(body, scope), scope);
    else if (type === "Macro") scope[node.name.value] = macro(node.args, body, scope);
    else if (type === "CallStatement") output.text += call(node.call, scope, macro(node.callerArgs ?? [], body, scope));
    else if (type === "FilterStatement") output.text += str(applyFilter(node.filter, textOf(body, scope), scope));
    else output.text += str(evaluate(node, scope));
  }
  return output;
}

/** @param {any[]} nodes @param {Scope} scope @returns {string} */
const textOf = (nodes, scope) => run(nodes, Object.create(scope), { text: "" }).text;

/** @param {any} parsed @param {object} variables Plain data, as in JSON. */
export function render(parsed, variables) {
  return textOf(parsed.body, Object.assign(Object.create(null), GLOBALS, Object.fromEntries(fromJson(variables))));
}
