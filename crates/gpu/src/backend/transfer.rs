//! Copies a sequence's pages to and from the host. A page always moves whole, as it lies on the card.

use std::ops::Range;

use cuesta_kernels::abi;
use cuesta_model::{PAGE_TOKENS, StateLayout, StepError};

use super::GpuBackend;

/// Changes whenever kernels give other meaning to the bytes of a page or a checkpoint.
const STORAGE: &str = "card 2";

const _: () = assert!(PAGE_TOKENS == abi::PAGE_TOKENS as usize);

impl GpuBackend {
    pub(super) fn describe_state(&self) -> StateLayout {
        let state = &self.machine.layout.state;
        let parts: Vec<usize> = state.parts(0).map(|part| part.1).collect();
        StateLayout {
            identity: self.machine.program.identity((STORAGE, self.machine.options.hyper_q8, state.page_bytes, &parts)),
            recurrent: state.is_recurrent(),
            page_bytes: state.page_bytes as usize,
            checkpoint_bytes: size_of::<u64>() + state.bytes(),
        }
    }

    fn page_address(&self, sequence: usize, start: usize) -> u64 {
        self.machine.pages.table.get(sequence * self.machine.layout.sequence_pages + start / PAGE_TOKENS)
    }

    pub(super) fn export_page(&mut self, sequence: usize, range: Range<usize>) -> Result<Vec<u8>, StepError> {
        self.limits.check_sequence(sequence)?;
        self.limits.check_page(&range, self.sequences[sequence].tokens.len())?;
        let mut bytes = vec![0; self.machine.layout.state.page_bytes as usize];
        self.machine.card.read(&mut bytes, self.page_address(sequence, range.start))?;
        Ok(bytes)
    }

    pub(super) fn import_page(
        &mut self,
        sequence: usize,
        start: usize,
        tokens: &[u32],
        bytes: &[u8],
    ) -> Result<(), StepError> {
        self.limits.check_sequence(sequence)?;
        self.limits.check_import(self.sequences[sequence].tokens.len(), start, tokens)?;
        if bytes.len() as u64 != self.machine.layout.state.page_bytes {
            return Err(StepError::Refused("the page was made by another model or device".into()));
        }
        let (own, end) = (&mut self.sequences[sequence], start + tokens.len());
        own.tokens.truncate(start);
        own.append(tokens);
        self.cut(sequence, end, end);
        self.secure(0).inspect_err(|_| self.cut(sequence, start, start))?;
        self.machine.residence.take_back(self.machine.pages.end(), &self.machine.store)?;
        Ok(self.machine.card.write(self.page_address(sequence, start), bytes)?)
    }
}
