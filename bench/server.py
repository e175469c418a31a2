"""A `cuesta serve` of our own, and timed requests to it."""

from __future__ import annotations

import http.client
import json
import re
import shlex
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from commands import CommandError, note
from memory_use import family, is_running

POLL_SECONDS = 0.05
STOP_SECONDS = 30


@dataclass
class Reply:
    text: str
    first_token_seconds: float  # by the client's clock
    timings: dict[str, Any]  # the server's


class Server:
    """Every wait ends at `deadline`, a time of `time.monotonic`."""

    def __init__(self, command: list[str], log: IO[bytes], deadline: float) -> None:
        command = [*command, "--host=127.0.0.1", "--port=0"]
        log.write(f"$ {shlex.join(command)}\n".encode())
        self._log, self._log_start = Path(log.name), Path(log.name).stat().st_size
        self._deadline, self._port = deadline, 0
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def log(self) -> str:
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise CommandError("it ran out of time; see --timeout and --deadline")
        return left

    def wait_until_ready(self) -> None:
        while not (ready := re.search(r"ready at http://127\.0\.0\.1:(\d+)/", self.log())):
            if self.process.poll() is not None:
                last_line = self.log().strip().rpartition("\n")[2]
                raise CommandError(f"the server ended with status {self.process.returncode}: {last_line}")
            time.sleep(min(POLL_SECONDS, self._seconds_left()))
        self._port = int(ready[1])

    @contextmanager
    def _request(self, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        try:
            with closing(http.client.HTTPConnection("127.0.0.1", self._port, self._seconds_left())) as connection:
                connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                if response.status != 200:
                    raise CommandError(f"{path} gave {response.status}: {response.read(500).decode(errors='replace')}")
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise CommandError(f"{path} failed: {error!r}") from error

    def vocabulary(self) -> int:
        with self._request("/v1/models") as response:
            return int(json.load(response)["data"][0]["meta"]["n_vocab"])

    def experts_read(self) -> int:
        """From the model's files, since the start."""
        with self._request("/metrics") as response:
            found = re.search(r"^cuesta_expert_file_reads_total\S* (\S+)", response.read().decode(), re.M)
        if not found:
            raise CommandError("/metrics has no cuesta_expert_file_reads_total")
        return int(float(found[1]))

    def complete(self, prompt: list[int], count: int) -> Reply:
        """Generates `count` tokens greedily."""
        fields = {"prompt": prompt, "n_predict": count, "temperature": 0, "ignore_eos": True, "stream": True}
        body, text, first = json.dumps(fields).encode(), "", None
        began = time.perf_counter()
        with self._request("/completion", body) as response:
            for line in response:
                self._seconds_left()
                if line.startswith(b"error") or b'{"error"' in line:
                    raise CommandError(f"the request failed: {line.decode(errors='replace').strip()}")
                if line.startswith(b"data: "):
                    first = first or time.perf_counter() - began
                    event = json.loads(line.removeprefix(b"data: "))
                    text += event["content"]
                    if event["stop"]:
                        return Reply(text, first, event["timings"])
        raise CommandError("the reply broke off")

    def close(self) -> None:
        """Returns once the engine's process has gone too, so that the next run finds the memory free."""
        pids, deadline = family(self.process.pid), time.monotonic() + STOP_SECONDS
        # There is nothing to save, and the engine ends when the server does.
        self.process.kill()
        while self.process.poll() is None or any(map(is_running, pids[1:])):
            if time.monotonic() > deadline:
                return note(f"processes {pids} did not end within {STOP_SECONDS} s")
            time.sleep(POLL_SECONDS)
