// Keeps the chats' pictures, for which local storage is too small. A message holds only their ids.

const DATABASE = "cuesta.1";
const STORE = "pictures";
const DEADLINE_MS = 10_000;

/** @type {Map<string, Blob>} Those attached in this tab, which work even if the browser stores nothing. */
const attached = new Map();
/** @type {Promise<IDBDatabase> | undefined} */
let database;

/**
 * @template T
 * @param {IDBRequest<T>} request
 * @returns {Promise<T>}
 */
function outcome(request) {
  return new Promise((resolve, reject) => {
    const { transaction } = request;
    // A write can still fail after its request has succeeded.
    if (transaction) transaction.oncomplete = () => resolve(request.result);
    else request.onsuccess = () => resolve(request.result);
    transaction?.addEventListener("abort", () => reject(transaction.error));
    request.onerror = () => reject(request.error);
    setTimeout(() => reject(new Error("it did not answer")), DEADLINE_MS);
  });
}

function open() {
  const request = indexedDB.open(DATABASE);
  request.onupgradeneeded = () => request.result.createObjectStore(STORE);
  return outcome(request);
}

/**
 * Gives `undefined` if the storage is full or switched off.
 * @template T
 * @param {(store: IDBObjectStore) => IDBRequest<T>} action
 */
async function attempt(action) {
  try {
    database ??= open();
    return await outcome(action((await database).transaction(STORE, "readwrite").objectStore(STORE)));
  } catch (error) {
    console.warn("the browser's storage failed:", error);
    return undefined;
  }
}

/**
 * Gives its id.
 * @param {Blob} picture
 */
export function holdPicture(picture) {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  attached.set(id, picture);
  return id;
}

/**
 * Says whether it was saved.
 * @param {string} id
 */
export async function savePicture(id) {
  const picture = attached.get(id);
  return !picture || (await attempt((store) => store.put(picture, id))) !== undefined;
}

/** @param {string} id */
export async function loadPicture(id) {
  const picture = attached.get(id) ?? (await attempt((store) => store.get(id)));
  return picture instanceof Blob ? picture : undefined;
}

/** @param {() => Set<string>} inUse Asked after the list is read, as a chat is saved before its pictures. */
export async function deleteOtherPictures(inUse) {
  const [ids, kept] = [(await attempt((store) => store.getAllKeys())) ?? [], inUse()];
  for (const id of ids) if (!kept.has(String(id))) await attempt((store) => store.delete(id));
}

/**
 * The same bytes each time, so that the server knows the picture again.
 * @param {string} id
 * @returns {Promise<string | undefined>}
 */
export async function dataUrlOf(id) {
  const picture = await loadPicture(id);
  if (!picture) return undefined;
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(typeof reader.result === "string" ? reader.result : undefined);
    reader.readAsDataURL(picture);
  });
}
