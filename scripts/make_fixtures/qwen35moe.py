"""Makes a qwen35moe model and its draft layer as a GGUF holds them, and loads their values into transformers."""

import copy
from pathlib import Path
from typing import Any

from transformers.modeling_layers import MtpLayer
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as modeling
from transformers.models.qwen3_5_moe.configuration_qwen3_5_moe import Qwen3_5MoeTextConfig

from . import drafts, files, qwen
from .qwen import fill
from .shapes import Shape

# The size of a mixer's or the experts' input, as after a qwen4exp read. The matrices' gains are chosen for it: at 1 the
# branches swamp the residual, and rounding activations to 8 bits moves transformers' own answers past the tests' limit.
BRANCH_INPUT = 0.5


class Weights(qwen.Weights):
    architecture = "qwen35moe"
    config_class: Any = Qwen3_5MoeTextConfig
    model_class: Any = modeling.Qwen3_5MoeForCausalLM

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, self.model_class(self.config_class(**copy.deepcopy(shape.config))))
        self.norm(self.model.model.norm, "output_norm")
        for index, layer in enumerate(self.model.model.layers):
            self.block(layer, f"blk.{index}.")

    def block(self, layer: Any, prefix: str) -> None:
        self.norm(layer.input_layernorm, prefix + "attn_norm", BRANCH_INPUT)
        if hasattr(layer, "linear_attn"):
            self.delta_net(layer.linear_attn, prefix)
        else:
            self.attention(layer.self_attn, prefix)
        self.norm(layer.post_attention_layernorm, prefix + "post_attention_norm", BRANCH_INPUT)
        self.experts(layer.mlp, prefix)

    def draft_layer(self) -> Any:
        config, index, trunk = copy.deepcopy(self.config), self.config.num_hidden_layers, self.model.model
        config.layer_types.append("full_attention")
        layer = MtpLayer(config, type(trunk.layers[0]), type(trunk.norm), index).eval()
        prefix = f"blk.{index}."
        self.block(layer.mtp_block, prefix)
        fill(layer, {"eh_proj.weight": self.maker.matrix(prefix + "nextn.eh_proj", (self.width, 2 * self.width))})
        for module, name in (layer.enorm, "enorm"), (layer.hnorm, "hnorm"), (layer.post_norm, "shared_head_norm"):
            self.norm(module, f"{prefix}nextn.{name}")
        return layer


def make(weights: Weights, folder: Path, sidecar: bool) -> tuple[Any, str]:
    """Returns the model and the name of its file, which holds the draft layer unless that goes in a `sidecar`."""
    shape, architecture = weights.shape, weights.architecture
    trunk, weights.maker.tensors = weights.maker.tensors, {}
    layer = weights.draft_layer()
    keys, drafting = qwen.metadata(weights.config), qwen.metadata(weights.config)
    drafting.get("attention.recurrent_layers", []).append(False)
    drafting |= {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
    drafts.write(folder / "drafts", shape.name, weights.model, layer)
    if not sidecar:
        return weights.model, files.write(folder, shape.name, architecture, drafting, [trunk | weights.maker.tensors])
    files.write(folder / "drafts", f"mtp-{shape.name}", architecture, drafting, [weights.maker.tensors])
    return weights.model, files.write(folder, shape.name, architecture, keys, [trunk])
