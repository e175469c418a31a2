//! A sequence in one file that the user names.
//!
//! Its parts are the tokens, each page, and then the length and bytes of each checkpoint. The last is at the
//! sequence's end. One before it, at the end of the last prompt, serves a retry or an answer that is spelled otherwise.

use std::io;
use std::path::Path;

use cuesta_model::{Backend, Checkpoint, PAGE_TOKENS, StepError};

use crate::Sequences;
use crate::key::{self, Key};
use crate::rank::Reason;
use crate::record::{self, Reader, Writer};
use crate::sequences::{Sequence, best};
use crate::tree::page_range;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SlotReport {
    pub tokens: usize,
    /// The size of the file.
    pub bytes: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum SlotError {
    #[error("there is no slot {slot}; the slots are 0 to {last}")]
    Unknown { slot: usize, last: usize },
    #[error("slot {0} is serving a request; try again when it has ended")]
    Busy(usize),
    #[error("slots cannot be saved or restored with --prompt-cache 0, or on this device")]
    Unsupported,
    #[error("the file holds {tokens} tokens, and the context is {context}; raise --max-context")]
    TooLong { tokens: usize, context: usize },
    #[error("cannot write the file: {0}")]
    Write(io::Error),
    #[error("cannot use the file: {0}")]
    Read(io::Error),
    #[error(transparent)]
    Step(#[from] StepError),
}

impl Sequences {
    fn check_slot(&self, slot: usize) -> Result<(), SlotError> {
        match self.all.get(slot) {
            None => Err(SlotError::Unknown { slot, last: self.all.len() - 1 }),
            Some(sequence) if sequence.busy => Err(SlotError::Busy(slot)),
            Some(_) => Ok(()),
        }
    }

    fn slot_key(&self, slot: usize) -> Result<Key, SlotError> {
        self.check_slot(slot)?;
        self.store.as_ref().map(|store| store.root).ok_or(SlotError::Unsupported)
    }

    /// An older file of that name is replaced only once the new one is safely on disk.
    pub fn save_slot(&mut self, backend: &mut dyn Backend, slot: usize, path: &Path) -> Result<SlotReport, SlotError> {
        let (key, tokens) = (self.slot_key(slot)?, backend.tokens(slot).to_vec());
        path.parent().map_or(Ok(()), record::create_folder).map_err(SlotError::Write)?;
        let mut writer = Writer::create(path, key).map_err(SlotError::Write)?;
        let mut part = |bytes: &[u8]| writer.part(bytes).map_err(SlotError::Write);
        part(&key::to_bytes(&tokens))?;
        for index in 0..tokens.len().div_ceil(PAGE_TOKENS) {
            part(&backend.export(slot, page_range(index, tokens.len()))?)?;
        }
        let prompt = &tokens[..self.all[slot].prompt_tokens.min(tokens.len()).saturating_sub(1)];
        let store = self.store.as_mut().filter(|store| store.layout.recurrent);
        let earlier = store.and_then(|store| store.snapshot(best(store, prompt)?.0));
        for checkpoint in earlier.iter().map(|snapshot| &snapshot.checkpoint).chain([&backend.checkpoint(slot)?]) {
            part(&key::to_bytes(&[checkpoint.length as u32]))?;
            part(&checkpoint.bytes)?;
        }
        let synced = writer.file.sync_all().and_then(|()| writer.file.metadata());
        let bytes = synced.and_then(|metadata| writer.finish().map(|()| metadata.len())).map_err(SlotError::Write)?;
        Ok(SlotReport { tokens: tokens.len(), bytes })
    }

    /// What the slot held goes to the cache. A file that turns out damaged leaves the slot empty.
    pub fn restore_slot(
        &mut self,
        backend: &mut dyn Backend,
        slot: usize,
        path: &Path,
    ) -> Result<SlotReport, SlotError> {
        let mut reader = Reader::open(path, self.slot_key(slot)?).map_err(SlotError::Read)?;
        let bytes = path.metadata().map_err(SlotError::Read)?.len();
        let (tokens, context) = (key::to_tokens(&reader.part().map_err(SlotError::Read)?), backend.limits().context);
        if tokens.len() > context {
            return Err(SlotError::TooLong { tokens: tokens.len(), context });
        }
        self.park(backend, slot)?;
        self.cut(backend, slot, 0)?;
        self.all[slot] = Sequence::default();
        self.read_slot(backend, slot, &tokens, reader).inspect_err(|_| self.clear(backend, slot))?;
        self.release(slot);
        Ok(SlotReport { tokens: tokens.len(), bytes })
    }

    fn read_slot(
        &mut self,
        backend: &mut dyn Backend,
        slot: usize,
        tokens: &[u32],
        mut reader: Reader,
    ) -> Result<(), SlotError> {
        let mut part = || reader.part().map_err(SlotError::Read);
        for (index, page) in tokens.chunks(PAGE_TOKENS).enumerate() {
            backend.import(slot, index * PAGE_TOKENS, page, &part()?)?;
        }
        let (store, state) = (self.store.as_mut().ok_or(SlotError::Unsupported)?, &mut self.all[slot]);
        store.now += 1;
        (state.keep, state.last_used, state.prompt_tokens) = (true, store.now, tokens.len());
        loop {
            let length = key::to_tokens(&part()?).first().map_or(0, |&length| length as usize);
            let checkpoint = Checkpoint { length, bytes: part()? };
            if length >= tokens.len() {
                return Ok(backend.restore(slot, &checkpoint)?);
            }
            store.add(backend, slot, checkpoint, Reason::Prompt, state.last_used)?;
            (state.newest, state.prompt_tokens) = (length, length);
        }
    }

    /// Empties a slot, and drops the checkpoints along its tokens.
    pub fn erase_slot(&mut self, backend: &mut dyn Backend, slot: usize) -> Result<SlotReport, SlotError> {
        self.check_slot(slot)?;
        let tokens = backend.tokens(slot).to_vec();
        if let Some(store) = &mut self.store {
            let own = store.tree.entries.iter().filter(|(_, entry)| tokens.starts_with(&entry.tokens));
            own.map(|(&key, _)| key).collect::<Vec<_>>().into_iter().for_each(|key| store.remove(key));
        }
        self.clear(backend, slot);
        Ok(SlotReport { tokens: tokens.len(), bytes: 0 })
    }
}
