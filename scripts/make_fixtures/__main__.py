"""Makes tests/fixtures: small random models, and what transformers computes from the weights that they hold.

pip install -r scripts/make_fixtures/requirements.txt
python -m scripts.make_fixtures
"""

import shutil
from pathlib import Path

import torch

from . import checkpoint, drafts, expected, granitemoe, qwen4exp
from .shapes import CHECKPOINT, QWEN_SHAPES

FOLDER = Path(__file__).resolve().parents[2] / "tests" / "fixtures"
# The fixtures that get a draft layer, and whether its attention is sparse. The published layer's is not.
DRAFTED = {"qwen-fused": False, "qwen-odd": True}


def main() -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    qwen4exp.prefer_earlier_blocks()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for shape in QWEN_SHAPES:
        model, file = qwen4exp.make(shape, FOLDER)
        expected.write(FOLDER / f"{shape.name}.json", model, file)
        if shape.name in DRAFTED:
            drafts.make(shape, FOLDER / "drafts", DRAFTED[shape.name])
    model, file = granitemoe.make(FOLDER)
    expected.write(FOLDER / "granite.json", model, file)

    shutil.rmtree(FOLDER / CHECKPOINT.name, ignore_errors=True)
    model = checkpoint.make(CHECKPOINT, FOLDER / CHECKPOINT.name)
    expected.write(FOLDER / f"{CHECKPOINT.name}.json", model, CHECKPOINT.name)


if __name__ == "__main__":
    main()
