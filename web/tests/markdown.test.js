// Markdown and formulas, as the page shows them in Chromium.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";

import { highlight } from "../src/highlight.js";
import { launchBrowser, openPage, startStandIn } from "./harness.js";

let browser, server;
before(async () => ([browser, server] = await Promise.all([launchBrowser(), startStandIn({ answers: [] })])));
after(() => Promise.all([browser?.close(), server?.stop()]));

/** Gives the page `show(text, view)`, which returns the view's element. */
async function openViewer(t) {
  const page = await openPage(t, browser, server.address);
  await page.evaluate(async () => {
    const { MarkdownView } = await import("/page/markdown.js");
    window.MarkdownView = MarkdownView;
    window.show = (text, view = new MarkdownView()) => {
      view.show(text);
      document.querySelector("#messages").replaceChildren(view.element);
      return view.element;
    };
  });
  return page;
}

/** Checks pairs of a text and its elements, spelt as `tag{content}`. */
async function assertShown(t, cases) {
  const spelt = await (await openViewer(t)).evaluate((texts) => {
    const inside = (node) => [...node.childNodes].map(spell).join("");
    const spell = (node) => {
      if (node instanceof Text) return node.data;
      if (node.matches(".formula")) return `${node.matches(".displayed") ? "MATH" : "math"}{${node.textContent}}`;
      const part = (selector) => node.querySelector(selector).textContent;
      if (node.matches("figure")) return `code:${part("span")}{${part("code")}}`;
      if (node.matches("p:not(:last-child)")) return `${inside(node)}¶`;
      if (node.matches("p, div, thead, tbody")) return inside(node);
      return `${node.href ?? node.localName}${node.start ?? node.className}{${inside(node)}}`;
    };
    // Without the invisible operators of MathML.
    return texts.map((text) => inside(window.show(text)).replace(/[\u2061-\u2064]/g, ""));
  }, cases.map(([text]) => text));
  assert.deepEqual(spelt, cases.map(([text, expected]) => expected ?? text));
}

test("inline marks", (t) => assertShown(t, [
  ["*a* **b** ***c*** ~~d~~ _e_", "em{a} strong{b} em{strong{c}} s{d} em{e}"],
  ["**a *b*** and ***c** d*", "strong{a em{b}} and em{strong{c} d}"],
  ["这是**重点。**然后", "这是strong{重点。}然后"],
  ["snake_case_name, a*b*c, 2 * 3 * 4, x**2 + y**2, ~5, main.rs"],
  ["`*a*` `` ` `` `open", "code{*a*} code{`} `open"],
  ["\\*a\\* C:\\dir", "*a* C:\\dir"],
  ['[**a**](https://a.test/x_(y) "title") [1] b[2]', "https://a.test/x_(y){strong{a}} [1] b[2]"],
  ["(see https://a.test/b_c_d).", "(see https://a.test/b_c_d{https://a.test/b_c_d})."],
  ["![a](https://a.test/a.png) [![b](https://b.test)](https://c.test)", "https://a.test/a.png{a} https://c.test/{b}"],
  ["[a](javascript:b()) [c](/slots) <b>d</b> &amp;"],
  ["[1]: notes"],
]));

test("blocks", (t) => assertShown(t, [
  ["# A #\r\nb\r\nc\r\n\r\n---\n#d\n\nE\n===", "h3{A}b\nc¶hr{}#d¶h3{E}"],
  ["````md\n```\n# a\n````\nb", "code:md{```\n# a}b"],
  ["```py a.py\n\tunfinished", "code:py a.py{\tunfinished}"],
  ["3. a\n   - b\n\n4. d\nlazy\n\ne", "ol3{li{a¶ul{li{b}}}li{d\nlazy}}e"],
  ["> a\n> > b\n> - c", "blockquote{a¶blockquote{b}ul{li{c}}}"],
  ["| b | c |\n|:-:|--:|\n| d \\| e | f<br>g |", "table{tr{thcenter{b}thright{c}}tr{tdcenter{d | e}tdright{f\ng}}}"],
  ["| a |\n|-|\n| b | surplus |"],
]));

test("formulas keep every character", (t) => assertShown(t, [
  ["$x^* + y^*$ and $\\{1, 2\\}$", "math{x∗+y∗} and math{{1,2}}"],
  ["\\(a_1 * b_2\\), $ c $, $50% + 1$, the $n$th", "math{a1∗b2}, math{c}, math{50%+1}, the math{n}th"],
  ["a\n$$\nx\n=\n- y\n$$\nb", "a¶MATH{x=−y}b"],
  ["> \\[\n> x\n> \\]", "blockquote{MATH{x}}"],
  ["1. a\n   $$\n   + x\n   $$", "ol1{li{a¶MATH{+x}}}"],
  ["$$x$$ and \\[y\\] are\n\nnot all", "MATH{x} and MATH{y} are¶not all"],
  ["$5 or $6, then $7-$8"],
  ["5 $ or 6 $"],
  ["$ 5 or $ 6"],
  ["$HOME/$USER"],
  ["$a and `b$`", "$a and code{b$}"],
  ["$\\unknown{*a*}$", "code{$\\unknown{*a*}$}"],
  ["$$\\begin{alignat}{99999999}a\\end{alignat}$$", "code{$$\\begin{alignat}{99999999}a\\end{alignat}$$}"],
  ["$\\begin{alignedat}{2}a&b\\end{alignedat}$", "math{ab}"],
  ["$\\def\\a{b}\\a$", "code{$\\def\\a{b}\\a$}"],
]));

test("a formula is laid out, and can neither link, load nor name anything", async (t) => {
  const page = await openViewer(t);
  const formulas = String.raw`\frac{a}{b}
    \href{https://a.test}{a}
    \includegraphics{https://a.test/a.png}
    \style{position:fixed}{a}
    \id{send}{a}
    a \tag{1} \label{send} \eqref{send}
    \color{url(https://a.test)} \cancelto{0}{a'}
    \cancelto{0}{a'} \mathscr{A} \text{<img src=a>}`.split("\n");
  await page.evaluate((text) => void window.show(text), formulas.map((formula) => `$$${formula}$$`).join("\n\n"));
  const [above, below] = await Promise.all((await page.locator("mfrac > mi").all()).map((part) => part.boundingBox()));
  assert.ok(above.y + above.height <= below.y);
  assert.equal(await page.locator(".markdown :is(a, img, [id], [href], [style*=fixed], [style*=url])").count(), 0);
});

test("deep nesting is bounded, and loses no word", async (t) => {
  const pairs = [["> ", ""], ["- ", ""], ["*a ", " a*"], ["[", "](https://a.test)"]];
  const texts = pairs.map(([opening, closing]) => `${opening.repeat(2000)}Ω${closing.repeat(2000)}`);
  const shown = await (await openViewer(t)).evaluate((texts) => {
    const depthOf = (element) => 1 + Math.max(0, ...[...element.children].map(depthOf));
    return texts.map((text) => window.show(text)).map((view) => depthOf(view) < 100 && view.textContent.includes("Ω"));
  }, texts);
  assert.deepEqual(shown, texts.map(() => true));
});

test("random texts lose no word, link only to sites, and look the same however they grew", async (t) => {
  const marks = [..."*_`[]()<>|\\#-~!$\n\n\t  ", "**", "$$", "```\n", "1. ", "- ", "> ", "|-|\n", "](data:a)"];
  marks.push("https://a");
  let state = 1;
  const random = (limit) => (state = (state * 48271) % 0x7fffffff) % limit;
  const piece = () => (random(4) ? marks[random(marks.length)] : " Ω ");
  const texts = Array.from({ length: 1000 }, () => Array.from({ length: 30 }, piece).join(""));
  const faulty = await (await openViewer(t)).evaluate((texts) => texts.filter((text) => {
    const [whole, grown] = [window.show(text), new window.MarkdownView()];
    for (let end = text.length % 7; end <= text.length; end += 7) grown.show(text.slice(0, end));
    const linksElsewhere = [...whole.querySelectorAll("a")].some((link) => !link.href.startsWith("https://a"));
    const losesWords = whole.textContent.split("Ω").length !== text.split("Ω").length;
    return linksElsewhere || losesWords || !whole.isEqualNode(grown.element);
  }), texts);
  assert.deepEqual(faulty, []);
  for (const text of texts) assert.equal(highlight(text, "sh").map((piece) => piece.text).join(""), text);
});

test("code is coloured by its language", () => {
  const coloured = (...input) => highlight(...input).flatMap(({ kind, text }) => (kind ? `${kind} ${text}` : []));
  assert.deepEqual(coloured("if x1 // 2: '#' # or", "Py"), ["keyword if", "number 2", "string '#'", "comment # or"]);
  assert.deepEqual(coloured("&'a str, &'b // c", "rust"), ["comment // c"]);
  assert.deepEqual(coloured("if 1", "text"), []);
});
