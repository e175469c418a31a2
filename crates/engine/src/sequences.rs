//! The backend's sequences as a cache of prompts: carries out what [`reuse`] decides.

use cuesta_model::{Backend, Checkpoint, StepError};

use crate::reuse::{self, Idle};

#[derive(Default)]
struct Sequence {
    busy: bool,
    last_used: u64,
    /// Shortest first.
    checkpoints: Vec<Checkpoint>,
}

pub(crate) struct Sequences {
    all: Vec<Sequence>,
    releases: u64,
}

impl Sequences {
    pub fn new(count: usize) -> Self {
        Self { all: (0..count).map(|_| Sequence::default()).collect(), releases: 0 }
    }

    pub fn any_idle(&self) -> bool {
        self.all.iter().any(|sequence| !sequence.busy)
    }

    /// Takes an idle sequence and cuts it to as much of the prompt as can be kept, short of its last token.
    pub fn claim(&mut self, backend: &mut dyn Backend, prompt: &[u32], cache: bool) -> Result<usize, StepError> {
        let reusable = if cache { &prompt[..prompt.len() - 1] } else { &[] };
        let describe = |(sequence, state): (usize, &Sequence)| {
            let held = backend.tokens(sequence);
            Idle {
                sequence,
                held: held.len(),
                shared: reuse::shared_prefix(held, reusable),
                last_used: state.last_used,
            }
        };
        let idle: Vec<_> = self.all.iter().enumerate().filter(|(_, state)| !state.busy).map(describe).collect();
        let Idle { sequence, held, shared, .. } = reuse::choose_sequence(&idle, reusable.len())
            .ok_or_else(|| StepError::Refused("no sequence is idle".into()))?;
        let state = &mut self.all[sequence];
        state.checkpoints.retain(|checkpoint| checkpoint.length <= shared);
        if !backend.truncate(sequence, shared) {
            match state.checkpoints.last() {
                Some(checkpoint) => backend.restore(sequence, checkpoint)?,
                None if backend.truncate(sequence, 0) => {}
                None => return Err(StepError::Failed("the backend could not empty a sequence".into())),
            }
            let kept = backend.tokens(sequence).len();
            tracing::debug!("sequence {sequence} parts from the prompt at token {shared} of {held}; back to {kept}");
        }
        state.busy = true;
        Ok(sequence)
    }

    pub fn release(&mut self, sequence: usize) {
        self.releases += 1;
        self.all[sequence].busy = false;
        self.all[sequence].last_used = self.releases;
    }

    /// Empties a sequence whose state is in doubt.
    pub fn clear(&mut self, backend: &mut dyn Backend, sequence: usize) {
        self.all[sequence].checkpoints.clear();
        backend.truncate(sequence, 0);
    }

    /// The length at the newest checkpoint, or zero.
    pub fn newest_checkpoint(&self, sequence: usize) -> usize {
        self.all[sequence].checkpoints.last().map_or(0, |checkpoint| checkpoint.length)
    }

    pub fn checkpoint_if_due(
        &mut self,
        backend: &mut dyn Backend,
        sequence: usize,
        prompt_tokens: usize,
    ) -> Result<(), StepError> {
        let position = backend.tokens(sequence).len();
        if !reuse::checkpoint_is_due(position, prompt_tokens, self.newest_checkpoint(sequence)) {
            return Ok(());
        }
        let checkpoints = &mut self.all[sequence].checkpoints;
        if checkpoints.len() == reuse::MOST_CHECKPOINTS {
            let lengths: Vec<_> = checkpoints.iter().map(|checkpoint| checkpoint.length).chain([position]).collect();
            checkpoints.remove(reuse::least_useful(&lengths));
        }
        match backend.checkpoint(sequence) {
            Ok(checkpoint) => checkpoints.push(checkpoint),
            Err(StepError::Refused(reason)) => tracing::warn!("no checkpoint at token {position}: {reason}"),
            Err(failure) => return Err(failure),
        }
        Ok(())
    }
}
