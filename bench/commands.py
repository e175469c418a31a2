"""Running other programs, always with a deadline."""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
from typing import IO, Any


class CommandError(Exception):
    pass


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def flags(**values: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]


def output(command: list[str], timeout: float, log: IO[bytes] | None = None) -> str:
    """What a command prints. Its messages go to `log`, or else to standard error."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, timeout=timeout, check=True
        )
    except subprocess.TimeoutExpired as error:
        raise CommandError(f"it ran past its {timeout:.0f} s; see --timeout") from error
    except subprocess.CalledProcessError as error:
        place = f"in {log.name}" if log else "above"
        raise CommandError(f"it ended with status {error.returncode}; its message is {place}") from error
    except OSError as error:
        raise CommandError(f"cannot run {command[0]}: {error.strerror}") from error
    return done.stdout.decode(errors="replace")


def call(command: list[str], timeout: float, log: IO[bytes] | None = None) -> dict[str, Any]:
    """The JSON object that a command prints last."""
    line = f"$ {shlex.join(command)}"
    if log:
        log.write(f"{line}\n".encode())
    else:
        note(line)
    text = "\n" + output(command, timeout, log)
    try:
        report: dict[str, Any] = json.loads(text[text.rfind("\n{") + 1 :])
    except ValueError as error:
        raise CommandError(f"it printed no JSON: {error}") from error
    return report
