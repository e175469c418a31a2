// The Chat view: the list of chats, and the open one.

import { answer, efforts, runs } from "./answer.js";
import { startComposer } from "./composer.js";
import { el, find, isTouchScreen, setText } from "./dom.js";
import { AnswerView, QuestionView } from "./message.js";
import { deleteOtherPictures, savePicture } from "./picture-store.js";
import { model, serverEvents } from "./server.js";
import { deleteChat, loadChats, prefer, preferences, saveChat, watchChats } from "./storage.js";

/** @import {Chat, Message} from "./storage.js" */

const TITLE_CHARACTERS = 80;
/** Within this many pixels of the end, the view follows a growing answer. */
const FOLLOW_PIXELS = 32;

const scroller = find("#scroller", HTMLElement);
const prompt = find("#prompt", HTMLTextAreaElement);
const stopButton = find("#stop", HTMLButtonElement);
const effort = find("#effort", HTMLSelectElement);
const historyButton = find("#show-chats", HTMLButtonElement);
const storageWarning = find("#storage-warning", HTMLElement);

const chats = new Map(loadChats().map((chat) => [chat.id, chat]));
/** The tab's history entry remembers it over a reload. */
let current = chats.get(history.state?.chat) ?? newChat([]);
/** @type {(QuestionView | AnswerView)[]} */
const views = [];
let frame = 0;

/**
 * @param {Message[]} messages
 * @returns {Chat}
 */
function newChat(messages) {
  // A page served over plain HTTP has no `randomUUID`.
  return { id: crypto.getRandomValues(new Uint32Array(2)).join("-"), updated: Date.now(), messages };
}

/** @param {Chat} chat */
function titleOf(chat) {
  return chat.messages[0]?.content.trim().slice(0, TITLE_CHARACTERS) || "A picture";
}

/** @param {Chat} chat */
function save(chat) {
  chat.updated = Date.now();
  chats.set(chat.id, chat);
  storageWarning.hidden = saveChat(chat);
}

/**
 * Says whether all were saved.
 * @param {Message} [question]
 */
async function savePictures(question) {
  const saved = await Promise.all((question?.pictures ?? []).map(savePicture));
  return !saved.includes(false);
}

/** Copies of a chat share its pictures, and so may the chats of other tabs. */
function tidyPictures() {
  const messages = () => [...chats.values(), ...loadChats()].flatMap((chat) => chat.messages);
  void deleteOtherPictures(() => new Set(messages().flatMap((message) => message.pictures ?? [])));
}

function showList() {
  const item = (/** @type {Chat} */ chat) => {
    const title = titleOf(chat);
    const ariaCurrent = chat === current ? "true" : null;
    const ariaLabel = `Delete ${title}`;
    return el("li", {}, [
      el("button", { className: "quiet", ariaCurrent, title, dir: "auto", onclick: () => open(chat) }, title),
      el("button", { className: "quiet", ariaLabel, title: "Delete", onclick: () => remove(chat) }, "×"),
    ]);
  };
  find("#chats", HTMLElement).replaceChildren(...[...chats.values()].sort((a, b) => b.updated - a.updated).map(item));
  historyButton.disabled = chats.size === 0;
}

const isAtEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;

/** The end stays in view when a picture takes its width, or the box to write in grows. */
function holdEnd() {
  let held = true;
  const hold = () => held && (scroller.scrollTop = scroller.scrollHeight);
  scroller.addEventListener("scroll", () => (held = isAtEnd()));
  scroller.addEventListener("load", hold, { capture: true });
  new ResizeObserver(hold).observe(scroller);
}

function showMessages() {
  const follows = isAtEnd();
  const changed = views.findIndex((view, index) => view.message !== current.messages[index]);
  if (changed >= 0) views.splice(changed).forEach((view) => view.element.remove());
  for (let index = views.length; index < current.messages.length; index += 1) {
    const message = current.messages[index];
    const edit = (/** @type {Message} */ question) => ask(index, question);
    views.push(message.role === "user" ? new QuestionView(message, edit) : new AnswerView(message, () => ask(index)));
    find("#messages", HTMLElement).append(views[index].element);
  }
  const run = runs.get(current);
  for (const view of views) view.update(run);
  find("#welcome", HTMLElement).hidden = views.length > 0;
  find("#send", HTMLElement).hidden = Boolean(run);
  if (!run && document.activeElement === stopButton) focusPrompt();
  stopButton.hidden = !run;
  if (follows) scroller.scrollTop = scroller.scrollHeight;
}

/** Tokens may come far faster than frames. */
function showSoon() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    showMessages();
  });
}

/** On a phone that would cover half of the chat with the keyboard. */
function focusPrompt() {
  if (!isTouchScreen()) prompt.focus();
}

/** @param {Chat} chat */
function open(chat) {
  current = chat;
  historyButton.ariaExpanded = "false";
  showChat();
}

export function showChat() {
  history.replaceState({ chat: current.id }, "");
  showList();
  showMessages();
  scroller.scrollTop = scroller.scrollHeight;
  focusPrompt();
}

/** @param {Chat} chat */
function remove(chat) {
  if (!confirm(`Delete the chat “${titleOf(chat)}”?`)) return;
  runs.get(chat)?.stopper.abort();
  chats.delete(chat.id);
  deleteChat(chat);
  tidyPictures();
  open(chat === current ? newChat([]) : current);
}

/**
 * Gets an answer after the open chat's first `kept` messages and the question. If that would drop later questions or an
 * answer under way, it goes on in a copy.
 * @param {number} kept
 * @param {Message} [question]
 */
async function ask(kept, question) {
  const messages = current.messages.slice(0, kept).concat(question ?? []);
  const branches = runs.has(current) || current.messages.slice(kept + 1).some(({ role }) => role === "user");
  const chat = branches ? newChat(messages) : Object.assign(current, { messages });
  const announcement = find("#announcement", HTMLElement);
  setText(announcement, "");
  const answered = answer(chat, showSoon);
  save(chat);
  const stored = savePictures(question);
  open(chat);
  const message = await answered;
  if (chats.get(chat.id) === chat) save(chat);
  if (chat === current) setText(announcement, message.error ?? "The answer has ended.");
  showMessages();
  if (!(await stored)) storageWarning.hidden = false;
}

function showEfforts() {
  if (!model) return;
  const choices = [...efforts().keys()];
  effort.replaceChildren(...choices.map((name) => el("option", { selected: name === preferences.effort }, name)));
  find("#effort-label", HTMLElement).hidden = choices.length === 1;
}

/**
 * @param {string} id
 * @param {Chat | undefined} chat
 */
function takeFromOtherTab(id, chat) {
  const known = chats.get(id);
  if (known && runs.has(known)) return;
  if (chat) chats.set(id, chat);
  else chats.delete(id);
  if (id === current.id) current = chat ?? newChat([]);
  showList();
  showMessages();
}

export function startChat() {
  const stop = () => runs.get(current)?.stopper.abort();
  startComposer(() => runs.has(current), (question) => void ask(current.messages.length, question));
  tidyPictures();
  holdEnd();
  stopButton.addEventListener("click", stop);
  find("#chat-view", HTMLElement).addEventListener("keydown", ({ key, isComposing }) => {
    if (key === "Escape" && !isComposing) stop();
  });
  find("#new-chat", HTMLElement).addEventListener("click", () => open(newChat([])));
  historyButton.addEventListener("click", () => {
    historyButton.ariaExpanded = String(historyButton.ariaExpanded !== "true");
  });
  effort.addEventListener("change", () => prefer({ effort: effort.value }));
  serverEvents.addEventListener("change", showEfforts);
  watchChats(takeFromOtherTab);
  // A phone may end a hidden page without another word.
  const saveRunning = () => [...runs.keys()].filter((chat) => chats.has(chat.id)).forEach(save);
  document.addEventListener("visibilitychange", saveRunning);
  addEventListener("pagehide", saveRunning);
}
