//! Qwen3 MoE, such as Qwen3-Coder-30B-A3B: a pre-norm transformer with normalised queries and keys, and routed experts.

use crate::architectures::qwen::ungated_attention;
use crate::builder::Builder;
use crate::{ModelError, Op, Program};

pub(crate) fn build(mut b: Builder<'_>) -> Result<Program, ModelError> {
    let residual = b.embed(1.0, 1)?;
    for layer in 0..b.layers {
        b.enter_layer(layer);
        let x = b.norm(residual, "attn_norm")?;
        let update = ungated_attention(&mut b, x)?;
        b.push(Op::Add { residual, update, scale: 1.0 });

        let x = b.norm(residual, "ffn_norm")?;
        let update = b.mixture(x, "expert_feed_forward_length", None)?;
        b.push(Op::Add { residual, update, scale: 1.0 });
    }
    b.leave_layers();
    let selected = b.select_outputs(residual);
    let x = b.norm(selected, "output_norm")?;
    b.finish(x, 1.0)
}
