//! Lets a prompt's buffers share memory, where they are never needed at the same time.

use cuesta_model::{Buffer, Op, Program};

/// The areas that operations need between their launches. They are numbered after the program's buffers.
#[derive(Clone, Copy)]
pub enum Work {
    Hyper,
    DeltaNet,
    Experts,
    Scores,
}

pub const WORK_AREAS: usize = 4;

/// What one operation needs as it was left, and what it fills anew.
struct Stage {
    reads: Vec<usize>,
    fills: Vec<usize>,
}

fn stage(reads: &[Buffer], fills: &[Buffer]) -> Stage {
    let indices = |buffers: &[Buffer]| buffers.iter().map(|buffer| buffer.index).collect();
    Stage { reads: indices(reads), fills: indices(fills) }
}

fn stage_of(op: &Op, before: Option<&Op>, buffers: usize) -> Stage {
    let working = |mut stage: Stage, work: Work| {
        stage.fills.push(buffers + work as usize);
        stage
    };
    match op {
        Op::Copy { from, to } | Op::SelectOutputs { from, to } => stage(&[*from], &[*to]),
        Op::Norm { input, out, .. } => match before {
            // The norm's launch also makes the sum before it.
            Some(Op::Add { update, .. }) => stage(&[*input, *update], &[*out]),
            _ => stage(&[*input], &[*out]),
        },
        Op::Add { residual, update, .. } => stage(&[*residual, *update], &[]),
        Op::Project { input, products } => {
            stage(&[*input], &products.iter().map(|product| product.out).collect::<Vec<_>>())
        }
        Op::HyperWrite { streams, update, gains } => stage(&[*streams, *update, *gains], &[]),
        Op::HyperRead(read) => {
            let mut own = stage(&[read.streams], &[read.out]);
            own.fills.extend(read.inject.iter().map(|inject| inject.1.index));
            // The read's launches also apply the write before it.
            if let Some(Op::HyperWrite { update, gains, .. }) = before {
                own.reads.extend([update.index, gains.index]);
            }
            working(own, Work::Hyper)
        }
        Op::NgramMix(mix) => stage(&[mix.streams, mix.key, mix.value], &[]),
        Op::DeltaNet(net) => working(stage(&[net.qkv, net.gate, net.alpha, net.beta], &[net.out]), Work::DeltaNet),
        Op::Attention(op) => {
            let mut reads = vec![op.query, op.key, op.value, op.rotation];
            reads.extend(op.indexer.iter().flat_map(|indexer| [indexer.query, indexer.key, indexer.block_rotation]));
            working(stage(&reads, &[op.out]), Work::Scores)
        }
        Op::Experts(op) => {
            let mut own = stage(&[op.input, op.router], &[op.out]);
            own.reads.extend(op.shared.iter().map(|shared| shared.logit.index));
            working(own, Work::Experts)
        }
    }
}

fn stages(program: &Program) -> Vec<Stage> {
    let of_ops = |ops: &[Op]| -> Vec<_> {
        let before = |index: usize| ops.get(index.wrapping_sub(1));
        ops.iter().enumerate().map(|(index, op)| stage_of(op, before(index), program.buffers.len())).collect()
    };
    let mut stages = vec![stage(&[], &program.inputs.iter().map(|input| input.out).collect::<Vec<_>>())];
    stages.extend(of_ops(&program.ops));
    if let Some(draft) = &program.draft {
        stages.push(stage(&[draft.embedding, draft.streams], &[draft.joined, draft.out]));
        stages.extend(of_ops(&draft.ops));
    }
    stages
}

/// Where each of the buffers and work areas, which have these `sizes`, starts.
pub fn offsets(program: &Program, sizes: &[usize]) -> Vec<usize> {
    place(&stages(program), sizes)
}

/// The largest comes first, and each takes the lowest place that none has which is needed with it.
fn place(stages: &[Stage], sizes: &[usize]) -> Vec<usize> {
    let count = sizes.len();
    let (mut together, mut needed) = (vec![false; count * count], Vec::new());
    for stage in stages.iter().rev() {
        needed.extend(stage.reads.iter().chain(&stage.fills));
        needed.sort_unstable();
        needed.dedup();
        needed.iter().for_each(|one: &usize| needed.iter().for_each(|other| together[one * count + other] = true));
        needed.retain(|index| !stage.fills.contains(index) || stage.reads.contains(index));
    }
    let mut by_size: Vec<_> = (0..count).collect();
    by_size.sort_by_key(|&index| std::cmp::Reverse(sizes[index]));
    let mut offsets = vec![0; count];
    for (placed, &own) in by_size.iter().enumerate() {
        let mut others: Vec<_> =
            by_size[..placed].iter().copied().filter(|other| together[own * count + other]).collect();
        others.sort_by_key(|&other| offsets[other]);
        for other in others {
            if offsets[other] < offsets[own] + sizes[own] {
                offsets[own] = offsets[own].max(offsets[other] + sizes[other]);
            }
        }
    }
    offsets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_read_finds_what_was_filled_and_memory_is_shared() {
        let (mut random, mut shared) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..300 {
            let sizes: Vec<_> = (0..12).map(|_| random.usize(1..9)).collect();
            let (mut stages, mut filled) = (Vec::new(), vec![0]);
            stages.push(Stage { reads: vec![], fills: vec![0] });
            for _ in 0..10 {
                let reads = (0..2).map(|_| filled[random.usize(..filled.len())]).collect();
                filled.push(random.usize(..sizes.len()));
                stages.push(Stage { reads, fills: vec![filled[filled.len() - 1]] });
            }
            let offsets = place(&stages, &sizes);
            let range = |index: usize| offsets[index]..offsets[index] + sizes[index];
            let mut owners = vec![usize::MAX; sizes.iter().sum()];
            for stage in &stages {
                // Filled first, since a kernel may write before it has read.
                stage.fills.iter().for_each(|&index| owners[range(index)].fill(index));
                assert!(stage.reads.iter().all(|&index| owners[range(index)].iter().all(|&owner| owner == index)));
            }
            let used = owners.iter().filter(|&&owner| owner != usize::MAX).count();
            filled.sort_unstable();
            filled.dedup();
            shared += usize::from(used < filled.iter().map(|&index| sizes[index]).sum());
        }
        assert!(shared > 250, "{shared}");
    }
}
