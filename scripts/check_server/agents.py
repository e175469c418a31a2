"""Runs the real Claude Code, Codex and opencode against the server, set up by `cuesta connect --write`.

Each must finish a turn with a tool call, and its second request must reuse the first. A script stands in for the model,
as no small one makes these calls. The clients get a scratch home, a dummy key, and a network that has only loopback.
It needs Linux, npm, unshare and ip.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .process import ROOT, serving, stand_in

KEY = "dummy"
# The command's output is not in the command, so only a real run of the tool shows it to the model.
COMMAND, OUTPUT = "echo marker-$((6 * 7))", "marker-42"
ANSWER = "The tool has run."
RUN_SECONDS = 300
QUIET = ["DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY", "DO_NOT_TRACK"]
QUIET += [f"OPENCODE_DISABLE_{name}" for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")]
CODEX_FLAGS = "--profile cuesta --skip-git-repo-check --sandbox danger-full-access"
CODEX_FLAGS += " -c analytics.enabled=false -c check_for_update_on_startup=false"


@dataclass
class Agent:
    package: str
    arguments: list[str]
    tool: str
    parameters: dict[str, str]

    def call(self) -> str:
        blocks = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in self.parameters.items())
        return f"<tool_call>\n<function={self.tool}>\n{blocks}</function>\n</tool_call>"


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code@2.1.358", ["--allowedTools=Bash", "-p"], "Bash", {"command": COMMAND}),
    "codex": Agent("@openai/codex@0.177.3", ["exec", *CODEX_FLAGS.split()], "exec_command", {"cmd": COMMAND}),
    "opencode": Agent("opencode-ai@1.19.5", ["run"], "bash", {"command": COMMAND}),
}


def check(name: str, args: argparse.Namespace, home: Path) -> bool:
    agent = AGENTS[name]
    answers = [
        [OUTPUT, f"It worked.\n</think>\n\n{ANSWER}"],
        ["", f"I will run it.\n</think>\n\nRunning it.\n\n{agent.call()}"],
    ]
    command = stand_in(args.build, answers=answers, key=KEY, delay_seconds=args.delay, log_prompts=bool(args.keep))
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), **dict.fromkeys(QUIET, "1")}
    with serving(command, home / "server.log") as server:
        connect = ["connect", name, "--write", "--url", f"127.0.0.1:{server.port}", "--api-key", KEY]
        subprocess.run([args.build / "cuesta", *connect], env=environment, check=True, capture_output=True)
        (project := home / "project").mkdir()
        run = subprocess.run(
            [args.packages / "node_modules" / ".bin" / name, *agent.arguments, "Run the check."],
            cwd=project,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=RUN_SECONDS + args.delay,
        )
    log = [line for line in server.log.read_text().splitlines() if "prompt: " not in line]
    turns = [
        (int(found[1]), int(found[2]), line) for line in log if (found := re.search(r"(\d+) reused \+ (\d+)", line))
    ]
    called = max((reused + read for reused, read, line in turns if line.endswith("tool calls")), default=0)
    reused, read, _ = max(turns, key=lambda turn: turn[0] + turn[1], default=(0, 0, ""))
    troubles = [line for line in log if re.search("refused a|cancelled|failed", line)]
    passed = run.returncode == 0 and ANSWER in run.stdout and 0 < called <= reused and not troubles
    print(f"{agent.package}: {'passed' if passed else 'FAILED'}; {called} tokens, then {reused} reused + {read} read")
    if not passed:
        print(run.stdout, run.stderr, *log, sep="\n")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=AGENTS, help="one client in place of all")
    parser.add_argument("--build", type=Path, default=ROOT / "target" / "release", help="cargo's output folder")
    parser.add_argument("--packages", type=Path, default=ROOT / ".tools" / "agents", help="where npm installs")
    parser.add_argument("--delay", type=int, default=0, help="seconds before the first token, to test keep-alives")
    parser.add_argument("--keep", type=Path, help="keep the homes, and logs with the prompts, in this new folder")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.build, args.packages = args.build.resolve(), args.packages.resolve()
    names = [args.only] if args.only else list(AGENTS)
    if not args.isolated:
        packages = [AGENTS[name].package for name in names]
        subprocess.run(["npm", "install", "--silent", "--no-audit", "--prefix", args.packages, *packages], check=True)
        again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--isolated"]
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", *again])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Codex will not keep its helpers under the system's temporary folder.
    with tempfile.TemporaryDirectory(dir=args.packages) as folder:
        homes = [(args.keep or Path(folder)).resolve() / name for name in names]
        for home in homes:
            home.mkdir(parents=True)
        sys.exit(not all([check(name, args, home) for name, home in zip(names, homes, strict=True)]))


if __name__ == "__main__":
    main()
