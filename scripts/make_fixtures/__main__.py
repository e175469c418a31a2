"""Makes tests/fixtures: small random models, and what transformers computes from the weights that they hold.

pip install -r scripts/make_fixtures/requirements.txt
python -m scripts.make_fixtures
"""

import shutil
from pathlib import Path

import torch

from . import checkpoint, drafts, expected, granitemoe, images, qwen3moe, qwen3next, qwen4exp, qwen35moe
from .shapes import (
    CHECKPOINT,
    QWEN3_MOE,
    QWEN3_NEXT,
    QWEN35_CHECKPOINT,
    QWEN35_LOW,
    QWEN35_NVFP4,
    QWEN35_ODD,
    QWEN35_WIDE,
    QWEN_SHAPES,
)

FOLDER = Path(__file__).resolve().parents[2] / "tests" / "fixtures"
# The fixtures that get a draft layer, and whether its attention is sparse. The published layer's is not.
DRAFTED = {"qwen-fused": False, "qwen-odd": True}


def main() -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    qwen4exp.prefer_earlier_blocks()
    (FOLDER / "drafts").mkdir(parents=True, exist_ok=True)
    for shape in QWEN_SHAPES:
        model, file = qwen4exp.make(shape, FOLDER)
        expected.write(FOLDER / f"{shape.name}.json", model, file)
        if shape.name in DRAFTED:
            drafts.make(shape, FOLDER / "drafts", DRAFTED[shape.name])
    for shape, sidecar in (QWEN35_WIDE, False), (QWEN35_ODD, True), (QWEN35_NVFP4, False), (QWEN35_LOW, False):
        model, file = qwen35moe.make(qwen35moe.Weights(shape), FOLDER, sidecar)
        expected.write(FOLDER / f"{shape.name}.json", model, file)
    expected.write(FOLDER / "qwen3next.json", *qwen35moe.make(qwen3next.Weights(QWEN3_NEXT), FOLDER, sidecar=False))
    expected.write(FOLDER / "qwen3moe.json", *qwen3moe.make(QWEN3_MOE, FOLDER))
    model, file = granitemoe.make(FOLDER)
    expected.write(FOLDER / "granite.json", model, file)
    images.make(FOLDER / "pictures")

    for weights in qwen4exp.Weights(CHECKPOINT), qwen35moe.Weights(QWEN35_CHECKPOINT):
        name = weights.shape.name
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        checkpoint.make(weights.model, FOLDER / name)
        expected.write(FOLDER / f"{name}.json", weights.model, name)


if __name__ == "__main__":
    main()
