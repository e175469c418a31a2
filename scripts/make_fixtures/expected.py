"""Runs a model on the test cases and writes down its answers."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from . import text

CASES = {
    "short": "The river is",
    "chat": "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n",
    "documents": "<|endoftext|>Water runs to the sea.<|endoftext|><|endoftext|>A<|endoftext|>Añil, 42 and a hill.\n",
    "long": (
        "A cuesta is a hill with one gentle slope and one steep face. It forms where tilted beds of hard and soft rock "
        "wear at different rates: the river cuts into the soft bed, and the hard one is left standing above it. "
        "Walking up the long side takes an hour; the way down, by 312 steps, takes ten minutes.<|endoftext|>"
        "def height(dip, run):\n    return run * tan(dip)\n\nprint(height(0.07, 2400))\n"
    ),
}
TOP = 8
GREEDY = 16


def log_probabilities(model: Any, tokens: list[int]) -> Any:
    return model(torch.tensor([tokens]), use_cache=False).logits[0].double().log_softmax(-1)


def best(rows: Any) -> list[Any]:
    values, ids = rows.topk(TOP)
    pairs = zip(ids.tolist(), values.tolist(), strict=True)
    return [[[token, round(value, 4)] for token, value in zip(*row, strict=True)] for row in pairs]


def run_case(model: Any, name: str, prompt: str) -> dict[str, Any]:
    tokenizer = text.tokenizer()
    tokens = tokenizer.encode(prompt).ids
    top = best(log_probabilities(model, tokens))
    greedy: list[int] = []
    margins = []
    while len(greedy) < GREEDY and not {text.END_OF_TEXT, text.END_OF_TURN} & set(greedy):
        values, ids = log_probabilities(model, tokens + greedy)[-1].topk(2)
        greedy.append(int(ids[0]))
        margins.append(round(float(values[0] - values[1]), 4))
    continuation = {"greedy": greedy, "greedy_margin": margins, "greedy_text": tokenizer.decode(greedy)}
    return {"name": name, "text": prompt, "tokens": tokens, "top": top, **continuation}


def write(path: Path, model: Any, file: str) -> None:
    source = f"transformers {transformers.__version__}, fp32, on the file's own weights dequantised"
    cases = ",\n".join(json.dumps(run_case(model, *case), separators=(",", ":")) for case in CASES.items())
    path.write_text(f'{{"model":"{file}","source":"{source}","cases":[\n{cases}\n]}}\n', encoding="utf-8")
    print(path.name)
