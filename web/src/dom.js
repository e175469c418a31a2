// Builds elements. A string always becomes a text node, so nothing here can be read as markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {NoInfer<Partial<HTMLElementTagNameMap[Tag]>>} [properties]
 * @param {Child | Child[]} [children] Those that are false, null, undefined or empty are left out.
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function el(tag, properties = {}, children = []) {
  const element = Object.assign(document.createElement(tag), properties);
  // One at a time, as a call takes only so many arguments.
  for (const child of [children].flat()) if (child) element.append(child);
  return element;
}

/**
 * An element of index.html.
 * @template {Element} Kind
 * @param {string} selector
 * @param {new () => Kind} kind
 */
export function find(selector, kind) {
  const element = document.querySelector(selector);
  if (!(element instanceof kind)) throw new Error(`the page has no ${kind.name} at ${selector}`);
  return element;
}

/**
 * Leaves an equal text alone, which keeps a selection in it and spares a screen reader.
 * @param {Element} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Makes `parent` hold `children`, and keeps each present child that looks the same.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function patch(parent, children) {
  children.forEach((child, index) => {
    const present = parent.children[index];
    if (!present) parent.append(child);
    else if (!present.isEqualNode(child)) present.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild?.remove();
}

/**
 * As `patch`, but an element with the same tag and attributes is kept, and its content is patched in turn. It keeps its
 * listeners too, so they must not depend on its content.
 * @param {Node} parent
 * @param {Node[]} children
 */
export function patchInPlace(parent, children) {
  const presents = [...parent.childNodes];
  children.forEach((child, index) => {
    const present = presents[index];
    if (!present) {
      parent.appendChild(child);
    } else if (present === child || present.isEqualNode(child)) {
      return;
    } else if (present instanceof Text && child instanceof Text && child.data.startsWith(present.data)) {
      present.appendData(child.data.slice(present.length));
    } else if (present instanceof Element && present.cloneNode().isEqualNode(child.cloneNode())) {
      // A button says by its label what a press did.
      if (!(present instanceof HTMLButtonElement)) patchInPlace(present, [...child.childNodes]);
    } else {
      present.replaceWith(child);
    }
  });
  for (const surplus of presents.slice(children.length)) surplus.remove();
}

/**
 * @param {string} label
 * @param {() => void} onclick
 */
export function quietButton(label, onclick) {
  return el("button", { type: "button", className: "quiet", onclick }, label);
}

const COPIED_MS = 1500;

/**
 * @param {() => string} text
 * @returns {HTMLButtonElement}
 */
export function copyButton(text) {
  const button = quietButton("Copy", async () => {
    const copied = await copy(text());
    button.focus();
    button.textContent = copied ? "Copied" : "Could not copy";
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  });
  return button;
}

/** @param {string} text */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page served over plain HTTP to another machine has no clipboard object.
    const holder = el("textarea", { className: "unseen", value: text });
    document.body.append(holder);
    holder.select();
    const copied = document.execCommand("copy");
    holder.remove();
    return copied;
  }
}

/**
 * Lets a text box grow with its text. Enter submits its form, unless Shift is held or the keyboard is on a screen.
 * @param {HTMLTextAreaElement} box
 */
export function makeMessageBox(box) {
  box.addEventListener("input", () => fitToText(box));
  box.addEventListener("keydown", (event) => {
    // Safari ends a composition before it reports the Enter that ended it, and marks that with this code.
    const composing = event.isComposing || event.keyCode === 229;
    if (event.key === "Enter" && !event.shiftKey && !composing && !isTouchScreen()) {
      event.preventDefault();
      box.form?.requestSubmit();
    }
  });
}

/** @param {HTMLTextAreaElement} box */
export function fitToText(box) {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

export function isTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}
