// Turns Markdown into elements.

import { parseBlocks } from "./blocks.js";
import { copyButton, el } from "./dom.js";
import { highlight } from "./highlight.js";
import { parseInline } from "./inline.js";

/** @import {Block} from "./blocks.js" */
/** @import {Inline} from "./inline.js" */

/** The page itself has the first two levels. */
const HEADINGS = /** @type {const} */ (["h3", "h3", "h4", "h5", "h6", "h6"]);

/** A text that grows. Blocks that have not changed keep their elements, and so their selection and scrolling. */
export class MarkdownView {
  element = el("div", { className: "markdown" });
  #text = "";
  /** @type {string[]} */
  #shown = [];

  /** @param {string} text */
  show(text) {
    if (text === this.#text) return;
    const blocks = parseBlocks(text);
    const keys = blocks.map((block) => JSON.stringify(block));
    const changed = keys.findIndex((key, index) => key !== this.#shown[index]);
    const kept = changed < 0 ? keys.length : changed;
    for (let count = this.#shown.length; count > kept; count -= 1) this.element.lastChild?.remove();
    for (const block of blocks.slice(kept)) this.element.append(renderBlock(block));
    [this.#text, this.#shown] = [text, keys];
  }
}

/**
 * @param {Block} block
 * @returns {HTMLElement}
 */
function renderBlock(block) {
  switch (block.kind) {
    case "paragraph":
      return el("p", { dir: "auto" }, renderText(block.text));
    case "heading":
      return el(HEADINGS[block.level - 1], { dir: "auto" }, renderText(block.text));
    case "rule":
      return el("hr");
    case "quote":
      return el("blockquote", {}, block.blocks.map(renderBlock));
    case "list": {
      const items = block.items.map((item) => el("li", {}, item.map(renderBlock)));
      return block.start === undefined ? el("ul", {}, items) : el("ol", { start: block.start }, items);
    }
    case "code": {
      const pieces = highlight(block.text, block.language);
      const code = pieces.map(({ kind, text }) => (kind ? el("span", { className: kind }, text) : text));
      const caption = el("figcaption", {}, [el("span", {}, block.language), copyButton(() => block.text)]);
      return el("figure", {}, [caption, el("pre", { tabIndex: 0 }, el("code", {}, code))]);
    }
    case "table": {
      const row = (/** @type {"th" | "td"} */ tag, /** @type {string[]} */ cells) =>
        el("tr", {}, cells.map((cell, at) => el(tag, { className: block.alignments[at] ?? "" }, renderText(cell))));
      const body = el("tbody", {}, block.rows.map((cells) => row("td", cells)));
      return el("div", { className: "sideways" }, el("table", {}, [el("thead", {}, row("th", block.head)), body]));
    }
  }
}

/** @param {string} text */
function renderText(text) {
  return parseInline(text).map((part) => renderInline(part, false));
}

/**
 * @param {Inline} part
 * @param {boolean} inLink
 * @returns {HTMLElement | string}
 */
function renderInline(part, inLink) {
  if (typeof part === "string") return part;
  const children = part.children.map((child) => renderInline(child, inLink || part.kind === "link"));
  if (part.kind !== "link") return el(part.kind, {}, children);
  if (inLink) return el("span", {}, children);
  return el("a", { href: part.href, title: part.href, target: "_blank", rel: "noopener noreferrer" }, children);
}
