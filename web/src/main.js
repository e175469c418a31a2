// Starts each part of the page, and shows the view that the address names.

import { isAnswering } from "./answer.js";
import { showChat, startChat } from "./chat.js";
import { find } from "./dom.js";
import { watchEngine } from "./monitor.js";
import { watchServer } from "./server.js";
import { startSettings } from "./settings.js";

const isMonitoring = () => location.hash === "#monitor";

function showView() {
  const shown = isMonitoring() ? "monitor" : "chat";
  for (const view of ["chat", "monitor"]) {
    find(`#${view}-view`, HTMLElement).hidden = view !== shown;
    find(`nav [href="#${view}"]`, HTMLElement).ariaCurrent = view === shown ? "page" : null;
  }
  if (shown === "chat") showChat();
}

startSettings();
startChat();
showView();
addEventListener("hashchange", showView);
void watchServer();
// An answer's speed is then in the chart when the user comes to look.
watchEngine(() => !document.hidden && (isMonitoring() || isAnswering()));
