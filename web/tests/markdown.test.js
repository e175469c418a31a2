// The Markdown parsers, which need no browser.

import assert from "node:assert/strict";
import { test } from "node:test";

import { DEEPEST, parseBlocks } from "../src/blocks.js";
import { highlight } from "../src/highlight.js";
import { MOST_OPEN, parseInline } from "../src/inline.js";

const spellInline = (parts) =>
  parts.map((part) => (part.kind ? `${part.href ?? part.kind}{${spellInline(part.children)}}` : part)).join("");

function spellBlocks(blocks) {
  const inside = {
    paragraph: ({ text }) => text,
    heading: ({ level, text }) => `h${level}{${text}}`,
    code: ({ language, text }) => `code:${language}{${text}}`,
    rule: () => "rule",
    quote: ({ blocks }) => `quote{${spellBlocks(blocks)}}`,
    list: ({ start, items }) => `list${start ?? ""}{${items.map(spellBlocks).join(", ")}}`,
    table: ({ alignments, head, rows }) => `table{${[alignments, head, ...rows].join(";")}}`,
  };
  return blocks.map((block) => inside[block.kind](block)).join(" + ");
}

test("inline marks", () => {
  for (const [text, expected] of [
    ["*a* **b** ***c*** ~~d~~ _e_", "em{a} strong{b} em{strong{c}} del{d} em{e}"],
    ["**a *b*** and ***c** d*", "strong{a em{b}} and em{strong{c} d}"],
    ["**Note:**text, 这是**重点**。", "strong{Note:}text, 这是strong{重点}。"],
    ["snake_case_name, a*b*c, 2 * 3 * 4, x**2 + y**2, ~5", "snake_case_name, a*b*c, 2 * 3 * 4, x**2 + y**2, ~5"],
    ["`*a*` `` ` `` `open", "code{*a*} code{`} `open"],
    ["\\*a\\* C:\\dir \\(a_1 * b_2\\)", "*a* C:\\dir \\(a_1 * b_2\\)"],
    ["**unfinished [link](https://a.test", "**unfinished [link](https://a.test/{https://a.test}"],
    ['[**a**](https://a.test/x_(y) "title") [1] b[2]', "https://a.test/x_(y){strong{a}} [1] b[2]"],
    ["(see https://a.test/b_c_d).", "(see https://a.test/b_c_d{https://a.test/b_c_d})."],
    ["![a](https://a.test/a.png)", "https://a.test/a.png{a}"],
    ["[a](javascript:b()) [c](/slots) <b>d</b> &amp;", "[a](javascript:b()) [c](/slots) <b>d</b> &amp;"],
  ]) {
    assert.equal(spellInline(parseInline(text)), expected);
  }
});

test("blocks", () => {
  for (const [text, expected] of [
    ["# A #\r\nb\r\nc\r\n\r\n---\n#d\n\nE\n===", "h1{A} + b\nc + rule + #d + h1{E}"],
    ["````md\n```\n# a\n````\nb", "code:md{```\n# a} + b"],
    ["```py\n\tunfinished", "code:py{\tunfinished}"],
    ["```a``` b\n\n    c\n\n$$\n- x\n$$", "```a``` b + code:{c} + code:latex{- x}"],
    ["3. a\n  - b\n\t- c\n\n4. d\nlazy\n\ne", "list3{a + list{b, c}, d\nlazy} + e"],
    ["1. a\n   ```sh\n   b\n\n     c\n   ```\n- d", "list1{a + code:sh{b\n\n  c}} + list{d}"],
    ["> a\n> > b\n> - c", "quote{a + quote{b} + list{c}}"],
    ["a\n| b | c |\n|:-:|--:|\n| d \\| e | f<br>g |\nh", "a + table{center,right;b,c;d | e,f\ng} + h"],
    ["a | b\n- | - | -x", "a | b + list{| - | -x}"],
  ]) {
    assert.equal(spellBlocks(parseBlocks(text)), expected);
  }
});

test("code is coloured by its language", () => {
  const coloured = (...input) => highlight(...input).flatMap(({ kind, text }) => (kind ? `${kind} ${text}` : []));
  assert.deepEqual(coloured("if x1 // 2: '#' # or", "Py"), ["keyword if", "number 2", "string '#'", "comment # or"]);
  assert.deepEqual(coloured("&'a str, &'b // c", "rust"), ["comment // c"]);
  assert.deepEqual(coloured("if 1", "text"), []);
});

const depthOf = (node) => (typeof node === "object" ? 1 + Math.max(0, ...Object.values(node).map(depthOf)) : 0);

test("nesting is bounded", () => {
  for (const opening of ["> ", "- ", "1. > "]) assert.ok(depthOf(parseBlocks(opening.repeat(20_000))) < 4 * DEEPEST);
  for (const [opening, closing] of [["*a ", " a*"], ["***a ", " a***"], ["[", "](https://a.test)"]]) {
    assert.ok(depthOf(parseInline(opening.repeat(5000) + closing.repeat(5000))) < 5 * MOST_OPEN);
  }
});

test("random texts lose no word, and link only to sites", () => {
  const marks = [..."*_`[]()<>|\\#-~!\n\n\t  ", "**", "```\n", "1. ", "- ", "> ", "|-|\n", "](data:a)", "https://a"];
  let state = 1;
  const random = (limit) => (state = (state * 48271) % 0x7fffffff) % limit;
  const words = (value) => JSON.stringify(value, (key, inner) => (key === "href" ? "" : inner)).split("Ω").length;
  for (let round = 0; round < 3000; round += 1) {
    const text = Array.from({ length: 30 }, () => (random(4) ? marks[random(marks.length)] : " Ω ")).join("");
    const inline = parseInline(text);
    assert.equal(words(inline), words(text), text);
    assert.doesNotMatch(JSON.stringify(inline), /"href":"(?!https:)/);
    // All but the first word after a fence is dropped.
    if (!/```|~~~/.test(text)) assert.equal(words(parseBlocks(text)), words(text), text);
    assert.equal(highlight(text, "sh").map((piece) => piece.text).join(""), text);
  }
});
