// Asks the model for a chat's next message, and writes it into the chat as it comes.

import { explain, Refusal, stream } from "./api.js";
import { dataUrlOf } from "./picture-store.js";
import { askForKey, chosen, model } from "./server.js";
import { preferences } from "./storage.js";

/** @import {Chat, Message} from "./storage.js" */

/**
 * An answer that is being written.
 * @typedef {{message: Message, stopper: AbortController, read?: {processed: number, total: number}}} Run
 */

/** @type {Map<Chat, Run>} */
export const runs = new Map();

export const isAnswering = () => runs.size > 0;

/**
 * The choices of thinking that the model's template can tell apart, with the fields that ask for each.
 * @returns {Map<string, object>}
 */
export function efforts() {
  const knows = (/** @type {string} */ variable) => model?.template.includes(variable) ?? false;
  const choices = new Map([["Default", {}]]);
  if (knows("enable_thinking")) choices.set("Off", { reasoning_effort: "none" });
  if (knows("reasoning_effort")) {
    for (const level of ["Low", "Medium", "High"]) choices.set(level, { reasoning_effort: level.toLowerCase() });
  } else if (knows("enable_thinking")) {
    choices.set("On", { enable_thinking: true });
  }
  return choices;
}

/**
 * Reasoning goes back too, or the prompt would part from what the server has already read.
 * @param {Message} message
 */
async function turn({ role, content, reasoning, pictures = [] }) {
  if (pictures.length === 0) return { role, content, reasoning_content: reasoning };
  const parts = (await Promise.all(pictures.map(dataUrlOf))).map((url) =>
    url ? { type: "image_url", image_url: { url } } : { type: "text", text: "[a picture that is no longer stored]" },
  );
  return { role, content: [...parts, { type: "text", text: content }] };
}

/** @param {Message[]} messages */
async function request(messages) {
  const { system, temperature, maxTokens, effort } = preferences;
  const said = messages.filter(({ content, reasoning, pictures }) => content || reasoning || pictures?.length);
  const turns = await Promise.all(said.map(turn));
  return {
    model: chosen,
    messages: system.trim() ? [{ role: "system", content: system }, ...turns] : turns,
    stream: true,
    return_progress: true,
    temperature: temperature ? Number(temperature) : undefined,
    max_tokens: maxTokens ? Number(maxTokens) : undefined,
    ...efforts().get(effort),
  };
}

/**
 * Adds the message at once, and resolves when it has ended in any way.
 * @param {Chat} chat
 * @param {() => void} onGrowth
 */
export async function answer(chat, onGrowth) {
  const body = request(chat.messages);
  /** @type {Message} */
  const message = { role: "assistant", content: "", model: chosen };
  /** @type {Run} */
  const run = { message, stopper: new AbortController() };
  chat.messages.push(message);
  runs.set(chat, run);
  try {
    for await (const chunk of stream("v1/chat/completions", await body, run.stopper.signal)) {
      const { delta, finish_reason: finish } = chunk.choices[0] ?? {};
      message.content += delta?.content ?? "";
      if (delta?.reasoning_content) message.reasoning = (message.reasoning ?? "") + delta.reasoning_content;
      if (finish) message.ending = finish === "length" ? "length" : "stop";
      message.timings ??= chunk.timings;
      run.read = chunk.prompt_progress ?? run.read;
      onGrowth();
    }
  } catch (error) {
    if (run.stopper.signal.aborted) message.ending ??= "stopped";
    else Object.assign(message, { ending: "failed", error: explain(error) });
    if (error instanceof Refusal && error.status === 401) askForKey();
  } finally {
    runs.delete(chat);
  }
  return message;
}
