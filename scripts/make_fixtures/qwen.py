"""The tensors and keys that Qwen's architectures share."""

from typing import Any

import numpy as np
import torch

from .blocks import Maker, Tensor
from .shapes import Shape


def fill(module: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        parameter = module.get_parameter(name)
        parameter.copy_(value.reshape(parameter.shape))


class Weights:
    """Each method makes one module's tensors."""

    # What the checkpoint's norms lack of the stored ones.
    norm_offset = 1
    # A query head's rows, in head sizes: two with a gate.
    query_parts = 2

    def __init__(self, shape: Shape, model: Any) -> None:
        self.shape = shape
        self.model = model.eval()
        self.config = model.config
        self.maker = Maker(shape.name, shape.kinds)
        self.width = self.config.hidden_size

        table = (self.config.vocab_size, self.width)
        tied = self.config.tie_word_embeddings
        embedding = self.maker.matrix("token_embd", table, 3.0 if tied else 8.0, shape.embedding_kind)
        fill(self.model.model, {"embed_tokens.weight": embedding})
        if not tied:
            fill(self.model, {"lm_head.weight": self.maker.matrix("output", table, 4.0)})

    def parts(self, prefix: str, fused: str, rows: dict[str, int], *shape: int) -> list[Any]:
        return self.maker.parts(prefix, fused if self.shape.fused else None, rows, shape)

    def norm(self, module: Any, name: str, mean: float = 1.0) -> None:
        # Uneven weights, so that a draft layer which reads the state before a norm gives other answers.
        fill(module, {"weight": self.maker.vector(name, self.width, mean, 0.3 * mean) - self.norm_offset})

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
        size = config.head_dim
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
        rows = {"attn_q": self.query_parts * queries, "attn_k": keys, "attn_v": keys}
        query, key, value = self.parts(prefix, "attn_qkv", rows, self.width)
        values = {
            "q_proj.weight": query,
            "k_proj.weight": key,
            "v_proj.weight": value,
            "o_proj.weight": maker.matrix(prefix + "attn_output", (self.width, queries), 2.0),
            "q_norm.weight": maker.vector(prefix + "attn_q_norm", size) - self.norm_offset,
            "k_norm.weight": maker.vector(prefix + "attn_k_norm", size) - self.norm_offset,
        }
        fill(module, values)

    def experts(self, module: Any, prefix: str) -> None:
        config, maker, width = self.config, self.maker, self.width
        count, hidden = config.num_experts, config.moe_intermediate_size
        rows = {"ffn_gate_exps": hidden, "ffn_up_exps": hidden}
        values = {
            "gate.weight": maker.matrix(prefix + "ffn_gate_inp", (count, width), 4.0, self.shape.router_kind),
            "experts.gate_up_proj": torch.cat(self.parts(prefix, "ffn_gate_up_exps", rows, count, width), dim=1),
            "experts.down_proj": maker.matrix(prefix + "ffn_down_exps", (count, width, hidden), 4.0),
        }
        fill(module, values)
        if hasattr(module, "shared_expert"):
            self.shared_expert(module, prefix)

    def shared_expert(self, module: Any, prefix: str) -> None:
        maker, width, shared = self.maker, self.width, self.config.shared_expert_intermediate_size
        logit_shape = (1, width) if self.shape.fused else (width,)
        values = {
            "shared_expert_gate.weight": maker.matrix(prefix + "ffn_gate_inp_shexp", logit_shape, 2.0, "F32"),
            "shared_expert.gate_proj.weight": maker.matrix(prefix + "ffn_gate_shexp", (shared, width)),
            "shared_expert.up_proj.weight": maker.matrix(prefix + "ffn_up_shexp", (shared, width)),
            "shared_expert.down_proj.weight": maker.matrix(prefix + "ffn_down_shexp", (width, shared), 4.0),
        }
        fill(module, values)


def plain_metadata(config: Any) -> dict[str, Any]:
    """The keys of a model with attention and routed experts alone."""
    rope = config.rope_parameters
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": rope["rope_theta"],
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }
    if rope["rope_type"] != "default":
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return keys


def metadata(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    recurrent = [kind == "linear_attention" for kind in config.layer_types]
    keys = plain_metadata(config) | {
        "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
    }
    interval = recurrent.index(False) + 1
    if recurrent == [(layer + 1) % interval > 0 for layer in range(len(recurrent))]:
        keys["full_attention_interval"] = interval
    else:
        keys["attention.recurrent_layers"] = recurrent
    return keys
