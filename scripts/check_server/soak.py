"""Many clients at once, with disconnects, slow readers and bad requests, against the real binary and a tiny model.

It fails on a hang, on an answer that belongs to another request, on a bad request that is not a 400 naming its field,
on memory or file handles that grow, and on an unclean stop. It reads /proc, so it needs Linux.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .process import DEADLINE_SECONDS, ROOT, Server, serving

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
LAST_EVENTS = {CHAT: "[DONE]", MESSAGES: "message_stop", RESPONSES: "response.completed"}
BAD_FIELDS = [("temperature", -1), ("max_tokens", "many"), ("top_p", 7), ("tools", [{}]), ("tool_choice", "sometimes")]
PROMPTS = [[40 + (seed + 7 * index) % 50 for index in range(30 + 9 * seed)] for seed in range(16)]
MOST_GROWTH = 1.1


class Client:
    """One user's conversation, which grows, is edited and starts anew."""

    def __init__(self, server: Server, seed: int, expected: list[float]) -> None:
        self.server, self.random, self.expected = server, random.Random(seed), expected
        self.path = [CHAT, MESSAGES, RESPONSES][seed % 3]
        self.turns: list[dict[str, str]] = []
        self.counts: Counter[str] = Counter()

    def run(self, until: float) -> Counter[str]:
        acts = [self.stream, self.read_slowly, self.hang_up, self.send_half, self.send_bad, self.score]
        while time.monotonic() < until:
            (act,) = self.random.choices(acts, [4, 1, 2, 1, 2, 2])
            self.connection = self.server.connect()
            act()
            self.connection.close()
            self.counts[act.__name__] += 1
            time.sleep(self.random.uniform(0, 1))
        return self.counts

    def next_turn(self) -> tuple[dict[str, Any], str]:
        """A request whose schema allows one answer, which no other request has."""
        mark = f"{self.random.getrandbits(32):x}"
        del self.turns[self.random.choice([0, 2, 8, 8, 8]) :]
        self.turns += [{"role": "user", "content": f"Say {mark}."}, {"role": "assistant", "content": mark}]
        form = {"type": "json_schema", "schema": {"const": mark}}
        forms = {"response_format": form, "output_config": {"format": form}, "text": {"format": form}}
        return {"messages": self.turns[:-1], "input": self.turns[:-1], "stream": True, **forms}, mark

    def stream(self, pause: float = 0) -> None:
        body, mark = self.next_turn()
        self.connection.request("POST", self.path, json.dumps(body))
        text, last = "", ""
        for line in self.connection.getresponse():
            time.sleep(pause)
            if line.startswith(b"data: "):
                last = line.decode()
                text += delta_text(json.loads(last[6:])) if "[DONE]" not in last else ""
        if text != json.dumps(mark) or LAST_EVENTS[self.path] not in last:
            raise AssertionError(f"{self.path} was to say {mark}, said {text!r} and ended with {last!r}")

    def read_slowly(self) -> None:
        self.stream(pause=0.2)

    def hang_up(self) -> None:
        body = {"messages": self.next_turn()[0]["messages"], "input": "Go on.", "ignore_eos": True}
        self.connection.request("POST", self.path, json.dumps({**body, "stream": self.random.random() < 0.5}))
        time.sleep(self.random.uniform(0, 1))

    def send_half(self) -> None:
        self.connection.request("POST", self.path, b'{"messages": [', {"Content-Length": "1000"})

    def send_bad(self) -> None:
        field, value = self.random.choice(BAD_FIELDS)
        self.connection.request("POST", self.path, json.dumps({**self.next_turn()[0], field: value}))
        response = self.connection.getresponse()
        reply = json.load(response)
        in_form = (reply.get("type") == "error") == (self.path == MESSAGES)
        if response.status != 400 or f"`{field}" not in reply["error"]["message"] or not in_form:
            raise AssertionError(f"a bad {field} on {self.path} gave {response.status}: {reply}")

    def score(self) -> None:
        index = self.random.randrange(len(PROMPTS))
        if not abs((found := score(self.server, PROMPTS[index])) - self.expected[index]) < 0.01:
            raise AssertionError(f"prompt {index} scores {found} in a crowd and {self.expected[index]} alone")


def delta_text(event: dict[str, Any]) -> str:
    if "choices" in event:
        return str(event["choices"][0]["delta"].get("content", ""))
    delta = event.get("delta", "")
    return str(delta.get("text", "") if isinstance(delta, dict) else delta)


def score(server: Server, prompt: list[int]) -> float:
    """The log-probability of the greedy continuation, which another sequence's state would change."""
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    return float(sum(server.ask("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]))


def processes(server: Server) -> list[Path]:
    """The server's folder in /proc, and its engine's."""
    engine = server.log.read_text().rsplit("as process ", 1)[1].split()[0]
    return [Path(f"/proc/{process}") for process in (server.process.pid, engine)]


def resident_mib(server: Server) -> float:
    lines = [line for process in processes(server) for line in (process / "status").read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


def open_files(server: Server) -> int:
    return sum(len(list((process / "fd").iterdir())) for process in processes(server))


def soak(server: Server, clients: int, seconds: float) -> list[str]:
    """Returns what went wrong."""
    files = open_files(server)
    expected = [score(server, prompt) for prompt in PROMPTS]
    until, memory = time.monotonic() + seconds, []
    with ThreadPoolExecutor(clients) as pool:
        runs = [pool.submit(Client(server, seed, expected).run, until) for seed in range(clients)]
        while time.monotonic() < until:
            time.sleep(1)
            memory.append(resident_mib(server))
    faults = [repr(run.exception()) for run in runs if run.exception()]
    print("Requests:", dict(sum((run.result() for run in runs if not run.exception()), Counter[str]())))

    tenth = max(len(memory) // 10, 1)
    means = [statistics.mean(memory[start : start + tenth]) for start in range(0, len(memory) - tenth + 1, tenth)]
    print("Resident MiB, by tenths of the run:", " ".join(f"{mean:.0f}" for mean in means))
    # The caches fill during the first tenths.
    if means[-1] > MOST_GROWTH * means[len(means) // 3]:
        faults.append("memory grew")
    deadline = time.monotonic() + DEADLINE_SECONDS
    while open_files(server) > files or server.ask("/status")["phase"] != "idle":
        if time.monotonic() > deadline:
            return [*faults, f"{open_files(server) - files} more files are open, and {server.ask('/status')}"]
        time.sleep(0.5)
    server.process.terminate()
    if status := server.process.wait(DEADLINE_SECONDS):
        faults.append(f"the exit status was {status}")
    lines = server.log.read_text().splitlines()
    return faults + [line for line in lines if any(word in line for word in ("ERROR", "panicked", "Restarting"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "target" / "release", help="cargo's output folder")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = "--port 0 --device cpu --precision f32 --pool-workers 1 --parallel 4 --max-context 1024"
        flags += " --conversation-cache-mib 16 --conversation-disk-mib 64 --conversation-dir"
        command = [args.build / "cuesta", "serve", ROOT / "tests/fixtures/qwen-fused.gguf", *flags.split(), folder]
        with serving(command, Path(folder) / "log") as server:
            faults = soak(server, args.clients, args.seconds)
    print("\n".join(faults) or "No faults.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
