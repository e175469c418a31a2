// The browser's storage, as named texts. The page works without it.

/** It is part of each name, so entries of another version are left as they are. */
const PREFIX = "cuesta.1.";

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

/** @param {"localStorage" | "sessionStorage"} kind */
function area(kind) {
  return {
    /** @param {string} name */
    read: (name) => attempt(() => window[kind].getItem(PREFIX + name)) ?? undefined,
    /** @type {(name: string, text: string) => boolean} Says whether it was written. */
    write: (name, text) => attempt(() => (window[kind].setItem(PREFIX + name, text), true)) ?? false,
    /** @param {string} name */
    remove: (name) => attempt(() => window[kind].removeItem(PREFIX + name)),
    /** @param {string} start Of the names to list, which are given without it. */
    list: (start) => (attempt(() => Object.keys(window[kind])) ?? [])
      .filter((key) => key.startsWith(PREFIX + start))
      .map((key) => key.slice(PREFIX.length + start.length)),
  };
}

/** What all tabs see. */
export const shared = area("localStorage");
/** What one tab keeps over a reload. */
export const ofTab = area("sessionStorage");

/** @param {string | undefined} text */
export function parse(text) {
  return attempt(() => JSON.parse(text ?? "null"));
}

/** @param {(name: string | undefined) => void} listener Told which entry another tab changed, or that any may have. */
export function watchStorage(listener) {
  addEventListener("storage", ({ key }) => {
    if (key === null || key.startsWith(PREFIX)) listener(key?.slice(PREFIX.length));
  });
  // A page that the Back button revives has missed the events.
  addEventListener("pageshow", ({ persisted }) => persisted && listener(undefined));
}

/** It begins with the time. A page served over plain HTTP has no `randomUUID`. */
export function newId() {
  return [Date.now(), ...crypto.getRandomValues(new Uint32Array(1))].join("-");
}
