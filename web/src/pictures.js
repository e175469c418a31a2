// Pictures on the screen: in a message, and in the tray of one that is being written.

import { el, setText } from "./dom.js";
import { keepPicture, loadPicture } from "./picture-store.js";

/** What the server decodes. None of them can hold a script. */
export const PICTURE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MOST_MIB = 32;

/** @param {string} id */
export function thumbnail(id) {
  const image = el("img", { alt: "Attached picture", className: "picture" });
  const showLoss = () => image.replaceWith(el("span", { className: "picture note" }, "No longer stored"));
  void loadPicture(id).then((picture) => {
    if (!picture) return showLoss();
    const url = URL.createObjectURL(picture);
    image.src = url;
    return image.decode().catch(showLoss).finally(() => URL.revokeObjectURL(url));
  });
  return image;
}

/**
 * The picture, or a sentence on why the file is none.
 * @param {File} file
 */
async function check(file) {
  if (!PICTURE_TYPES.includes(file.type)) return `${file.name} is not a PNG, JPEG, WebP or GIF picture.`;
  if (file.size > MOST_MIB << 20) return `${file.name} is over the limit of ${MOST_MIB} MiB.`;
  try {
    // A copy, as a file that changes on disk can no longer be read.
    const picture = new Blob([await file.arrayBuffer()], { type: file.type });
    (await createImageBitmap(picture)).close();
    return picture;
  } catch {
    return `${file.name} is damaged, or cannot be read.`;
  }
}

export class Tray {
  #list = el("ul", { ariaLabel: "Attached pictures" });
  #problem = el("p", { className: "problem", role: "status" });
  element = el("div", { className: "tray" }, [this.#list, this.#problem]);
  /** @type {string[]} */
  ids = [];

  /**
   * @param {HTMLElement} box Gets the focus when a picture is removed.
   * @param {string[]} ids
   * @param {() => void} onChange
   */
  constructor(box, ids, onChange) {
    this.box = box;
    this.onChange = onChange;
    ids.forEach((id) => this.#show(id));
  }

  /** @param {File[]} files */
  async add(files) {
    const problems = [];
    for (const file of files) {
      const picture = await check(file);
      if (picture instanceof Blob) this.#show(await keepPicture(picture));
      else problems.push(picture);
      this.onChange();
    }
    this.say(problems.join(" "));
  }

  /** @param {string} problem */
  say(problem) {
    setText(this.#problem, problem);
  }

  /** Empties it, and gives what it held. */
  take() {
    this.#list.replaceChildren();
    this.say("");
    return this.ids.splice(0);
  }

  /** @param {string} id */
  #show(id) {
    const remove = el("button", { type: "button", ariaLabel: "Remove picture", title: "Remove" }, "×");
    const item = el("li", {}, [thumbnail(id), remove]);
    remove.addEventListener("click", () => {
      this.ids.splice(this.ids.indexOf(id), 1);
      item.remove();
      this.onChange();
      this.box.focus();
    });
    this.ids.push(id);
    this.#list.append(item);
  }
}
