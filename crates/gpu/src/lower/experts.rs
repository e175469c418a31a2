//! Launches for a layer of experts.

use cuesta_kernels::abi::{self, ExpertArgs};
use cuesta_model::{Experts, MAX_WINDOW};

use super::Lowering;
use super::products::lanes_for;
use crate::command::{Command, Launch};
use crate::experts::Slab;

/// The two launches that run the shared expert's jobs and `listed` more.
pub fn expert_launches(args: ExpertArgs, listed: usize) -> [Launch; 2] {
    let jobs = args.shared_jobs as usize + listed;
    let hidden = args.routed.gate.rows.max(args.shared.gate.rows) as usize;
    let down_threads = (args.routed.down.rows / 2 * args.down_lanes) as usize;
    let (gate_up, down) = match args.tokens {
        1 => (abi::EXPERT_GATE_UP_ONE, abi::EXPERT_DOWN_ONE),
        _ => (abi::EXPERT_GATE_UP_WINDOW, abi::EXPERT_DOWN_WINDOW),
    };
    [
        Launch::new(gate_up, [hidden.div_ceil(32), jobs, 1], args).labelled("expert_gate_up", 0),
        Launch::new(down, [down_threads.div_ceil(abi::PRODUCT_THREADS as usize), jobs, 1], args)
            .labelled("expert_down", 0),
    ]
}

impl Lowering<'_> {
    pub(super) fn experts(&mut self, experts: &Experts) {
        let (target, scratch, layer, tokens) = (self.target, self.scratch, self.expert_layer, self.rows);
        self.expert_layer += 1;
        let (layout, shape) = (target.layout, &target.layout.layers.0[layer]);
        let earlier_choices = if self.window { layer * tokens * layout.widths.used } else { 0 };
        let route = abi::RouteArgs {
            step: scratch.step,
            logits: self.values(experts.router),
            input: self.values(experts.input),
            residence: layout.residence + (shape.first_id * size_of::<u64>()) as u64,
            host_experts: target.store.address(layer).unwrap_or(0),
            staging: layout.staging,
            choices: scratch.choices + (earlier_choices * size_of::<u32>()) as u64,
            shares: scratch.shares,
            jobs: scratch.jobs,
            mailbox: target.mailbox.flags,
            mailbox_input: target.mailbox.input,
            expert_bytes: shape.slab.bytes as u32,
            staging_slots: layout.staging_slots as u32,
            experts: shape.experts as u32,
            used: experts.used as u32,
            width: shape.width as u32,
            tokens: tokens as u32,
            layer: layer as u32,
        };
        let shared = experts.shared.as_ref();
        let args = ExpertArgs {
            jobs: scratch.jobs,
            routed: shape.slab.layout,
            shared: shared.map(|shared| Slab::new([&shared.gate, &shared.up, &shared.down]).layout).unwrap_or_default(),
            shared_weights: shared.map_or(0, |shared| layout.dense.address(&shared.gate)),
            input: self.consume(experts.input),
            hidden: scratch.hidden,
            outputs: scratch.expert_outputs,
            shared_jobs: shared.map_or(0, |_| tokens.div_ceil(MAX_WINDOW) as u32),
            used: route.used,
            tokens: route.tokens,
            down_lanes: lanes_for(&experts.down.first, experts.used, 32) as u32,
        };
        if self.window {
            self.launch(abi::ROUTE_WINDOW, [1, 1, 1], route);
            expert_launches(args, tokens * experts.used).into_iter().for_each(|launch| self.push(launch));
            self.commands.push(Command::AwaitHost);
        } else {
            self.launch(abi::CHOOSE_EXPERTS, [tokens.div_ceil(MAX_WINDOW), 1, 1], route);
            self.commands.push(Command::PromptExperts { layer, args: Box::new(args) });
        }
        let combine = abi::CombineArgs {
            step: scratch.step,
            choices: route.choices,
            shares: route.shares,
            outputs: args.outputs,
            shared_logit: shared.map_or(0, |shared| self.values(shared.logit)),
            mailbox: target.mailbox.flags,
            mailbox_outputs: target.mailbox.outputs,
            out: self.overwrite(experts.out),
            used: route.used,
            width: route.width,
            layer: route.layer,
            patience_us: target.patience_us,
        };
        self.launch(abi::COMBINE_EXPERTS, self.row_grid(shape.width), combine);
    }
}
