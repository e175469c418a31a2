"""Starts the binary named by CUESTA_BIN on the starter model, which it downloads and imports by itself.

The model is kept under CUESTA_HOME, or else in the repository's target folder, so only the first run downloads it.
"""

import json
import os
import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import anthropic
import openai
import pytest

ROOT = Path(__file__).resolve().parents[2]
STARTER = "ibm-granite/granite-3.1-1b-a400m-instruct"
START_SECONDS = 900
KEY = "for-tests"
CALL = (
    "<tool_call>\n<function=add>\n"
    "<parameter=a>\n3\n</parameter>\n<parameter=b>\n4\n</parameter>\n<parameter=note>\n007\n</parameter>\n"
    "</function>\n</tool_call>"
)


def wait_until_ready(server, log):
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        if ready := re.search(r"ready at (http://\S+)/v1", log.read_text(errors="replace")):
            return ready[1]
        time.sleep(0.1)
    pytest.fail(f"the server did not start:\n{log.read_text(errors='replace')}")


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log.txt"


@contextmanager
def serving(command, log):
    """Gives the address of the server that `command` starts."""
    environment = {"CUESTA_HOME": str(ROOT / "target" / "client-models"), **os.environ, "CUESTA_LOG": "info"}
    with log.open("wb") as stderr:
        server = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stderr=stderr)
    try:
        yield wait_until_ready(server, log)
    finally:
        server.kill()
        server.wait(timeout=60)


def connect(package, kind, address):
    # A proxy that the download needs must not carry loopback requests.
    http = package.DefaultHttpxClient(trust_env=False)
    return kind(base_url=address, api_key=KEY, max_retries=0, timeout=300, http_client=http)


@pytest.fixture(scope="session")
def binary():
    return Path(os.environ.get("CUESTA_BIN") or pytest.fail("set CUESTA_BIN to the cuesta binary, or run scripts/test"))


@pytest.fixture(scope="session")
def starter(binary, log):
    flags = ["--port", "0", "--max-context", "2048", "--parallel", "2", "--api-key", KEY]
    with serving([binary, "serve", STARTER, *flags, "--conversation-disk-mib", "0"], log) as address:
        yield address


@pytest.fixture(scope="session")
def stand_in(binary, tmp_path_factory):
    """The same server over a script, for what the starter model cannot do: think, and write calls as Qwen does."""
    answers = [["<tool_response>", "Seen.\n</think>\n\nIt is 7."], ["", f"Hm.\n</think>\n\nAdding.\n\n{CALL}"]]
    command = [binary.parent / "examples" / "stand_in", json.dumps({"answers": answers, "key": KEY})]
    with serving(command, tmp_path_factory.mktemp("stand-in") / "log.txt") as address:
        yield address


@pytest.fixture(scope="session")
def client(starter):
    return connect(openai, openai.OpenAI, f"{starter}/v1")


@pytest.fixture(scope="session")
def claude(starter):
    return connect(anthropic, anthropic.Anthropic, starter)


@pytest.fixture(scope="session")
def thinking_client(stand_in):
    return connect(openai, openai.OpenAI, f"{stand_in}/v1")


@pytest.fixture(scope="session")
def thinking_claude(stand_in):
    return connect(anthropic, anthropic.Anthropic, stand_in)
