"""The Qwen fixtures. Each differs from the published models, and from the others, wherever it can."""

from dataclasses import dataclass
from typing import Any

from . import text


@dataclass
class Shape:
    name: str
    config: dict[str, Any]
    kinds: str = "F32"
    table_kind: str = "F32"
    router_kind: str = "BF16"
    embedding_kind: str | None = None
    fused: bool = False
    shards: int = 1
    table_parts: int = 1


def config(layers: str, rotated: int, head_dim: int, rope: dict[str, Any], **sizes: Any) -> dict[str, Any]:
    """`layers` has a `d` for each delta net and an `a` for each attention layer."""
    pairs = rotated // 2
    sections = [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3]
    rope = {"rope_type": "default", "partial_rotary_factor": rotated / head_dim, "mrope_section": sections, **rope}
    return {
        "vocab_size": text.VOCABULARY,
        "eos_token_id": text.END_OF_TEXT,
        "max_position_embeddings": 2048,
        "num_hidden_layers": len(layers),
        "layer_types": ["linear_attention" if kind == "d" else "full_attention" for kind in layers],
        "head_dim": head_dim,
        "rope_parameters": {"mrope_interleaved": True, **rope},
        **sizes,
    }


def delta_net(key_heads: int, key_size: int, value_heads: int, value_size: int, taps: int = 4) -> dict[str, Any]:
    keys = {"linear_num_key_heads": key_heads, "linear_key_head_dim": key_size, "linear_conv_kernel_dim": taps}
    return {**keys, "linear_num_value_heads": value_heads, "linear_value_head_dim": value_size}


def attention(heads: int, kv_heads: int) -> dict[str, Any]:
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads}


def indexer(heads: int, size: int, block: int, budget: int) -> dict[str, Any]:
    return {
        "indexer_kv_heads": 1,
        "indexer_n_heads": heads,
        "indexer_head_dim": size,
        "indexer_compress_ratio": block,
        "indexer_budget": budget,
    }


def experts(count: int, used: int, width: int, shared_width: int) -> dict[str, Any]:
    widths = {"moe_intermediate_size": width, "shared_expert_intermediate_size": shared_width}
    return {"num_experts": count, "num_experts_per_tok": used, **widths}


def residual(width: int, streams: int, rank: int) -> dict[str, Any]:
    return {"hidden_size": width, "hc_count": streams, "hc_lowrank": rank, "output_gate_type": "sigmoid"}


def ngrams(layer: int, order: int, heads: int, row: int, taps: int = 4) -> dict[str, Any]:
    sizes = {"ngram_size": order, "heads_per_ngram": heads, "ple_embed_dim": (order - 1) * heads * row}
    table = {"ngram_vocab_size_base": 100, "split_ngram_parts": 4}
    return {"ple_layer_ids": [layer + 1], "ple_conv_kernel_size": taps, **table, **sizes}


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}

QWEN_SHAPES = [
    Shape(
        "qwen-fused",
        config(
            "dada", 32, 64, {"rope_theta": 1e5},
            **residual(96, 3, 32), **delta_net(2, 32, 6, 32), **attention(3, 1), **indexer(3, 32, 4, 32),
            **experts(13, 3, 32, 64), **ngrams(2, 3, 3, 32),
        ),
        kinds="Q8_0 Q4_0 Q5_1 IQ4_NL Q5_0 Q4_1 Q8_0",
        table_kind="Q8_0",
        fused=True,
    ),
    Shape(
        "qwen-sharded",
        config(
            "dda", 64, 128, YARN,
            **residual(256, 2, 64), **delta_net(1, 128, 2, 128), **attention(6, 2), **indexer(2, 64, 2, 264),
            **experts(11, 5, 64, 256), **ngrams(1, 3, 4, 32),
        ),
        kinds="Q2_0 IQ2_S Q3_K IQ3_XXS Q4_K IQ1_M IQ4_XS IQ2_XS Q6_K IQ3_S Q2_K Q5_K IQ2_XXS",
        table_kind="IQ4_NL",
        shards=3,
    ),
    Shape(
        "qwen-odd",
        config(
            "adda", 10, 40, {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
            **residual(32, 5, 32), **delta_net(2, 40, 4, 24, taps=3), **attention(4, 4), **indexer(5, 24, 3, 21),
            **experts(5, 2, 64, 32), **ngrams(1, 4, 2, 16, taps=2), tie_word_embeddings=True,
        ),
        kinds="BF16 Q8_0 Q4_0 F16 Q5_0",
        table_kind="FP8",
        table_parts=2,
    ),
]  # fmt: skip

CHECKPOINT = Shape(
    "qwen-checkpoint",
    config(
        "da", 16, 32, {"rope_theta": 1e4},
        **residual(64, 2, 32), **delta_net(2, 32, 4, 32), **attention(2, 1), **indexer(4, 32, 4, 32),
        **experts(4, 2, 32, 32), **ngrams(0, 3, 1, 32),
    ),
)  # fmt: skip

SEEING = Shape(
    "qwen-seeing",
    config(
        "da", 16, 32, {"rope_theta": 100.0, "mrope_section": [4, 3, 1]},
        **residual(32, 2, 32), **delta_net(1, 32, 2, 32), **attention(2, 1), **indexer(2, 32, 4, 48),
        **experts(4, 2, 32, 32), **ngrams(0, 3, 1, 32), vocab_size=len(text.TOKENS) + len(text.VISION),
    ),
    kinds="Q8_0 BF16",
    table_kind="Q8_0",
)  # fmt: skip

QWEN35_WIDE = Shape(
    "qwen35-wide",
    config(
        "da", 64, 256, {"rope_theta": 1e7},
        hidden_size=256, **delta_net(2, 64, 4, 64), **attention(2, 1), **experts(6, 3, 32, 32),
    ),
    kinds="Q8_0 Q4_K Q6_K Q5_K Q4_K",
    router_kind="F32",
)  # fmt: skip

QWEN35_ODD = Shape(
    "qwen35-odd",
    config(
        "ada", 12, 24, YARN,
        hidden_size=64, **delta_net(2, 24, 8, 20, taps=3), **attention(8, 1), **experts(7, 4, 32, 96),
        tie_word_embeddings=True,
    ),
    kinds="Q8_0 BF16 Q4_0 F16 Q5_1 IQ4_NL",
    fused=True,
)  # fmt: skip

QWEN35_CHECKPOINT = Shape(
    "qwen35-checkpoint",
    config(
        "dda", 8, 32, {"rope_theta": 1e4},
        hidden_size=32, **delta_net(2, 32, 6, 32), **attention(4, 2), **experts(4, 2, 32, 32),
    ),
)  # fmt: skip

QWEN3_NEXT = Shape(
    "qwen3next",
    config(
        "dda", 12, 48, {"rope_theta": 5e6},
        hidden_size=64, **delta_net(2, 32, 6, 32), **attention(4, 2), **experts(7, 3, 32, 64),
    ),
    kinds="Q8_0 Q4_0 Q5_1 IQ4_NL Q5_0",
    router_kind="F32",
)  # fmt: skip

QWEN3_MOE = Shape(
    "qwen3moe",
    {
        "vocab_size": text.VOCABULARY, "max_position_embeddings": 2048, "num_hidden_layers": 2, "hidden_size": 96,
        "head_dim": 40, "rope_parameters": {"rope_type": "default", "rope_theta": 1e7}, **attention(8, 2),
        "num_experts": 10, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True,
    },
    kinds="Q8_0 Q4_0 Q5_1 IQ4_NL Q5_0",
    router_kind="F32",
)  # fmt: skip

QWEN35_NVFP4 = Shape(
    "qwen35-nvfp4",
    config(
        "da", 16, 64, {"rope_theta": 1e6},
        hidden_size=128, **delta_net(2, 32, 4, 32), **attention(3, 1), **experts(5, 2, 64, 192),
    ),
    kinds="NVFP4",
    router_kind="F32",
    embedding_kind="Q8_0",
)  # fmt: skip

QWEN35_LOW = Shape(
    "qwen35-low",
    config(
        "da", 8, 32, {"rope_theta": 1e4},
        hidden_size=256, **delta_net(1, 32, 3, 32), **attention(5, 1), **experts(6, 2, 96, 64),
    ),
    kinds="IQ1_S MXFP4 IQ1_S NVFP4 MXFP4",
    router_kind="F32",
    fused=True,
)  # fmt: skip
