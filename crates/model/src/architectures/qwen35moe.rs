//! Qwen3.5 and Qwen3.6 MoE: one pre-norm residual stream, with gated delta nets and dense attention every few layers.

use crate::architectures::qwen::{delta_net, experts, gated_attention, is_recurrent};
use crate::builder::Builder;
use crate::{Activation, Buffer, HeadOrder, ModelError, Op, Program};

pub(crate) fn build(b: Builder<'_>) -> Result<Program, ModelError> {
    // Ollama gives this architecture's name to the Qwen3-Next checkpoints that it imports.
    let order = if b.tensors.any_ends_with(".ssm_ba.weight") { HeadOrder::Grouped } else { HeadOrder::Tiled };
    with_head_order(b, order)
}

pub(crate) fn with_head_order(mut b: Builder<'_>, order: HeadOrder) -> Result<Program, ModelError> {
    let residual = b.embed(1.0, 1)?;
    for layer in 0..b.layers {
        b.enter_layer(layer);
        let recurrent = is_recurrent(&b, layer)?.then_some(order);
        block(&mut b, residual, recurrent)?;
    }
    b.leave_layers();
    // The draft layer reads every row after this norm, so it comes before the selection.
    let hidden = b.norm_into("hidden", residual, "output_norm")?;
    b.draft_layer(hidden, |b, residual| {
        block(b, residual, None)?;
        let x = b.norm(residual, "nextn.shared_head_norm")?;
        // The next draft also starts from the state after the norm.
        b.push(Op::Copy { from: x, to: residual });
        Ok(x)
    })?;
    let x = b.select_outputs(hidden);
    b.finish(x, 1.0)
}

/// One layer: a mixer, then the experts.
fn block(b: &mut Builder<'_>, residual: Buffer, recurrent: Option<HeadOrder>) -> Result<(), ModelError> {
    let x = b.norm(residual, "attn_norm")?;
    let update = match recurrent {
        Some(order) => delta_net(b, x, Activation::Silu, order)?,
        None => gated_attention(b, x, |_, _, _| Ok(None))?,
    };
    b.push(Op::Add { residual, update, scale: 1.0 });

    let x = b.norm(residual, "post_attention_norm")?;
    let update = experts(b, x)?;
    b.push(Op::Add { residual, update, scale: 1.0 });
    Ok(())
}
