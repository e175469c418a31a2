// The settings dialog. A valid change applies at once.

import { find } from "./dom.js";
import { askForKey } from "./server.js";
import { apiKey, prefer, preferences, setApiKey } from "./storage.js";

export function startSettings() {
  const dialog = find("#settings", HTMLDialogElement);
  const forget = find("#forget-key", HTMLButtonElement);
  const fields = /** @type {const} */ ([
    ["system", find("#system", HTMLTextAreaElement)],
    ["temperature", find("#temperature", HTMLInputElement)],
    ["maxTokens", find("#max-tokens", HTMLInputElement)],
    ["theme", find("#theme", HTMLSelectElement)],
  ]);
  const applyTheme = () => (document.documentElement.style.colorScheme = preferences.theme);
  applyTheme();
  for (const [name, field] of fields) {
    field.addEventListener("input", () => {
      if (field.validity.valid) prefer({ [name]: field.value });
      applyTheme();
    });
  }
  find("#open-settings", HTMLElement).addEventListener("click", () => {
    for (const [name, field] of fields) field.value = preferences[name];
    forget.hidden = !apiKey;
    dialog.showModal();
  });
  forget.addEventListener("click", () => {
    setApiKey("", false);
    dialog.close();
    askForKey();
  });
}
