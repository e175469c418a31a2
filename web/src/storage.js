// What the browser keeps: chats, preferences and the API key. The page works without any of it.

/** It is part of each name, so entries of another version are left as they are. */
const PREFIX = "cuesta.1.";
const CHAT = `${PREFIX}chat.`;
const PREFERENCES = `${PREFIX}preferences`;
const KEY = `${PREFIX}key`;

/**
 * @typedef {object} Timings
 * @property {number} cache_n
 * @property {number} prompt_n
 * @property {number} predicted_n
 * @property {number} predicted_per_second
 *
 * @typedef {object} Message
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {string[]} [pictures] Of a question: ids in the store of pictures.
 * @property {string} [reasoning]
 * @property {string} [model] Of an answer, if the server had several.
 * @property {"stop" | "length" | "stopped" | "failed"} [ending] Of an answer.
 * @property {string} [error]
 * @property {Timings} [timings]
 *
 * @typedef {{id: string, updated: number, messages: Message[]}} Chat
 * @typedef {Record<"system" | "temperature" | "maxTokens" | "theme" | "effort" | "model", string>} Preferences
 */

/**
 * Storage throws when it is full or switched off, and parsing does when an entry is damaged.
 * @template T
 * @param {() => T} action
 */
function attempt(action) {
  try {
    return action();
  } catch (error) {
    console.warn("the browser's storage failed:", error);
    return undefined;
  }
}

/** @param {string} name */
function read(name) {
  return attempt(() => JSON.parse(localStorage.getItem(name) ?? "null"));
}

/**
 * @param {string} name
 * @param {unknown} value
 */
function write(name, value) {
  return attempt(() => (localStorage.setItem(name, JSON.stringify(value)), true)) ?? false;
}

/**
 * @param {any} chat
 * @returns {chat is Chat}
 */
function isChat(chat) {
  const isMessage = (/** @type {any} */ message) =>
    typeof message?.content === "string" && Array.isArray(message.pictures ?? []);
  return typeof chat?.id === "string" && Array.isArray(chat.messages) && chat.messages.every(isMessage);
}

/** Each chat has an entry of its own, so that two tabs overwrite nothing of each other's chats. */
export function loadChats() {
  const names = attempt(() => Object.keys(localStorage)) ?? [];
  return names.filter((name) => name.startsWith(CHAT)).map(read).filter(isChat);
}

/**
 * Says whether it was saved.
 * @param {Chat} chat
 */
export function saveChat(chat) {
  return write(CHAT + chat.id, chat);
}

/** @param {Chat} chat */
export function deleteChat(chat) {
  attempt(() => localStorage.removeItem(CHAT + chat.id));
}

/** @param {(id: string, chat: Chat | undefined) => void} listener Told of a chat that another tab saved or deleted. */
export function watchChats(listener) {
  addEventListener("storage", ({ key }) => {
    if (!key?.startsWith(CHAT)) return;
    const chat = read(key);
    listener(key.slice(CHAT.length), isChat(chat) ? chat : undefined);
  });
}

/** @type {Preferences} */
export const preferences = { system: "", temperature: "", maxTokens: "", theme: "", effort: "", model: "" };
Object.assign(preferences, read(PREFERENCES));

/** @param {Partial<Preferences>} changes */
export function prefer(changes) {
  Object.assign(preferences, changes);
  write(PREFERENCES, { ...read(PREFERENCES), ...changes });
}

export let apiKey = attempt(() => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY)) ?? "";

/**
 * @param {string} key Empty to forget it.
 * @param {boolean} remember Whether it outlasts the tab.
 */
export function setApiKey(key, remember) {
  apiKey = key;
  attempt(() => {
    for (const storage of [sessionStorage, localStorage]) storage.removeItem(KEY);
    if (key) (remember ? localStorage : sessionStorage).setItem(KEY, key);
  });
}
