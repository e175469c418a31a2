// Keeps track of the server: shows how its start is going, and asks for its key.

import { explain, get, Refusal } from "./api.js";
import { find, setText } from "./dom.js";
import { apiKey, setApiKey } from "./storage.js";

const POLL_MS = { ready: 5000, waiting: 1000 };

const banner = find("#server", HTMLElement);
const progress = find("#server-progress", HTMLProgressElement);
const keyForm = find("#key-form", HTMLFormElement);
const keyField = find("#key", HTMLInputElement);

/** @type {{name: string, device: string, context: number, template: string} | undefined} Set while it is served. */
export let model;

/** Sends `change` when `model` does. */
export const serverEvents = new EventTarget();

/** @param {typeof model} served */
function setModel(served) {
  if (served === model) return;
  model = served;
  setText(find("#model", HTMLElement), served?.name ?? "");
  serverEvents.dispatchEvent(new Event("change"));
}

/** @param {unknown} error */
function showTrouble(error) {
  const { stage, progress: share } = (error instanceof Refusal && error.body) || {};
  const starting = typeof stage === "string";
  setText(find("#server-stage", HTMLElement), explain(error));
  progress.hidden = !starting;
  if (typeof share === "number") progress.value = share;
  else progress.removeAttribute("value");
  banner.classList.toggle("problem", !starting);
  banner.hidden = false;
}

export function askForKey() {
  setModel(undefined);
  setText(find("#key-request", HTMLElement), apiKey ? "That API key is wrong." : "This server needs an API key.");
  keyForm.hidden = false;
  keyField.select();
}

async function check() {
  try {
    const health = await get("health");
    banner.hidden = true;
    if (!health.api_key) keyForm.hidden = true;
    // The server logs each refusal, so a key is not tried twice.
    if (!keyForm.hidden || (model?.name === health.model && model?.context === health.max_context)) return;
    if (health.api_key && !apiKey) return askForKey();
    const template = (await get("props")).chat_template;
    setModel({ name: health.model, device: health.device, context: health.max_context, template });
  } catch (error) {
    if (error instanceof Refusal && error.status === 401) return askForKey();
    setModel(undefined);
    showTrouble(error);
  }
}

export async function watchServer() {
  keyForm.addEventListener("submit", (event) => {
    event.preventDefault();
    setApiKey(keyField.value.trim(), find("#key-remember", HTMLInputElement).checked);
    keyField.value = "";
    keyForm.hidden = true;
    void check();
  });
  for (;;) {
    if (!document.hidden || !model) await check();
    await new Promise((resolve) => setTimeout(resolve, model ? POLL_MS.ready : POLL_MS.waiting));
  }
}
