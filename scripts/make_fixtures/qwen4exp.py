"""Makes a qwen4exp model's tensors as a GGUF holds them, and loads their values into transformers."""

import copy
import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.models.qwen4_exp import configuration_qwen4_exp, modeling_qwen4_exp

from . import files
from .blocks import Maker, Tensor
from .shapes import Shape


def prefer_earlier_blocks() -> None:
    """transformers leaves the order of tied blocks open, unless asked."""
    select = functools.partial(modeling_qwen4_exp.select_topk_indices, deterministic=True)
    modeling_qwen4_exp.select_topk_indices = select


def fill(module: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        parameter = module.get_parameter(name)
        parameter.copy_(value.reshape(parameter.shape))


class Weights:
    """Each method makes one module's tensors. The checkpoint's norms are the stored ones less 1."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.config = configuration_qwen4_exp.Qwen4ExpTextConfig(**copy.deepcopy(shape.config))
        self.model = modeling_qwen4_exp.Qwen4ExpForCausalLM(self.config).eval()
        self.maker = Maker(shape.name, shape.kinds)
        self.width = self.config.hidden_size
        self.streams = self.width * self.config.hc_count

        table = (self.config.vocab_size, self.width)
        tied = self.config.tie_word_embeddings
        fill(self.model.model, {"embed_tokens.weight": self.maker.matrix("token_embd", table, 3.0 if tied else 8.0)})
        if not tied:
            fill(self.model, {"lm_head.weight": self.maker.matrix("output", table, 4.0)})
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

    def parts(self, prefix: str, fused: str, rows: dict[str, int], *shape: int) -> list[Any]:
        return self.maker.parts(prefix, fused if self.shape.fused else None, rows, shape)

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

    def delta_net(self, module: Any, prefix: str) -> None:
        config, maker = self.config, self.maker
        key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
        keys, inner = 2 * key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim

        def regrouped(tensor: Any, start: int = 0) -> Any:
            """Value heads that share a key head are adjacent in a checkpoint, and `key_heads` apart in a GGUF."""
            moved = tensor[start:].reshape(heads // key_heads, key_heads, -1).transpose(0, 1)
            return torch.cat([tensor[:start], moved.reshape(tensor[start:].shape)])

        qkv, gate = self.parts(prefix, "attn_qkv_gate", {"attn_qkv": keys + inner, "attn_gate": inner}, self.width)
        beta, alpha = self.parts(prefix, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}, self.width)
        taps = maker.matrix(prefix + "ssm_conv1d", (keys + inner, config.linear_conv_kernel_dim), 2.0, "F32")
        rates = maker.add(prefix + "ssm_a", Tensor.floats("F32", -np.geomspace(0.01, 1.5, heads)))
        values = {
            "in_proj_qkv.weight": regrouped(qkv, keys),
            "in_proj_z.weight": regrouped(gate),
            "in_proj_b.weight": regrouped(beta),
            "in_proj_a.weight": regrouped(alpha),
            "conv1d.weight": regrouped(taps, keys),
            "A_log": regrouped((-rates).log()),
            "dt_bias": regrouped(maker.vector(prefix + "ssm_dt.bias", heads, 0.0, 0.5)),
            "norm.weight": maker.vector(prefix + "ssm_norm", config.linear_value_head_dim),
            "out_proj.weight": regrouped(maker.matrix(prefix + "ssm_out", (self.width, inner), 0.5).T).T,
        }
        fill(module, values)

    def attention(self, module: Any, prefix: str) -> None:
        config, maker = self.config, self.maker
        size, index_size = config.head_dim, config.indexer_head_dim
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
        rows = {"attn_q": 2 * queries, "attn_k": keys, "attn_v": keys}
        query, key, value = self.parts(prefix, "attn_qkv", rows, self.width)
        rows = {"q_proj": config.indexer_n_heads * index_size, "k_proj": index_size}
        values = {
            "q_proj.weight": query,
            "k_proj.weight": key,
            "v_proj.weight": value,
            "o_proj.weight": maker.matrix(prefix + "attn_output", (self.width, queries), 2.0),
            "q_norm.weight": maker.vector(prefix + "attn_q_norm", size) - 1,
            "k_norm.weight": maker.vector(prefix + "attn_k_norm", size) - 1,
            "indexer.index_qk_proj.weight": torch.cat(maker.parts(prefix + "indexer.", None, rows, (self.width,))),
            "indexer.q_layernorm.weight": maker.vector(prefix + "indexer.q_norm", index_size) - 1,
            "indexer.k_layernorm.weight": maker.vector(prefix + "indexer.k_norm", index_size) - 1,
        }
        fill(module, values)

    def experts(self, module: Any, prefix: str) -> None:
        config, maker, width = self.config, self.maker, self.width
        count, hidden, shared = config.num_experts, config.moe_intermediate_size, config.shared_expert_intermediate_size
        rows = {"ffn_gate_exps": hidden, "ffn_up_exps": hidden}
        logit_shape = (1, width) if self.shape.fused else (width,)
        values = {
            "gate.weight": maker.matrix(prefix + "ffn_gate_inp", (count, width), 4.0, "BF16"),
            "experts.gate_up_proj": torch.cat(self.parts(prefix, "ffn_gate_up_exps", rows, count, width), dim=1),
            "experts.down_proj": maker.matrix(prefix + "ffn_down_exps", (count, width, hidden), 4.0),
            "shared_expert_gate.weight": maker.matrix(prefix + "ffn_gate_inp_shexp", logit_shape, 2.0, "F32"),
            "shared_expert.gate_proj.weight": maker.matrix(prefix + "ffn_gate_shexp", (shared, width)),
            "shared_expert.up_proj.weight": maker.matrix(prefix + "ffn_up_shexp", (shared, width)),
            "shared_expert.down_proj.weight": maker.matrix(prefix + "ffn_down_shexp", (width, shared), 4.0),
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
    config, rope = weights.config, weights.config.rope_parameters
    recurrent = [kind == "linear_attention" for kind in config.layer_types]
    ngram_layer = config.ple_layer_ids[0] - 1
    hashing = weights.model.model.layers[ngram_layer].ple.ple_embedding
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "attention.compress_ratios": [0 if flag else config.indexer_compress_ratio for flag in recurrent],
        "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
        "rope.freq_base": rope["rope_theta"],
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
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
    interval = recurrent.index(False) + 1
    if recurrent == [(layer + 1) % interval > 0 for layer in range(len(recurrent))]:
        keys["full_attention_interval"] = interval
    else:
        keys["attention.recurrent_layers"] = recurrent
    if rope["rope_type"] != "default":
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return keys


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
