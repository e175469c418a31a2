#!/usr/bin/env python3
"""Runs the workload of `cuesta bench` on llama.cpp, and prints JSON of the same shape."""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from peer_bindings import Context, Library, Model, PeerError
from peer_settings import PeerSettings
from workload import TokenSource, Workload, integer

# What a context with a cache allocates beyond one without, the cache aside.
MARGIN_MIB = 100
SMALLEST_CACHE_MIB = 64


class Benchmark:
    def __init__(self, library: Library, args: argparse.Namespace) -> None:
        self.library = library
        self.workload = Workload.from_arguments(args)
        self.settings: PeerSettings = args.settings
        self.threads: int = args.threads
        self.budget_mib: int | None = args.vram_limit_mib
        self.peak_vram_mib = 0
        began = time.perf_counter()
        self.model = Model(library, args.model, self.settings.layers if self.budget_mib else None)
        self.load_seconds = time.perf_counter() - began
        self.source = TokenSource(self.workload.seed, self.model.vocabulary)

    def open_context(self, cache_mib: int) -> Context:
        tokens, outputs = self.workload.context, max(self.workload.windows)
        return Context(
            self.model, self.settings, tokens=tokens, outputs=outputs, threads=self.threads, cache_mib=cache_mib
        )

    def fit_cache(self) -> int:
        """The MiB of the budget that a context with no cache leaves free after one full batch."""
        if not (self.budget_mib and self.model.has_host_experts):
            return 0
        context = self.open_context(cache_mib=0)
        other_tokens = TokenSource(self.workload.seed + 1, self.model.vocabulary)
        context.read_prompt(other_tokens.take(min(self.settings.ubatch, self.workload.depth)))
        used_mib = self.library.used_vram_mib()
        context.close()
        cache_mib = self.budget_mib - used_mib - MARGIN_MIB
        if cache_mib < SMALLEST_CACHE_MIB:
            raise PeerError(f"{self.settings} takes {used_mib} MiB before any cache; lower its layers or ubatch")
        return cache_mib

    def run(self, context: Context, window: int, count: int, label: str) -> tuple[float, float]:
        """One prompt and `count` decoded tokens; returns the rate of each."""
        prompt, tokens = self.source.take(self.workload.depth), self.source.take(count)
        steps = [tokens[first : first + window] for first in range(0, count, window)]
        context.clear()
        began = time.perf_counter()
        context.read_prompt(prompt)
        read = time.perf_counter()
        for step in steps:
            context.step(step, outputs=len(step))
        rates = len(prompt) / (read - began), count / (time.perf_counter() - read)
        if not all(map(math.isfinite, context.last_logits())):
            raise PeerError("llama.cpp's logits are not finite, so its routing and speed mean nothing")
        if self.budget_mib:
            self.peak_vram_mib = max(self.peak_vram_mib, self.library.used_vram_mib())
        print(f"window {window}, {label}: prompt {rates[0]:.0f} tok/s, decode {rates[1]:.1f} tok/s", file=sys.stderr)
        return rates

    def measure(self) -> dict[str, Any]:
        workload, cache_mib = self.workload, self.fit_cache()
        began = time.perf_counter()
        context = self.open_context(cache_mib)
        load_seconds = self.load_seconds + time.perf_counter() - began
        prompt_rates, decode = [], []
        for window in workload.windows:
            if workload.warmup:
                self.run(context, window, workload.warmup, "warm-up")
            runs = [self.run(context, window, workload.tokens, f"run {n + 1}") for n in range(workload.repeats)]
            prompt_rates += [prompt_rate for prompt_rate, _ in runs]
            decode.append({"window": window, **speed([decode_rate for _, decode_rate in runs])})
        context.close()
        return {
            "version": self.library.api.__version__,
            "device": self.library.gpu_name() if self.budget_mib else f"CPU (threads: {self.threads})",
            "context": workload.context,
            "token_checksum": self.source.checksum,
            "load_seconds": load_seconds,
            "prompt": speed(prompt_rates),
            "decode": decode,
            "peak_vram_mib": self.peak_vram_mib or None,
            "cache_mib": cache_mib,
            "cache_hit_rate": self.library.hit_rate(),
        }


def speed(rates: list[float]) -> dict[str, Any]:
    return {"median": statistics.median(rates), "runs": rates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file, or the first of its shards")
    parser.add_argument("--vram-limit-mib", type=integer(1, 1 << 24), help="without it, the CPU alone is used")
    parser.add_argument("--threads", type=integer(1, 512), default=os.cpu_count() or 1)
    parser.add_argument("--settings", type=PeerSettings.parse, default=PeerSettings(), help="default: %(default)s")
    Workload.add_arguments(parser)
    args = parser.parse_args()
    try:
        library = Library()
        if args.vram_limit_mib and not library.gpu:
            raise PeerError("llama-cpp-python sees no graphics card; build it for one as bench/README.md says")
        print(json.dumps(Benchmark(library, args).measure()), flush=True)
    except PeerError as error:
        sys.exit(f"error: {error}")
    # llama.cpp holds a Python callback for its log, which it must not call once the interpreter has shut down.
    os._exit(0)


if __name__ == "__main__":
    main()
