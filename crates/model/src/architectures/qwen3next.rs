//! Qwen3-Next, such as Qwen3-Coder-Next: Qwen3.5's layers, with the delta net's heads in the checkpoint's order.

use crate::architectures::qwen35moe;
use crate::builder::Builder;
use crate::{HeadOrder, ModelError, Program};

pub(crate) fn build(b: Builder<'_>) -> Result<Program, ModelError> {
    if b.tensors.any_ends_with(".ssm_in.weight") {
        return Err(ModelError::Outdated("the delta net's projections are interleaved in `ssm_in`"));
    }
    qwen35moe::with_head_order(b, HeadOrder::Grouped)
}
