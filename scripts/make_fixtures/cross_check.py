"""Has llama.cpp quantise a small model, then scores each file in llama.cpp and in cuesta, both in f32.

It shows that cuesta reads names, keys and tensor orders as llama.cpp does. It needs llama-cpp-python, but no torch.
"""

import argparse
import ctypes
import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

KINDS = ["MOSTLY_Q8_0", "MOSTLY_Q4_K_M"]
LIMIT = 0.001
TOP = 8


def rewrite(api: Any, source: Path, target: Path, kind: str) -> None:
    settings = api.llama_model_quantize_default_params()
    settings.ftype, settings.allow_requantize, settings.nthread = getattr(api, f"LLAMA_FTYPE_{kind}"), True, 1
    if api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        sys.exit(f"llama.cpp cannot rewrite {source} as {kind}")


def peer_scores(api: Any, model: Path, tokens: list[int]) -> Any:
    cache = api.GGML_TYPE_F32
    settings = {"n_threads": 1, "n_threads_batch": 1, "type_k": cache, "type_v": cache, "verbose": False}
    peer = api.Llama(str(model), n_ctx=len(tokens), logits_all=True, **settings)
    peer.eval(tokens)
    logits = peer.scores[: len(tokens)].astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def mean_difference(api: Any, cuesta: str, model: Path, cases: Path) -> float:
    # llama.cpp rounds the input of any matrix that is not F32, so it gets the same weights widened. It never rewrites
    # a router, which must be F32 already.
    widened = model.with_name("widened.gguf")
    rewrite(api, model, widened, "ALL_F32")
    flags = ["--cases", str(cases), "--top", str(TOP), "--device", "cpu", "--precision", "f32"]
    found = subprocess.run([cuesta, "score", str(model), *flags], stdout=subprocess.PIPE, check=True, timeout=600)
    differences = []
    for case, ours in zip(json.loads(cases.read_bytes())["cases"], json.loads(found.stdout)["cases"], strict=True):
        theirs = peer_scores(api, widened, case["tokens"])
        rows = zip(ours["top"], theirs, strict=True)
        differences += [abs(row[token] - value) for top, row in rows for token, value in top]
    return float(np.mean(differences))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("cases", type=Path, help="a fixture's JSON file, for its tokens")
    parser.add_argument("--cuesta", default="target/release/cuesta", help="the binary")
    arguments = parser.parse_args()
    api = importlib.import_module("llama_cpp")
    api.llama_backend_init()
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        for kind in KINDS:
            model = Path(folder) / f"{kind}.gguf"
            rewrite(api, arguments.model, model, kind)
            mean = mean_difference(api, arguments.cuesta, model, arguments.cases)
            print(f"{kind}: mean difference {mean:.2g}, limit {LIMIT}")
            passed &= mean <= LIMIT
    sys.exit(0 if passed else "cuesta and llama.cpp disagree")


if __name__ == "__main__":
    main()
