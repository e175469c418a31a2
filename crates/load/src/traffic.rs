//! The bytes that decoding reads of a model.

use cuesta_formats::Header;
use cuesta_model::{Experts, Op, Program, is_expert_tensor};
use cuesta_plan::Traffic;

/// With nothing said of where they lie.
pub(crate) fn of(header: &Header, program: &Program) -> Traffic {
    let one_expert =
        |op: &Experts| [&op.gate, &op.up, &op.down].map(|own| own.first.byte_len() as u64).iter().sum::<u64>();
    fn experts(op: &Op) -> Option<&Experts> {
        if let Op::Experts(experts) = op { Some(experts) } else { None }
    }
    let trunk = || program.ops.iter().filter_map(experts);
    let in_layers = header.tensors().iter().filter(|own| own.name.starts_with("blk.") && !is_expert_tensor(&own.name));
    let head = program.head().map_or(0, |head| head.weights.byte_len() as u64);
    Traffic {
        layers: trunk().count(),
        dense: in_layers.map(|tensor| tensor.bytes).sum::<u64>() + head,
        routed: trunk().map(|op| one_expert(op) * op.used as u64).sum(),
        experts: program.all_ops().filter_map(experts).map(|op| one_expert(op) * op.router.width as u64).sum(),
        ..Traffic::default()
    }
}
