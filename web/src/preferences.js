// The user's settings and API key, kept the same in all tabs.

import { ofTab, parse, shared, watchStorage } from "./storage.js";

const PREFERENCES = "preferences";
const KEY = "key";
const DEFAULTS = { system: "", temperature: "", maxTokens: "", theme: "", effort: "", model: "" };

/** @type {Partial<typeof DEFAULTS>} Changes for which storage had no room. */
let unsaved = {};
const readPreferences = () => ({ ...DEFAULTS, ...parse(shared.read(PREFERENCES)), ...unsaved });
const readKey = () => ofTab.read(KEY) ?? shared.read(KEY) ?? "";

/** @type {typeof DEFAULTS} */
export let preferences = readPreferences();
export let apiKey = readKey();

/** Sends `change` when another tab changes `preferences`, and `key` when it changes `apiKey`. */
export const preferenceEvents = new EventTarget();

/**
 * Says whether they were saved.
 * @param {Partial<typeof DEFAULTS>} changes
 */
export function prefer(changes) {
  Object.assign(unsaved, changes);
  preferences = readPreferences();
  const saved = shared.write(PREFERENCES, JSON.stringify(preferences));
  if (saved) unsaved = {};
  return saved;
}

/**
 * @param {string} key Empty to forget it.
 * @param {boolean} remember Whether it outlasts the tab.
 */
export function setApiKey(key, remember) {
  apiKey = key;
  for (const area of [ofTab, shared]) area.remove(KEY);
  if (key) (remember ? shared : ofTab).write(KEY, key);
}

watchStorage((name) => {
  if ((name ?? PREFERENCES) === PREFERENCES) {
    preferences = readPreferences();
    preferenceEvents.dispatchEvent(new Event("change"));
  }
  if ((name ?? KEY) === KEY && apiKey !== readKey()) {
    apiKey = readKey();
    preferenceEvents.dispatchEvent(new Event("key"));
  }
});
