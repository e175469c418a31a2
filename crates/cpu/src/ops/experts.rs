//! Routes rows to experts, and sums what they give.

use cuesta_model::{ExpertWeights, Experts};
use cuesta_simd::{ExpertJob, Use};

use super::Operation;
use crate::lanes::dispatch;
use crate::math::{self, exp, sigmoid};
use crate::memory::StepBuffers;
use crate::step::{CpuStep, matrix, matrix_at};

/// An expert that a row uses, and its share of the row's output.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct ExpertChoice {
    expert: usize,
    weight: f32,
}

/// The lists that a layer builds, kept for their memory.
#[derive(Default)]
pub(crate) struct RouterChoices {
    /// Each row's choices in rank order. The shared expert comes last, with the id after the routed ones.
    choices: Vec<ExpertChoice>,
    /// Each expert's uses.
    uses: Vec<Vec<Use>>,
    jobs: Vec<ExpertJob<'static>>,
    /// While it is there, each layer adds its rows' routed experts.
    pub record: Option<Vec<Vec<u32>>>,
}

impl Operation for Experts {
    fn run(&self, CpuStep { buffers, workers, multiplier, temporaries, routing, trace, file, isa, .. }: &mut CpuStep) {
        let RouterChoices { choices, uses, jobs: spare_jobs, record } = routing;
        let (width, per_row) = (self.out.width, self.used + usize::from(self.shared.is_some()));
        choices.resize(buffers.rows * per_row, ExpertChoice::default());
        workers.heavy(choices, per_row, |row, choices| route(self, buffers, row, choices));
        if let Some(trace) = trace {
            let pair = |choice: &ExpertChoice| (choice.expert, choice.weight);
            trace.add_layer(self.used, choices.chunks(per_row).map(|row| row[..self.used].iter().map(pair)));
        }
        if let Some(layers) = record {
            let routed = choices.chunks(per_row).flat_map(|row| &row[..self.used]);
            layers.push(routed.map(|choice| choice.expert as u32).collect());
        }

        uses.resize_with(self.router.width + 1, Vec::new);
        uses.iter_mut().for_each(Vec::clear);
        for (slot, choice) in choices.iter().enumerate() {
            uses[choice.expert].push(Use { input_row: (slot / per_row) as u32, output_row: slot as u32 });
        }
        let mut jobs = recycle(std::mem::take(spare_jobs));
        jobs.extend(uses.iter().enumerate().filter(|(_, uses)| !uses.is_empty()).map(|(expert, uses)| {
            let routed = |weights: &ExpertWeights| {
                (matrix_at(file, &weights.first, weights.offset(expert)), weights.first.factor(expert))
            };
            let [gate, up, down] = match self.shared.as_ref().filter(|_| expert == self.router.width) {
                Some(own) => [&own.gate, &own.up, &own.down].map(|weights| (matrix(file, weights), weights.factor(0))),
                None => [&self.gate, &self.up, &self.down].map(routed),
            };
            ExpertJob { gate: gate.0, up: up.0, down: down.0, scales: [gate.1, up.1, down.1], uses }
        }));
        let results = temporaries[0].sized::<f32>(choices.len() * width);
        multiplier.experts(&mut workers.pool, buffers.get(self.input), &jobs, results);
        *spare_jobs = recycle(jobs);

        workers.light(buffers.get_mut(self.out), width, |row, out| {
            out.fill(0.0);
            for slot in row * per_row..(row + 1) * per_row {
                dispatch!(isa, math::add_scaled(out, &results[slot * width..][..width], choices[slot].weight));
            }
        });
    }
}

/// An empty list for jobs with another lifetime. Collecting in place keeps the allocation.
fn recycle<'a>(jobs: Vec<ExpertJob<'_>>) -> Vec<ExpertJob<'a>> {
    jobs.into_iter().map_while(|_| None).collect()
}

fn route(op: &Experts, buffers: &StepBuffers, row: usize, choices: &mut [ExpertChoice]) {
    choose_best(buffers.row(op.router, row), &mut choices[..op.used]);
    if let Some(shared) = &op.shared {
        choices[op.used] = ExpertChoice { expert: op.router.width, weight: sigmoid(buffers.row(shared.logit, row)[0]) };
    }
}

/// Fills `best` with the largest logits' experts, in rank order, and their softmax.
fn choose_best(logits: &[f32], best: &mut [ExpertChoice]) {
    for (expert, &logit) in logits.iter().enumerate() {
        let mut rank = expert.min(best.len());
        while rank > 0 && logit > best[rank - 1].weight {
            if rank < best.len() {
                best[rank] = best[rank - 1];
            }
            rank -= 1;
        }
        if let Some(choice) = best.get_mut(rank) {
            *choice = ExpertChoice { expert, weight: logit };
        }
    }
    let largest = best[0].weight;
    best.iter_mut().for_each(|choice| choice.weight = exp(choice.weight - largest));
    let total: f32 = best.iter().map(|choice| choice.weight).sum();
    best.iter_mut().for_each(|choice| choice.weight /= total);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tie_goes_to_the_lower_id() {
        let mut best = [ExpertChoice::default(); 2];
        choose_best(&[-1.0, 3.0, 0.5, 3.0, 3.0], &mut best);
        assert_eq!(best, [ExpertChoice { expert: 1, weight: 0.5 }, ExpertChoice { expert: 3, weight: 0.5 }]);
    }
}
