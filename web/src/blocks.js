// Splits Markdown into blocks. Any text is valid, also one that stops halfway.

/**
 * @typedef {{kind: "paragraph", text: string}
 *   | {kind: "heading", level: number, text: string}
 *   | {kind: "code", language: string, text: string}
 *   | {kind: "rule"}
 *   | {kind: "quote", blocks: Block[]}
 *   | {kind: "list", start: number | undefined, items: Block[][]}
 *   | {kind: "table", alignments: string[], head: string[], rows: string[][]}} Block
 *
 * @typedef {(lines: string[], start: number, depth: number) => [Block, number] | undefined} Reader
 * Gives the block that begins at a line, if it is of this reader's kind, and the line after it.
 */

/** Deeper quotes and lists stay text. */
export const DEEPEST = 16;

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})(?: |$)/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])(?: {1,4}(?! )| |$)/;
const FORMULA_ENDS = new Map([["$$", "$$"], ["\\[", "\\]"]]);

/** @param {string} text */
export function parseBlocks(text) {
  return parse(text.split(/\r\n|[\n\r\u2028\u2029]/), 0);
}

/**
 * @param {string[]} lines
 * @param {number} depth
 */
function parse(lines, depth) {
  /** @type {Block[]} */
  const blocks = [];
  for (let at = 0; at < lines.length; ) {
    if (isBlank(lines[at])) {
      at += 1;
      continue;
    }
    let found;
    for (const reader of READERS) found ??= reader(lines, at, depth);
    const [block, next] = found ?? paragraph(lines, at);
    blocks.push(block);
    at = next;
  }
  return blocks;
}

const isBlank = (/** @type {string} */ line) => line.trim() === "";
const isRule = (/** @type {string} */ line) => /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));
const indentOf = (/** @type {string} */ line) => (line.startsWith("\t") ? 4 : line.search(/[^ ]|$/));

/**
 * @param {string} line
 * @param {number} width
 */
function outdent(line, width) {
  return line.slice(width > 0 && line.startsWith("\t") ? 1 : Math.min(width, indentOf(line)));
}

/**
 * The first line from `start` on that fails the test.
 * @param {string[]} lines
 * @param {number} start
 * @param {(line: string, at: number) => boolean} test
 */
function skip(lines, start, test) {
  let at = start;
  while (at < lines.length && test(lines[at], at)) at += 1;
  return at;
}

/** @param {string} line */
function opensBlock(line) {
  const marked = [FENCE, HEADING, QUOTE, ITEM].some((opening) => opening.test(line));
  return marked || isRule(line) || FORMULA_ENDS.has(line.trim());
}

/** @type {Reader} */
function fence(lines, start) {
  const [opening, indent, marks] = FENCE.exec(lines[start]) ?? [];
  if (!opening) return undefined;
  const closes = (/** @type {string} */ line) => line.startsWith(marks) && /^(?:`+|~+)$/.test(line);
  const end = skip(lines, start + 1, (line) => !closes(line.trim()) || indentOf(line) > indent.length + 3);
  const text = lines.slice(start + 1, end).map((line) => outdent(line, indent.length)).join("\n");
  return [{ kind: "code", language: lines[start].slice(opening.length).trim().split(" ")[0], text }, end + 1];
}

/**
 * A displayed formula is shown as its source, which Markdown would mangle.
 * @type {Reader}
 */
function formula(lines, start) {
  const closing = FORMULA_ENDS.get(lines[start].trim());
  if (!closing) return undefined;
  const end = skip(lines, start + 1, (line) => line.trim() !== closing);
  return [{ kind: "code", language: "latex", text: lines.slice(start + 1, end).join("\n") }, end + 1];
}

/**
 * Not in a list, where models indent plain text as they please.
 * @type {Reader}
 */
function indentedCode(lines, start, depth) {
  if (depth > 0 || indentOf(lines[start]) < 4) return undefined;
  const end = skip(lines, start, (line) => isBlank(line) || indentOf(line) >= 4);
  const text = lines.slice(start, end).map((line) => outdent(line, 4)).join("\n");
  return [{ kind: "code", language: "", text: text.trimEnd() }, end];
}

/** @type {Reader} */
function heading(lines, start) {
  const [opening, marks] = HEADING.exec(lines[start]) ?? [];
  if (!opening) return undefined;
  const text = lines[start].slice(opening.length).trim().replace(/ #{1,6}$/, "");
  return [{ kind: "heading", level: marks.length, text }, start + 1];
}

/** @type {Reader} */
function rule(lines, start) {
  return isRule(lines[start]) ? [{ kind: "rule" }, start + 1] : undefined;
}

/** @type {Reader} */
function quote(lines, start, depth) {
  if (depth >= DEEPEST || !QUOTE.test(lines[start])) return undefined;
  const end = skip(lines, start, (line) => QUOTE.test(line));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return [{ kind: "quote", blocks: parse(inner, depth + 1) }, end];
}

/** @type {Reader} */
function list(lines, start, depth) {
  const first = ITEM.exec(lines[start]);
  if (!first || depth >= DEEPEST) return undefined;
  const items = [];
  let at = start;
  while (at < lines.length && !isRule(lines[at])) {
    const [opening, indent, marker] = ITEM.exec(lines[at]) ?? [];
    if (!opening || marker.at(-1) !== first[2].at(-1)) break;
    // Two spaces are enough to nest, even under a number.
    const belongs = (/** @type {string} */ line, /** @type {number} */ index) =>
      isBlank(line) || indentOf(line) >= indent.length + 2 || (!isBlank(lines[index - 1]) && !opensBlock(line));
    const end = skip(lines, at + 1, belongs);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line, opening.length));
    items.push(parse([lines[at].slice(opening.length), ...rest], depth + 1));
    at = end;
  }
  return [{ kind: "list", start: first[2].length > 1 ? parseInt(first[2], 10) : undefined, items }, at];
}

/** @param {string} line */
function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|").replace(/<br ?\/?>/g, "\n"));
}

/**
 * @param {string[]} lines
 * @param {number} start
 */
function opensTable(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return false;
  const rules = cells(lines[start + 1]);
  return rules.every((cell) => /^:?-+:?$/.test(cell)) && rules.length === cells(lines[start]).length;
}

/**
 * Short rows are not filled up, and long ones not cut.
 * @type {Reader}
 */
function table(lines, start) {
  if (!opensTable(lines, start)) return undefined;
  const end = skip(lines, start + 2, (line) => line.includes("|"));
  const [head, rules, ...rows] = lines.slice(start, end).map(cells);
  const alignments = rules.map((cell) => (cell.endsWith(":") ? (cell.startsWith(":") ? "center" : "right") : ""));
  return [{ kind: "table", alignments, head, rows }, end];
}

/**
 * @param {string[]} lines
 * @param {number} start
 * @returns {[Block, number]}
 */
function paragraph(lines, start) {
  const underlines = (/** @type {string} */ line) => /^={3,}$/.test(line.trim());
  const goesOn = (/** @type {string} */ line, /** @type {number} */ at) =>
    !isBlank(line) && !opensBlock(line) && !opensTable(lines, at) && !underlines(line);
  const end = skip(lines, start + 1, goesOn);
  const text = lines.slice(start, end).map((line) => line.trim()).join("\n");
  if (underlines(lines[end] ?? "")) return [{ kind: "heading", level: 1, text }, end + 1];
  return [{ kind: "paragraph", text }, end];
}

const READERS = [fence, formula, indentedCode, heading, rule, quote, list, table];
