"""Random tensors in GGUF's types, each with the values that its bytes stand for."""

import itertools
import zlib
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import torch

# Type id, values and bytes in a block, for the types that the gguf package lacks.
NEWER_TYPES = {"Q2_0": (42, 64, 18), "FP8": (43, 1, 1)}
# Where a block keeps its f16 scale and, if it has one, its f16 offset. Other types have the scale alone, first.
SCALE_PLACES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2)}
SCALE_PLACES["Q6_K"] = (208,)
# The root mean square of the sixteen 4-bit floats.
FP4_SPREAD = 2.93


@dataclass
class Tensor:
    kind: str
    stored: Any  # bytes, with the shape of `values` but for the last axis
    values: Any

    @staticmethod
    def floats(kind: str, values: Any) -> "Tensor":
        dtype = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "FP8": torch.float8_e4m3fn}[kind]
        rounded = torch.tensor(values).to(dtype).contiguous()
        return Tensor(kind, rounded.view(torch.uint8).numpy(), rounded.float().numpy())


def layout(kind: str) -> tuple[int, int, int]:
    """A type's id, and the values and bytes in its block."""
    if kind in NEWER_TYPES:
        return NEWER_TYPES[kind]
    known = gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[known]
    return int(known), values, size


def decode(kind: str, blocks: Any) -> Any:
    if kind == "Q2_0":
        quants = (blocks[:, 2:, None] >> np.arange(0, 8, 2, dtype=np.uint8)) & 3
        return blocks[:, :2].copy().view(np.float16).astype(np.float32) * (
            quants.reshape(-1, 64).astype(np.float32) - 1
        )
    return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[kind])


def with_scales(kind: str, blocks: Any, scales: list[Any]) -> Any:
    blocks = blocks.copy()
    for place, scale in zip(SCALE_PLACES.get(kind, (0,)), scales, strict=False):
        half = np.broadcast_to(scale, len(blocks)).astype(np.float16)
        if kind == "IQ1_M":
            # Its scale is spread over the top nibbles of four 16-bit words.
            for nibble in range(4):
                bits = ((half.view(np.uint16) >> 4 * nibble) & 15).astype(np.uint8)
                blocks[:, 49 + 2 * nibble] = blocks[:, 49 + 2 * nibble] & 15 | bits << 4
        else:
            blocks[:, place : place + 2] = half[:, None].view(np.uint8)
    return blocks


class Maker:
    """Collects a model's tensors, taking each matrix's type in turn from those in `kinds` that fit its rows."""

    def __init__(self, name: str, kinds: str) -> None:
        self.random = np.random.default_rng(zlib.crc32(name.encode()))
        self.kinds = itertools.cycle(kinds.split())
        self.tensors: dict[str, Tensor] = {}

    def add(self, name: str, tensor: Tensor) -> Any:
        self.tensors[name if name.endswith(("ssm_a", ".bias", "scale", ".1")) else f"{name}.weight"] = tensor
        return torch.tensor(tensor.values)

    def vector(self, name: str, size: int, mean: float = 1.0, spread: float = 0.2) -> Any:
        return self.add(name, Tensor.floats("F32", self.random.normal(mean, spread, size)))

    def matrix(self, name: str, shape: tuple[int, ...], gain: float = 1.0, kind: str | None = None) -> Any:
        """A matrix that multiplies the size of a random input by `gain`."""
        kind = kind or next(kind for kind in self.kinds if shape[-1] % layout(kind)[1] == 0)
        spread = gain / shape[-1] ** 0.5
        _, values, size = layout(kind)
        if values == 1:
            return self.add(name, Tensor.floats(kind, self.random.normal(0, spread, shape)))
        # Random bytes cover every quantised value. Only the scales are chosen, to set the mean and the spread.
        blocks = self.random.integers(0, 256, (np.prod(shape) // values, size), dtype=np.uint8)
        if kind in ("MXFP4", "NVFP4"):
            return self.fp4_matrix(name, kind, blocks, shape, spread)
        offset = 0.0
        if len(SCALE_PLACES.get(kind, ())) == 2:
            means = [decode(kind, with_scales(kind, blocks, unit)).mean() for unit in ([1, 0], [0, 1])]
            offset = -means[0] / means[1]
        scale = spread / np.sqrt((decode(kind, with_scales(kind, blocks, [1, offset])) ** 2).mean())
        scales = scale * self.random.choice([-1, 1], len(blocks)) * self.random.uniform(0.7, 1.3, len(blocks))
        blocks = with_scales(kind, blocks, [scales, scales * offset])
        return self.add(name, Tensor(kind, blocks.reshape(*shape[:-1], -1), decode(kind, blocks).reshape(shape)))

    def fp4_matrix(self, name: str, kind: str, blocks: Any, shape: tuple[int, ...], spread: float) -> Any:
        """Blocks have 8-bit scales. NVFP4 also gets the tensors that llama.cpp's converter writes beside it."""
        if kind == "MXFP4":
            blocks[:, 0] = round(127 + np.log2(spread / FP4_SPREAD)) + self.random.integers(-2, 1, len(blocks))
            return self.add(name, Tensor(kind, blocks.reshape(*shape[:-1], -1), decode(kind, blocks).reshape(shape)))
        # From 64 to 448, as a quantiser fills the range.
        blocks[:, :4] = self.random.integers(0x68, 0x7F, (len(blocks), 4))
        values = self.add(name, Tensor(kind, blocks.reshape(*shape[:-1], -1), decode(kind, blocks).reshape(shape)))
        count = shape[0] if len(shape) == 3 else 1
        scales = spread / float(values.std()) * self.random.uniform(0.5, 1.3, count)
        self.vector(f"{name}.input_scale", count, 0.02, 0.001)
        return values * self.add(f"{name}.scale", Tensor.floats("F32", scales)).reshape(-1, *[1] * (len(shape) - 1))

    def parts(self, prefix: str, fused: str | None, rows: dict[str, int], shape: tuple[int, ...]) -> list[Any]:
        """Matrices that share an input, stored apart or as the tensor `fused`. `shape` lacks the rows."""
        *stack, columns = shape
        if fused is None:
            return [self.matrix(prefix + name, (*stack, count, columns)) for name, count in rows.items()]
        whole = self.matrix(prefix + fused, (*stack, sum(rows.values()), columns))
        return list(whole.split(list(rows.values()), dim=-2))
