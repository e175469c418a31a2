#!/usr/bin/env python3
"""Draws the output of `cuesta bench --steps ... --json` as SVG: prompt and decode speed by depth."""

from __future__ import annotations

import argparse
import json
import math
import sys
from html import escape
from pathlib import Path

Step = dict[str, float]

WIDTH, LEFT, RIGHT = 720, 64, 688
TOP, PANEL, GAP = 64, 150, 64
PANELS = (("prompt", "Prompt, tok/s", "#1f6fb2"), ("decode", "Decode, tok/s", "#b8530f"))


def read_steps(text: str) -> list[Step]:
    """Each step has a line of its own, so a run that was cut short can be drawn too."""
    lines = [json.loads(line) for line in text.splitlines() if line.strip()]
    steps = [line for line in lines if isinstance(line, dict) and isinstance(line.get("decode"), float | int)]
    if len({step["depth"] for step in steps}) < 2:
        raise ValueError("it has fewer than two steps")
    return steps


def label(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#333") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def short(tokens: float) -> str:
    if tokens >= 1_000_000:
        return f"{tokens / (1 << 20):.2g}M"
    return f"{tokens / 1024:.0f}K" if tokens >= 1024 else f"{tokens:.0f}"


def tick(highest: float) -> float:
    """The least round number of which four reach past `highest`, with room for a label."""
    least = max(highest, 1e-3) * 1.15 / 4
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 2.5, 5, 10) if factor * power >= least)


def panel(steps: list[Step], top: int, key: str, name: str, colour: str) -> list[str]:
    depths = [math.log(step["depth"]) for step in steps]
    xs = [LEFT + 24 + (depth - min(depths)) / (max(depths) - min(depths)) * (RIGHT - LEFT - 48) for depth in depths]
    unit, bottom = tick(max(step[key] for step in steps)), top + PANEL
    points = [(x, bottom - step[key] / (4 * unit) * PANEL) for x, step in zip(xs, steps, strict=True)]
    parts = [label(LEFT, top - 12, name, "start", colour)]
    for index in range(5):
        level = bottom - index * PANEL / 4
        parts.append(f'<path d="M{LEFT} {level:.1f}H{RIGHT}" stroke="#ddd"/>')
        parts.append(label(LEFT - 8, level + 4, f"{index * unit:,g}", "end"))
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
    labelled = -math.inf
    for (x, y), step in zip(points, steps, strict=True):
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>')
        if x - labelled >= 40 and (xs[-1] - x >= 40 or x == xs[-1]):
            parts += [label(x, y - 9, f"{step[key]:,.0f}", colour=colour), label(x, bottom + 18, short(step["depth"]))]
            labelled = x
    return parts


def draw(steps: list[Step], title: str) -> str:
    height = TOP + len(PANELS) * (PANEL + GAP) - 12
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif"'
        ' font-size="12">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        label(WIDTH / 2, 22, title),
        label(WIDTH / 2, height - 12, "Depth in tokens, on a logarithmic scale"),
    ]
    for index, (key, name, colour) in enumerate(PANELS):
        parts += panel(steps, TOP + index * (PANEL + GAP), key, name, colour)
    return "\n".join([*parts, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the saved output")
    parser.add_argument("--title", default="Speed by depth")
    args = parser.parse_args()
    try:
        print(draw(read_steps(args.results.read_text(encoding="utf-8-sig")), args.title))
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"error: cannot draw {args.results}: {error}; it must be the output of cuesta bench --steps --json")


if __name__ == "__main__":
    main()
