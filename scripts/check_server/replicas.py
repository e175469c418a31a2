"""Two replicas behind the real vllm-router, all on loopback, with the router's flags from docs/replicas.md.

For each policy, four conversations that share a system prompt run at once. They must spread over both replicas, and
each turn must reuse the one before. Then a replica is killed, and every conversation must go on.
"""

import argparse
import http.client
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .process import DEADLINE_SECONDS, ROOT, Server, serving

ROUTER = "vllm-router==0.1.17"
HEALTH_FLAGS = "--worker-startup-check-interval 1 --health-check-interval-secs 1 --health-failure-threshold 1"
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
# Each with its flags, and the routes on which it keeps a conversation together.
POLICIES = {
    "cache_aware": ("--cache-threshold 0.8", [CHAT, RESPONSES]),
    "consistent_hash": ("", [CHAT, MESSAGES, RESPONSES]),
}
KEY = "dummy"
CONVERSATIONS, TURNS = 4, 4
# The router does not retry Messages and Responses, so they fail until its next health check.
NOTICE_SECONDS = 10
# Longer than the time between two health checks.
CALM_SECONDS = 2


@dataclass
class Conversation:
    path: str
    session: str
    send_session: bool
    messages: list[dict[str, str]] = field(default_factory=list)
    # For each turn: the replica, and the prompt's tokens that were reused and read.
    turns: list[tuple[str, int, int]] = field(default_factory=list)

    def take_turn(self, router: Server) -> bool:
        opening = f"{self.session} asks about {self.path}. " * 12
        messages = [*self.messages, {"role": "user", "content": "Go on." if self.messages else opening}]
        system = "You are a careful assistant. " * 8
        body: dict[str, Any] = {"model": "any", "temperature": 0, "max_tokens": 32, "ignore_eos": True}
        if self.path == CHAT:
            body["messages"] = [{"role": "system", "content": system}, *messages]
        elif self.path == MESSAGES:
            body |= {"system": system, "messages": messages}
        else:
            body |= {"instructions": system, "input": messages}
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
        connection = router.connect()
        session = {"X-Session-ID": self.session} if self.send_session else {}
        connection.request("POST", self.path, json.dumps(body), headers | session)
        response = connection.getresponse()
        text = response.read()
        connection.close()
        if response.status != http.client.OK:
            return False
        reply = json.loads(text)
        self.turns.append((reply["model"], reply["timings"]["cache_n"], reply["timings"]["prompt_n"]))
        self.messages = [*messages, {"role": "assistant", "content": "Noted."}]
        return True

    def kept_its_prefix(self, first: int, last: int) -> bool:
        """A template may open the answer's turn with tokens that the history leaves out, so a few may be lost."""
        turns = self.turns[first:last]
        return all(
            now[0] == old[0] and now[1] >= 0.95 * sum(old[1:]) for old, now in zip(turns, turns[1:], strict=False)
        )


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def routing(program: Path, flags: str, replicas: list[Server], log: Path) -> Iterator[Server]:
    port = free_port()
    addresses = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    workers = [f"http://127.0.0.1:{replica.port}" for replica in replicas]
    command = [str(program), *f"{addresses} {flags} {HEALTH_FLAGS} --api-key {KEY}".split(), "--worker-urls", *workers]
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | {"NO_PROXY": "*"})
    try:
        deadline = time.monotonic() + DEADLINE_SECONDS
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the router did not start:\n{log.read_text(errors='replace')}")
            time.sleep(0.2)
        yield Server(process, port, log)
    finally:
        process.kill()
        process.wait(DEADLINE_SECONDS)


def take_turns(conversations: list[Conversation], router: Server, turn: int) -> bool:
    """All at once, and in another order each time, so that choosing by load alone would mix them up."""
    order = conversations[turn % len(conversations) :] + conversations[: turn % len(conversations)]

    def take(place: int) -> bool:
        time.sleep(0.02 * place)
        return order[place].take_turn(router)

    with ThreadPoolExecutor(len(order)) as pool:
        return all(list(pool.map(take, range(len(order)))))


def failing_seconds(orphans: list[Conversation], router: Server) -> float:
    """How long requests go on failing. One success proves nothing, as it may have been sent to the other replica."""
    killed = failed = time.monotonic()
    for own in itertools.cycle(orphans):
        if not Conversation(own.path, own.session, own.send_session, own.messages).take_turn(router):
            failed = time.monotonic()
        if time.monotonic() > min(failed + CALM_SECONDS, killed + NOTICE_SECONDS):
            break
        time.sleep(0.05)
    return failed - killed


def check(policy: str, router: Server, replicas: list[Server]) -> list[str]:
    faults: list[str] = []
    groups: list[list[Conversation]] = []
    for path in POLICIES[policy][1]:
        sessions = [f"user-{len(groups)}{index}" for index in range(CONVERSATIONS)]
        group = [Conversation(path, session, send_session=policy == "consistent_hash") for session in sessions]
        groups.append(group)
        answered = all([take_turns(group, router, turn) for turn in range(TURNS)])
        homes = " ".join("".join(turn[0] for turn in own.turns) for own in group)
        later = [turn for own in group for turn in own.turns[1:]]
        reused, read = sum(turn[1] for turn in later), sum(turn[2] for turn in later)
        print(f"{policy}, {path}: replicas {homes}; after the first turn, {reused} tokens reused and {read} read")
        if not answered or not all(own.kept_its_prefix(0, TURNS) for own in group):
            faults.append(f"{policy}, {path}: a turn failed or lost its prefix: {[own.turns for own in group]}")
    everyone = [own for group in groups for own in group]
    if {own.turns[0][0] for own in everyone if own.turns} != {"a", "b"}:
        faults.append(f"{policy}: one replica got nothing")

    replicas[0].process.kill()
    seconds = failing_seconds([own for own in everyone if own.turns and own.turns[0][0] == "a"], router)
    print(f"{policy}: the killed replica's conversations last failed {seconds:.1f} s after the kill")
    for group in groups:
        answered = all([take_turns(group, router, turn) for turn in range(2)])
        if not answered or not all(own.turns[-1][0] == "b" and own.kept_its_prefix(TURNS, TURNS + 2) for own in group):
            faults.append(f"{policy}, {group[0].path}: after the kill: {[own.turns[TURNS:] for own in group]}")
    refusals = [line for replica in replicas for line in replica.log.read_text().splitlines() if "refused a" in line]
    return faults + refusals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "target" / "release", help="cargo's output folder")
    parser.add_argument("--packages", type=Path, default=ROOT / ".tools" / "router", help="the router's environment")
    parser.add_argument("--model", type=Path, default=ROOT / "tests/fixtures/qwen-fused.gguf")
    args = parser.parse_args()
    if not (args.packages / "bin" / "pip").exists():
        subprocess.run([sys.executable, "-m", "venv", args.packages], check=True)
    subprocess.run([args.packages / "bin" / "pip", "install", "--quiet", ROUTER], check=True)
    flags = f"--config none --port 0 --device cpu --pool-workers 1 --max-context 2048 --api-key {KEY}"
    command = [args.build / "cuesta", "serve", args.model, *flags.split(), "--conversation-disk-mib=0"]
    faults = []
    for policy, (own_flags, _) in POLICIES.items():
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            replicas = [stack.enter_context(serving([*command, "-a", name], Path(folder) / name)) for name in "ab"]
            program, log = args.packages / "bin" / "vllm-router", Path(folder) / "router"
            router = stack.enter_context(routing(program, f"--policy {policy} {own_flags}", replicas, log))
            faults += check(policy, router, replicas)
    print("\n".join(faults) or "No faults.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
