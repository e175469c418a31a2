// The settings dialog. A valid change applies at once.

import { find } from "./dom.js";
import { apiKey, prefer, preferenceEvents, preferences, setApiKey } from "./preferences.js";
import { askForKey } from "./server.js";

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
  const show = () => {
    for (const [name, field] of fields) if (field.value !== preferences[name]) field.value = preferences[name];
    applyTheme();
  };
  show();
  preferenceEvents.addEventListener("change", show);
  for (const [name, field] of fields) {
    field.addEventListener("input", () => {
      if (field.validity.valid) find("#settings-warning", HTMLElement).hidden = prefer({ [name]: field.value });
      applyTheme();
    });
  }
  find("#open-settings", HTMLElement).addEventListener("click", () => {
    show();
    forget.hidden = !apiKey;
    dialog.showModal();
  });
  forget.addEventListener("click", () => {
    setApiKey("", false);
    dialog.close();
    askForKey();
  });
}
