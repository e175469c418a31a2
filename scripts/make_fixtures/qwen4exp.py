"""Makes a qwen4exp model's tensors as a GGUF holds them, and loads their values into transformers."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
from transformers.models.qwen4_exp import configuration_qwen4_exp, modeling_qwen4_exp

from . import files, qwen
from .blocks import Tensor
from .qwen import fill
from .shapes import Shape


def prefer_earlier_blocks() -> None:
    """transformers leaves the order of tied blocks open, unless asked."""
    select = functools.partial(modeling_qwen4_exp.select_topk_indices, deterministic=True)
    modeling_qwen4_exp.select_topk_indices = select


class Weights(qwen.Weights):
    def __init__(self, shape: Shape) -> None:
        config = configuration_qwen4_exp.Qwen4ExpTextConfig(**copy.deepcopy(shape.config))
        super().__init__(shape, modeling_qwen4_exp.Qwen4ExpForCausalLM(config))
        self.streams = self.width * self.config.hc_count
        self.hyper_connection(self.model.model.hyper_connection_mixer, "output_hc_")
        for index, layer in enumerate(self.model.model.layers):
            prefix = f"blk.{index}."
            if index + 1 in self.config.ple_layer_ids:
                self.ngrams(layer.ple, prefix)
            self.hyper_connection(layer.attn_hyper_connection, prefix + "hc_attn_")
            if self.config.layer_types[index] == "linear_attention":
                self.delta_net(layer.linear_attn, prefix)
            else:
                self.attention(layer.self_attn, prefix)
            self.hyper_connection(layer.mlp_hyper_connection, prefix + "hc_ffn_")
            self.experts(layer.mlp, prefix)

    def hyper_connection(self, module: Any, prefix: str) -> None:
        rank = self.config.hc_lowrank
        if module.block_inject_weight is None:
            down = self.maker.matrix(prefix + "down", (rank, self.streams))
        else:
            rows = {"down": rank, "inject": self.config.hc_count}
            down, inject = self.parts(prefix, "down_inject", rows, self.streams)
            fill(module, {"block_inject_weight.weight": inject})
        values = {
            "hc_norm.weight": self.maker.vector(prefix + "norm", self.streams) - 1,
            "input_mix_weight_down.weight": down,
            "input_mix_weight_up.weight": self.maker.matrix(prefix + "up", (self.streams, rank), 4.0),
        }
        fill(module, values)

    def attention(self, module: Any, prefix: str) -> None:
        super().attention(module, prefix)
        maker, index_size = self.maker, self.config.indexer_head_dim
        rows = {"q_proj": self.config.indexer_n_heads * index_size, "k_proj": index_size}
        values = {
            "indexer.index_qk_proj.weight": torch.cat(maker.parts(prefix + "indexer.", None, rows, (self.width,))),
            "indexer.q_layernorm.weight": maker.vector(prefix + "indexer.q_norm", index_size) - 1,
            "indexer.k_layernorm.weight": maker.vector(prefix + "indexer.k_norm", index_size) - 1,
        }
        fill(module, values)

    def ngrams(self, module: Any, prefix: str) -> None:
        config, maker, shape = self.config, self.maker, self.shape
        rows, size = module.ple_embedding.ngram_embedding.weight.shape
        scale = (
            maker.add("per_layer_token_embd.scale", Tensor.floats("F32", [0.03])) if shape.table_kind == "FP8" else 1
        )
        names = [f"ple_ngram_embd.{part}" for part in range(shape.table_parts)]
        names = names if len(names) > 1 else ["per_layer_token_embd"]
        gain = 0.5 * size**0.5 / float(scale)
        table = [maker.matrix(name, (rows // len(names), size), gain, shape.table_kind) for name in names]
        taps = (self.streams, config.ple_conv_kernel_size)
        values = {
            "ple_embedding.ngram_embedding.weight": torch.cat(table) * scale,
            "key_proj.weight": maker.matrix(prefix + "ple_key", (self.streams, config.ple_embed_dim)),
            "value_proj.weight": maker.matrix(prefix + "ple_value", (self.width, config.ple_embed_dim)),
            "conv1d.weight": maker.matrix(prefix + "ple_conv1d", taps, 0.5, "F16"),
        }
        for role in ("key", "query", "conv"):
            values[f"norm_{role}.weight"] = maker.vector(f"{prefix}ple_norm_{role}", self.streams) - 1
        fill(module, values)


def metadata(weights: Weights) -> dict[str, Any]:
    config = weights.config
    recurrent = [kind == "linear_attention" for kind in config.layer_types]
    ngram_layer = config.ple_layer_ids[0] - 1
    hashing = weights.model.model.layers[ngram_layer].ple.ple_embedding
    return qwen.metadata(config) | {
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "attention.compress_ratios": [0 if flag else config.indexer_compress_ratio for flag in recurrent],
        "hyper_connection.count": config.hc_count,
        "hyper_connection.low_rank": config.hc_lowrank,
        "embedding_length_per_layer_input": hashing.ngram_embedding.embedding_dim,
        "ple.layers": [ngram_layer],
        "ple.ngram_size": config.ngram_size,
        "ple.heads_per_ngram": config.heads_per_ngram,
        "ple.conv_kernel": config.ple_conv_kernel_size,
        "ple.eos_token_id": config.eos_token_id,
        "ple.layer_multipliers": hashing.layer_multipliers.numpy(),
        "ple.head_offsets": hashing.ngram_heads_offsets.numpy(),
        "ple.head_vocab_sizes": hashing.ngram_heads_vocab_sizes.numpy(),
    }


def make(shape: Shape, folder: Path) -> tuple[Any, str]:
    """Returns the model and the name of its first file."""
    weights = Weights(shape)
    tensors = list(weights.maker.tensors.items())
    # As in some releases, the first of several shards has no tensors, and layers span shards.
    holders = max(shape.shards - 1, 1)
    shards = [dict(tensors[index::holders]) for index in range(holders)]
    if shape.shards > 1:
        shards.insert(0, {})
    return weights.model, files.write(folder, shape.name, "qwen4exp", metadata(weights), shards)
