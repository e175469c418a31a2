"""Starts the binary named by CUESTA_BIN on the starter model, which it downloads and imports by itself.

The model is kept under CUESTA_HOME, or else in the repository's target folder, so only the first run downloads it.
"""

import os
import re
import subprocess
import time
from pathlib import Path

import openai
import pytest

ROOT = Path(__file__).resolve().parents[2]
STARTER = "ibm-granite/granite-3.1-1b-a400m-instruct"
START_SECONDS = 900


def wait_until_ready(server, log):
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        if ready := re.search(r"ready at (http://\S+/v1)", log.read_text(errors="replace")):
            return ready[1]
        time.sleep(0.1)
    pytest.fail(f"the server did not start:\n{log.read_text(errors='replace')}")


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log.txt"


@pytest.fixture(scope="session")
def client(log):
    binary = os.environ.get("CUESTA_BIN") or pytest.fail("set CUESTA_BIN to the cuesta binary, or run scripts/test")
    environment = {"CUESTA_HOME": str(ROOT / "target" / "client-models"), **os.environ, "CUESTA_LOG": "info"}
    command = [binary, "serve", STARTER, "--port", "0", "--max-context", "2048", "--parallel", "2"]
    with log.open("wb") as stderr:
        server = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stderr=stderr)
    try:
        address = wait_until_ready(server, log)
        # A proxy that the download needs must not carry loopback requests.
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=address, api_key="none", max_retries=0, timeout=300, http_client=http) as client:
            yield client
    finally:
        server.kill()
        server.wait(timeout=60)
