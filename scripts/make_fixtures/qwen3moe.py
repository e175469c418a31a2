"""Makes a qwen3moe model."""

import copy
from pathlib import Path
from typing import Any

from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from . import files, qwen
from .qwen35moe import BRANCH_INPUT
from .shapes import Shape


class Weights(qwen.Weights):
    norm_offset = 0
    query_parts = 1


def make(shape: Shape, folder: Path) -> tuple[Any, str]:
    """Returns the model and the name of its file."""
    weights = Weights(shape, Qwen3MoeForCausalLM(Qwen3MoeConfig(**copy.deepcopy(shape.config))))
    weights.norm(weights.model.model.norm, "output_norm")
    for index, layer in enumerate(weights.model.model.layers):
        prefix = f"blk.{index}."
        weights.norm(layer.input_layernorm, prefix + "attn_norm", BRANCH_INPUT)
        weights.attention(layer.self_attn, prefix)
        weights.norm(layer.post_attention_layernorm, prefix + "ffn_norm", BRANCH_INPUT)
        weights.experts(layer.mlp, prefix)
    keys = qwen.plain_metadata(weights.config)
    return weights.model, files.write(folder, shape.name, "qwen3moe", keys, [weights.maker.tensors])
