// Reads the Markdown inside a block in one pass: code, emphasis and links. HTML is not read, so it stays text.

/**
 * @typedef {string
 *   | {kind: "code" | "em" | "strong" | "del", children: Inline[]}
 *   | {kind: "link", href: string, children: Inline[]}} Inline
 *
 * @typedef {{mark: string, at: number}} Opener A mark that may yet be closed, and its place in the output.
 */

/** Further marks stay text. */
export const MOST_OPEN = 32;

const TOKEN = new RegExp(
  [
    /(?<formula>\\\(.{1,200}?\\\))/,
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`+)/,
    /<(?<angled>https?:\/\/[^\s<>]{1,2000})>/,
    /(?<bare>\bhttps?:\/\/(?:[^\s<>()[\]`]|\([^\s<>()]{0,200}\)){0,2000}(?:[\w/=#-]|\([^\s<>()]{0,200}\)))/,
    /(?<bracket>!?\[)/,
    /\](?:\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\))?/,
    /(?<run>\*+|_+|~+)/,
  ].map((part) => part.source).join("|"),
  "g",
);

/**
 * The address in full, if following it can do no more than open a site or write a mail.
 * @param {string} target
 */
function safeAddress(target) {
  const address = URL.canParse(target) ? new URL(target) : undefined;
  return address && ["http:", "https:", "mailto:"].includes(address.protocol) ? address.href : undefined;
}

/** @param {string} text */
export function parseInline(text) {
  /** @type {Inline[]} */
  const output = [];
  /** @type {Opener[]} */
  const openers = [];
  const open = (/** @type {string} */ mark) => {
    if (openers.length < MOST_OPEN) openers.push({ mark, at: output.length });
    output.push(mark);
  };
  const closerOf = codeClosers(text);
  const token = new RegExp(TOKEN);
  let done = 0;
  for (let match; (match = token.exec(text)); done = token.lastIndex) {
    output.push(text.slice(done, match.index));
    const { formula, escaped, ticks, angled, bare, bracket, target, run } = match.groups ?? {};
    if (formula || escaped) {
      output.push(formula ?? escaped);
    } else if (ticks) {
      const end = closerOf.get(match.index);
      const code = end && text.slice(token.lastIndex, end).replace(/^ (.*) $/s, "$1");
      output.push(code ? { kind: "code", children: [code] } : ticks);
      if (code) token.lastIndex = end + ticks.length;
    } else if (angled || bare) {
      const href = safeAddress(angled ?? bare);
      output.push(href ? { kind: "link", href, children: [angled ?? bare] } : match[0]);
    } else if (bracket) {
      open(bracket);
    } else if (run) {
      const { opens, closes } = sidesOf(run, text[match.index - 1] ?? " ", text[token.lastIndex] ?? " ");
      const rest = closes ? closeEmphasis(run, output, openers) : run;
      if (rest && opens) open(rest);
      else output.push(rest);
    } else if (!closeLink(target, output, openers)) {
      output.push(match[0]);
    }
  }
  output.push(text.slice(done));
  return joinTexts(output);
}

/**
 * For the start of each run of backticks, that of the next one as long.
 * @param {string} text
 */
function codeClosers(text) {
  /** @type {Map<number, number>[]} */
  const [closers, latest] = [new Map(), new Map()];
  for (const { 0: run, index } of text.matchAll(/`+/g)) {
    const opener = latest.get(run.length);
    if (opener !== undefined) closers.set(opener, index);
    latest.set(run.length, index);
  }
  return closers;
}

/**
 * Marks inside a Latin word are left alone, as in `snake_case` and `a*b*c`.
 * @param {string} run
 * @param {string} before
 * @param {string} after
 */
function sidesOf(run, before, after) {
  const valid = run[0] === "~" ? run.length === 2 : run.length <= 3;
  const word = run[0] === "_" ? /[\p{L}\p{N}]/u : /[a-z\d]/i;
  const inWords = run === "**" && !/\d/.test(after);
  return {
    opens: valid && /\S/.test(after) && (inWords || !word.test(before)),
    closes: valid && /\S/.test(before) && (inWords || !word.test(after)),
  };
}

/**
 * Returns what is left of the run.
 * @param {string} run
 * @param {Inline[]} output
 * @param {Opener[]} openers
 */
function closeEmphasis(run, output, openers) {
  let rest = run;
  while (rest) {
    const fits = (/** @type {Opener} */ { mark }) =>
      mark[0] === rest[0] && (mark.length === rest.length || Math.max(mark.length, rest.length) === 3);
    const index = openers.findLastIndex(fits);
    if (index < 0) break;
    const opener = openers[index];
    const used = Math.min(opener.mark.length, rest.length, 2);
    const kind = rest[0] === "~" ? "del" : used === 2 ? "strong" : "em";
    output.push({ kind, children: joinTexts(output.splice(opener.at + 1)) });
    output[opener.at] = opener.mark = opener.mark.slice(used);
    openers.length = opener.mark ? index + 1 : index;
    rest = rest.slice(used);
  }
  return rest;
}

/**
 * A picture becomes a link too: fetching it would tell its host whatever the model put in the address.
 * @param {string | undefined} target
 * @param {Inline[]} output
 * @param {Opener[]} openers
 */
function closeLink(target, output, openers) {
  const index = openers.findLastIndex(({ mark }) => mark.endsWith("["));
  if (index < 0) return false;
  const [{ at }] = openers.splice(index, 1);
  const href = target && safeAddress(target);
  if (!href) return false;
  openers.length = index;
  const children = joinTexts(output.splice(at).slice(1));
  output.push({ kind: "link", href, children: children.length > 0 ? children : [href] });
  return true;
}

/** @param {Inline[]} parts */
function joinTexts(parts) {
  /** @type {Inline[]} */
  const joined = [];
  for (const part of parts) {
    const last = joined.at(-1);
    if (typeof part === "string" && typeof last === "string") joined[joined.length - 1] = last + part;
    else if (part) joined.push(part);
  }
  return joined;
}
