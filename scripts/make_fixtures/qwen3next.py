"""Makes the tensors of a qwen3next model, which has qwen35moe's layers with another delta net."""

from typing import Any

import numpy as np
import torch
from transformers import Qwen3NextConfig, Qwen3NextForCausalLM

from . import qwen35moe
from .blocks import Tensor
from .qwen import fill


class Weights(qwen35moe.Weights):
    architecture = "qwen3next"
    config_class = Qwen3NextConfig
    model_class = Qwen3NextForCausalLM

    def delta_net(self, module: Any, prefix: str) -> None:
        config, maker = self.config, self.maker
        key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
        keys, inner = key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
        channels = 2 * keys + inner
        qkv, gate = maker.parts(prefix, None, {"attn_qkv": channels, "attn_gate": inner}, (self.width,))
        # A checkpoint has each key head's query, key, values and gates together.
        by_key_head = [part.reshape(key_heads, -1, self.width) for part in (*qkv.split([keys, keys, inner]), gate)]
        rates = maker.add(prefix + "ssm_a", Tensor.floats("F32", -np.geomspace(0.01, 1.5, heads)))
        values = {
            "in_proj_qkvz.weight": torch.cat(by_key_head, dim=1),
            "in_proj_ba.weight": maker.matrix(prefix + "ssm_ba", (2 * heads, self.width)),
            "conv1d.weight": maker.matrix(prefix + "ssm_conv1d", (channels, config.linear_conv_kernel_dim), 2.0, "F32"),
            "A_log": (-rates).log(),
            "dt_bias": maker.vector(prefix + "ssm_dt.bias", heads, 0.0, 0.5),
            "norm.weight": maker.vector(prefix + "ssm_norm", config.linear_value_head_dim),
            "out_proj.weight": maker.matrix(prefix + "ssm_out", (self.width, inner), 0.5),
        }
        fill(module, values)
