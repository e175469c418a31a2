"""Starts a server on loopback, and talks to it."""

import http.client
import json
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
DEADLINE_SECONDS = 120


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    log: Path

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=DEADLINE_SECONDS)

    def ask(self, path: str, body: Any = None) -> Any:
        connection = self.connect()
        try:
            connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
            response = connection.getresponse()
            reply = json.load(response)
            if response.status != 200:
                raise RuntimeError(f"{path} gave {response.status}: {reply}")
            return reply
        finally:
            connection.close()


@contextmanager
def serving(command: Sequence[str | Path], log: Path) -> Iterator[Server]:
    with log.open("wb") as stderr:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=stderr)
    try:
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not (ready := re.search(r"ready at http://[^:]+:(\d+)", log.read_text(errors="replace"))):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{log.read_text(errors='replace')}")
            time.sleep(0.1)
        yield Server(process, int(ready[1]), log)
    finally:
        process.kill()
        process.wait(DEADLINE_SECONDS)


def stand_in(build: Path, **settings: Any) -> list[str | Path]:
    """The command for the real server and engine over a scripted model."""
    return [build / "examples" / "stand_in", json.dumps(settings)]
