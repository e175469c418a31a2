//! Launches for a layer of experts.

use cuesta_kernels::abi::{self, Activations, ExpertArgs, ExpertMatmul};
use cuesta_model::{Experts, MAX_DECODE_ROWS};

use super::blocks::{batch, gemv};
use super::{Lowering, PrefillExperts};
use crate::command::{Command, Launch};
use crate::experts::Slab;
use crate::sharing::Work;

impl Lowering<'_> {
    pub(super) fn experts(&mut self, experts: &Experts) {
        let (target, scratch, layer, tokens) = (self.target, self.scratch, self.expert_layer, self.rows);
        self.expert_layer += 1;
        let (layout, shape) = (target.layout, &target.layout.layers.0[layer]);
        let earlier_choices = if self.decode { layer * tokens * layout.widths.used } else { 0 };
        let route = abi::RouteArgs {
            link: Default::default(),
            step: scratch.step,
            logits: self.values(experts.router),
            next_logits: if std::mem::take(&mut self.ran_next_router) { scratch.next_router } else { 0 },
            input: self.values(experts.input),
            expert_table: layout.expert_table + (shape.first_id * size_of::<u64>()) as u64,
            times: if self.decode { scratch.expert_times + (2 * layer * size_of::<u64>()) as u64 } else { 0 },
            choices: scratch.choices + (earlier_choices * size_of::<u32>()) as u64,
            shares: scratch.shares,
            jobs: scratch.jobs,
            mailbox: target.mailbox.flags,
            mailbox_input: target.mailbox.input,
            experts: shape.experts as u32,
            used: experts.used as u32,
            width: shape.width as u32,
            tokens: tokens as u32,
            layer: layer as u32,
        };
        let tensors = experts.scale_tensors().map(|tensor| tensor.map_or(0, |tensor| layout.dense.address(tensor)));
        let choices = if tensors == [0; 6] { 0 } else { route.choices };
        let factors = abi::ExpertScales { choices, tensors, used: route.used };
        let shared = experts.shared.as_ref();
        let shared_expert = shared.map(|shared| {
            (Slab::new([&shared.gate, &shared.up, &shared.down]).layout, layout.dense.address(&shared.gate))
        });
        let (mut work, uses, hidden_width) =
            (scratch.work(Work::Experts), tokens * (experts.used + 1), layout.widths.hidden);
        let outputs = work.bytes(uses * shape.width * if self.decode { size_of::<f32>() } else { size_of::<u16>() });
        let hidden_floats = if self.decode { 2 } else { usize::from(layout.widths.float_hidden) };
        let hidden = if hidden_floats > 0 { work.array::<f32>(uses * hidden_floats * hidden_width) } else { 0 };
        let input = self.consume(experts.input);
        if self.decode {
            let (routed, (shared, shared_weights)) = (shape.slab.layout, shared_expert.unwrap_or_default());
            let matrices = [routed.gate, routed.up, routed.down, shared.gate, shared.up, shared.down];
            let args = ExpertArgs {
                jobs: scratch.jobs,
                matmuls: matrices.map(|weights| ExpertMatmul { weights, ..Default::default() }),
                shared_weights,
                scales: factors,
                input,
                hidden,
                outputs,
                token_factor: (1u32 << 16).div_ceil(route.used + 1),
                used: route.used,
                tokens: route.tokens,
                hidden_width: hidden_width as u32,
                ..Default::default()
            };
            let before = self.commands.len();
            self.launch(abi::ROUTE_DECODE, [1 + usize::from(route.next_logits != 0), 1, 1], route);
            let (kernels, launches) = match self.is_batch(tokens) {
                true => ([abi::EXPERT_GATE_UP_BATCH, abi::EXPERT_DOWN_BATCH], batch::experts(args)),
                false => ([abi::EXPERT_GATE_UP_GEMV, abi::EXPERT_DOWN_GEMV], gemv::experts(args)),
            };
            let labelled = kernels.into_iter().zip(["expert_gate_up", "expert_down"]);
            for ((kernel, label), (args, grid, shared_bytes)) in labelled.zip(launches) {
                let launch = Launch::new(kernel, grid.map(|count| count as usize), args).with_shared(shared_bytes);
                self.push(launch.labelled(label, 0));
            }
            self.commands.push(Command::AwaitHost { routing_launches: self.commands.len() - before });
        } else {
            let runs = hidden_width.div_ceil(abi::RUN_VALUES as usize);
            let (quants, scales) = (work.bytes(uses * hidden_width), work.array::<abi::RunScale>(uses * runs));
            let (gate, gate_stride) = match layout.widths.gates_in_outputs {
                true => (outputs, shape.width),
                false => (work.array::<u16>(uses * 2 * hidden_width), 2 * hidden_width),
            };
            self.quantised[experts.input.index] = false;
            self.launch(abi::CHOOSE_EXPERTS, [tokens.div_ceil(MAX_DECODE_ROWS), 1, 1], route);
            self.commands.push(Command::PrefillExperts(Box::new(PrefillExperts {
                layer,
                used: route.used,
                plain: !target.matrix_instructions,
                shared: shared_expert,
                scales: factors,
                input,
                gate,
                up: gate + (hidden_width * size_of::<u16>()) as u64,
                gate_stride: gate_stride as u32,
                hidden: Activations { values: hidden, quants, scales, width: hidden_width as u32 },
                outputs,
                jobs: scratch.jobs,
                uses: scratch.uses,
            })));
        }
        let combine = abi::CombineArgs {
            link: Default::default(),
            step: scratch.step,
            choices: route.choices,
            shares: route.shares,
            outputs,
            shared_logit: shared.map_or(0, |shared| self.values(shared.logit)),
            mailbox: target.mailbox.flags,
            passed: if target.may_miss { target.mailbox.passed } else { 0 },
            mailbox_outputs: target.mailbox.outputs,
            times: route.times,
            out: self.overwrite(experts.out),
            used: route.used,
            width: route.width,
            layer: route.layer,
            timeout_us: target.timeout_us,
        };
        match self.decode {
            true => self.launch(abi::COMBINE_EXPERTS, self.row_grid(shape.width), combine),
            false => self.launch(abi::SUM_EXPERTS, self.row_grid(shape.width / 2), combine),
        }
    }
}
