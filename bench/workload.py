"""What both engines are fed. `cuesta bench` defines it; a checksum shows that this copy agrees."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass

MAX_TOKENS = 1 << 24
MAX_WINDOW = 8
BITS_64 = (1 << 64) - 1


def integer(least: int, most: int) -> Callable[[str], int]:
    """An argparse type for a whole number in a range."""

    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def integers(least: int, most: int) -> Callable[[str], list[int]]:
    """An argparse type for such numbers, separated by commas."""
    return lambda text: [integer(least, most)(part) for part in text.split(",")]


@dataclass(frozen=True)
class Workload:
    depth: int
    warmup: int
    tokens: int
    repeats: int
    windows: list[int]
    seed: int

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument_group("workload").add_argument
        add("--depth", type=integer(1, MAX_TOKENS), default=4096, help="tokens in each run's prompt")
        add("--warmup", type=integer(0, MAX_TOKENS), default=512, help="tokens in each window's untimed run")
        add("--tokens", type=integer(1, MAX_TOKENS), default=256, help="tokens decoded in each timed run")
        add("--repeats", type=integer(1, 1000), default=3, help="timed runs for each window")
        add("--window", type=integers(1, MAX_WINDOW), default=[1], metavar="N[,N]", help="tokens in a step")
        add("--seed", type=integer(0, BITS_64), default=0, help="chooses the tokens")

    @staticmethod
    def from_arguments(args: argparse.Namespace) -> Workload:
        return Workload(args.depth, args.warmup, args.tokens, args.repeats, args.window, args.seed)

    def flags(self) -> list[str]:
        """The same workload, for `cuesta bench` or `peer.py`."""
        numbers = [f"--{name}={getattr(self, name)}" for name in ("depth", "warmup", "tokens", "repeats", "seed")]
        return [*numbers, "--window=" + ",".join(map(str, self.windows))]

    @property
    def context(self) -> int:
        """Enough for the longest run, rounded up as llama.cpp would."""
        needed = self.depth + max(self.tokens, self.warmup) + 1
        return -(-needed // 256) * 256


class TokenSource:
    """SplitMix64, modulo the vocabulary."""

    def __init__(self, seed: int, vocabulary: int) -> None:
        self._state = seed
        self._vocabulary = vocabulary
        self.checksum = 0

    def take(self, count: int) -> list[int]:
        return [self._draw() for _ in range(count)]

    def _draw(self) -> int:
        self._state = bits = (self._state + 0x9E3779B97F4A7C15) & BITS_64
        bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & BITS_64
        bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & BITS_64
        token = (bits ^ (bits >> 31)) % self._vocabulary
        self.checksum = (self.checksum * 31 + token) & 0xFFFFFFFF
        return token
