// Starts the real server and headless Chromium.
//
// CUESTA_BIN names the binary, beside which is the stand-in's folder of examples. CHROMIUM may name the browser.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { delimiter, dirname, join } from "node:path";
import { createInterface } from "node:readline";

import { chromium } from "playwright-core";

const DEADLINE_MS = 120_000;

export const binary = process.env.CUESTA_BIN ?? assert.fail("set CUESTA_BIN to the cuesta binary, or run scripts/test");

export function launchBrowser() {
  const folders = process.env.PATH.split(delimiter);
  const names = ["chromium-headless-shell", "chromium", "chromium-browser"];
  const paths = names.flatMap((name) => folders.map((folder) => join(folder, name)));
  const executablePath = process.env.CHROMIUM ?? paths.find(existsSync) ?? assert.fail("install Chromium");
  // No name resolves, so a page that needed the network would fail here.
  const args = ["--disable-gpu", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
  return chromium.launch({ executablePath, args });
}

/** Resolves as soon as the server listens, which is before it has a model. */
export async function startServer(program, args, variables = {}) {
  const home = mkdtempSync(join(tmpdir(), "cuesta-web-"));
  const env = { ...process.env, CUESTA_HOME: home, CUESTA_LOG: "info", ...variables };
  const child = spawn(program, args, { env, stdio: ["ignore", "ignore", "pipe"], timeout: 5 * DEADLINE_MS });
  const exited = once(child, "exit");
  const log = [];
  const address = await new Promise((resolve, reject) => {
    createInterface(child.stderr).on("line", (line) => {
      log.push(line);
      const listening = /listening on (http:\/\/[\d.:]+)/.exec(line);
      if (listening) resolve(listening[1]);
    });
    exited.then(() => reject(new Error(`the server did not start:\n${log.join("\n")}`)), reject);
  });
  const stop = async () => {
    child.kill();
    await exited;
    rmSync(home, { recursive: true, force: true });
  };
  return { address, log, stop };
}

/** The server over a script: see crates/server/examples/stand_in.rs. */
export function startStandIn(settings) {
  return startServer(join(dirname(binary), "examples", "stand_in"), [JSON.stringify(settings)]);
}

/** A page with empty storage. The test fails if it throws, breaks its policy or asks another host for anything. */
export async function openPage(test, browser, address, options = {}) {
  const context = await browser.newContext(options);
  context.setDefaultTimeout(DEADLINE_MS);
  const faults = [];
  context.on("weberror", (error) => faults.push(error.error().stack));
  context.on("console", (message) => /Security Policy|Trusted/.test(message.text()) && faults.push(message.text()));
  const isOwn = (url) => new URL(url).origin === new URL(address).origin;
  context.on("request", (request) => isOwn(request.url()) || faults.push(request.url()));
  test.after(async () => {
    await context.close();
    assert.deepEqual(faults, []);
  });
  const page = await context.newPage();
  await page.goto(address);
  return page;
}

export const button = (scope, name) => scope.getByRole("button", { name, exact: true });

/** The chat's `number`th answer, from 1, once it has ended. */
export async function answered(page, number) {
  const answer = page.locator(".answer").nth(number - 1);
  await answer.locator("footer").waitFor();
  return answer;
}

/** Sends a message, and gives its answer and the request's body. */
export async function ask(page, text) {
  const earlier = await page.locator(".answer").count();
  const sent = page.waitForRequest("**/chat/completions");
  await page.locator("#prompt").fill(text);
  await button(page, "Send").click();
  return { body: (await sent).postDataJSON(), answer: await answered(page, earlier + 1) };
}
