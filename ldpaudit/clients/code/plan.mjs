// A client written by ldpaudit export, for @PLAN@.
//
// respond(record, store) gives the integers to send, one for each part of the plan.
// `record` is an object, Map, FormData or URLSearchParams. Blank, null and NaN mean missing.
// `store` is a Storage or Map that lasts and belongs to this one person. The response is drawn once
// and kept there, since each new one would spend epsilon again.
// If the plan asks, call respond(record, store, period, question) with the server's text. The period
// may be null. Any question spends at most epsilon.
// Show an error to the person, and never report it to the server: it says something about a value.

const NUMBER = /^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(E[+-]?[0-9]+)?$/;
const RAISED_OR_LOWERED = /[\xb2\xb3\xb9\u2070-\u209f]/;
const SPACES = /^\p{White_Space}+|\p{White_Space}+$/gu;

// Each new pair of `period` and `question` draws again, up to the plan's `collections`.
// After that the last draw for the same question repeats, and a new question is an error.
export function respond(record, store, period, question) {
  const answers = answersTo(question);
  if (!(store instanceof Map || (store?.getItem && store.setItem))) {
    throw new TypeError(
      "Call respond(record, store), with a Storage or Map that lasts for this person, such as " +
        "localStorage. In a test, pass new Map().",
    );
  }
  if (typeof (period ?? "") !== "string" && !Number.isInteger(period)) {
    throw new TypeError('Give the period as text or a whole number, such as "2030-01".');
  }
  if (answers?.length === 1) return [0];
  const name = String(period ?? "");
  const kept = keptIn(store);
  const drawn = new Map(kept.filter(([, , asked]) => !answers || asked === question));
  if (!drawn.has(name) && kept.length < PLAN.collections) {
    drawn.set(name, weightsFor(record, question, answers).map(draw));
    kept.push(answers ? [name, drawn.get(name), question] : [name, drawn.get(name)]);
    store[store instanceof Map ? "set" : "setItem"](PLAN.key, JSON.stringify(kept));
    if (JSON.stringify(keptIn(store)) !== JSON.stringify(kept)) {
      throw new Error("The store did not keep the response. Pass one that can be written.");
    }
  }
  if (!drawn.size) throw new Error("This person's collections are spent on other questions. Send nothing.");
  return drawn.get(name) ?? Array.from(drawn.values()).pop();
}

// The record's cell in each part. It is private: use it in tests, and never send it.
export function cells(record) {
  if (typeof record !== "object" || record === null || Array.isArray(record) || record instanceof Promise) {
    throw new TypeError("Give one record: an object, Map, FormData or URLSearchParams.");
  }
  const values = new Map();
  for (const [name, categories] of PLAN.columns) {
    values.set(name, read(field(record, name), categories));
    if (values.get(name) === undefined) {
      const wanted = categories === null ? "a plain number" : "one of its categories";
      throw new Error(`The value of '${name}' cannot be read. Give ${wanted}, or a blank.`);
    }
  }
  return PLAN.parts.map(({ cells: node }) => {
    while (node.cell === undefined) {
      const value = values.get(node.column);
      const yes = node.among ? node.among.includes(value) : value <= (node.at_most ?? value);
      node = node[Number.isNaN(value) ? node.missing : yes ? "yes" : "no"];
    }
    return node.cell;
  });
}

function field(record, name) {
  if (typeof record.getAll === "function") {
    // A form leaves out a question that was not answered.
    if (!PLAN.columns.some(([column]) => record.has(column))) {
      throw new Error(`The form has none of the plan's columns, such as '${name}'. Name its fields so.`);
    }
    if (record.getAll(name).length > 1) throw new Error(`The form has '${name}' twice. Give it once.`);
    return record.get(name);
  }
  if (!(record instanceof Map ? record.has(name) : name in record)) {
    throw new Error(`The record has no '${name}'. Give every column, null if unanswered.`);
  }
  return record instanceof Map ? record.get(name) : record[name];
}

// A question's possible answers in rising order, or null if the plan is fixed.
// The question is not trusted, so its type and length are checked first, and it is never shown.
function answersTo(question) {
  if (!PLAN.asks) {
    if (question === undefined || question === null) return null;
    throw new Error("This client's plan is fixed, so it takes no question.");
  }
  const isSized = typeof question === "string" && [1, PLAN.asks.cells].includes(question.length);
  const answers = isSized ? Array.from(new Set(question)).sort() : [];
  if (isSized && answers.every((answer) => PLAN.asks.letters.includes(answer))) return answers;
  throw new Error(
    `Give as the fourth argument the question that plan.ask wrote: a string of 1 or ${PLAN.asks.cells} ` +
      "of this plan's letters.",
  );
}

// By part, the weight of each response for this record.
function weightsFor(record, question, answers) {
  if (!answers) return cells(record).map((cell, part) => PLAN.parts[part].weights[cell]);
  const [truthful, other] = PLAN.asks.weights;
  const trueAnswer = question[cells(record)[0]];
  return [answers.map((answer) => (answer === trueAnswer ? truthful : other))];
}

// Each draw's period, response and any question. Damage is an error, and never a new draw.
function keptIn(store) {
  const text = store instanceof Map ? store.get(PLAN.key) : store.getItem(PLAN.key);
  if (text === null || text === undefined) return [];
  const isSound = ([period, response, question]) => {
    const answers = answersTo(question);
    const sizes = PLAN.parts.map((part) => (answers ?? part.weights[0]).length);
    const fits = (n, part) => Number.isInteger(n) && n >= 0 && n < sizes[part];
    return typeof period === "string" && response.length === sizes.length && response.every(fits);
  };
  try {
    const kept = JSON.parse(text);
    if (kept.length && kept.every(isSound)) return kept;
  } catch {}
  throw new Error(`${PLAN.key} is damaged in the store. Restore it, or send nothing.`);
}

function draw(weights) {
  const total = weights.reduce((sum, weight) => sum + weight);
  const word = new Uint32Array(1);
  // Numbers past the last full round of the total would favour the first responses.
  do globalThis.crypto.getRandomValues(word);
  while (word[0] >= 2 ** 32 - (2 ** 32 % total));
  let ticket = word[0] % total;
  return weights.findIndex((weight) => (ticket -= weight) < 0);
}

// The number or the category's position, NaN if it is missing, and undefined if it is unreadable.
function read(value, categories) {
  if (value === null || Number.isNaN(value)) return NaN;
  const text = folded(value);
  // The first of these comparisons that matches decides, and it must match one category only.
  const steps = [[exact(value), exact], [text || undefined, folded], [number(value), exact], [number(value), number]];
  for (const [key, form] of steps.filter(([key]) => key !== undefined)) {
    const found = (categories ?? []).flatMap((category, at) => (form(category) === key ? [at] : []));
    if (found.length) return found.length === 1 ? found[0] : undefined;
  }
  if (text === "" || text === "NAN") return NaN;
  return categories === null ? number(value) : undefined;
}

function exact(value) {
  return typeof value === "string" ? value : number(value);
}

// Text without its letter case, its Unicode form and the spaces around it.
function folded(value) {
  if (typeof value !== "string") return undefined;
  const pieces = value.normalize("NFKC").replace(SPACES, "").split("\u0131"); // A dotless i stays.
  return pieces.map((piece) => piece.toLowerCase().toUpperCase()).join("\u0131");
}

function number(value) {
  if (["number", "bigint", "boolean"].includes(typeof value)) return Number(value);
  const text = folded(value) ?? "";
  if (NUMBER.test(text) && !RAISED_OR_LOWERED.test(value)) return Number(text);
  return text === "TRUE" ? 1 : text === "FALSE" ? 0 : undefined;
}

// `among` holds positions in the column's categories.
const PLAN = JSON.parse("null");
