//! Hands a backend's sequences to prompts, each with as much of its prompt as the cache can supply.

use std::collections::VecDeque;
use std::time::Instant;

use cuesta_model::{Backend, PAGE_TOKENS, StepError};
use tracing::info;

use crate::key::Key;
use crate::marks::{self, Idle, LEAST_GAIN, Mark, Read, Spacing, TAIL, shared_prefix};
use crate::rank::{Occasion, Reason};
use crate::store::{Store, unless_refused};
use crate::tree::{Snapshot, page_range};
use crate::{CacheOptions, Hints, Usage};

/// What a request asks of the cache.
#[derive(Clone, Copy)]
pub struct Prompt<'a> {
    pub tokens: &'a [u32],
    /// Whether to use and add to the cache at all.
    pub cached: bool,
    pub hints: &'a Hints,
}

/// A sequence, and its present or last request.
#[derive(Default)]
pub(crate) struct Sequence {
    pub busy: bool,
    pub last_used: u64,
    pub prompt_tokens: usize,
    /// Whether its state is to be kept for later requests.
    pub keep: bool,
    /// The length at its newest checkpoint.
    pub newest: usize,
    marks: VecDeque<Mark>,
    /// Until the answer's first call, the token that opens one, and how far it has been looked for.
    call: Option<(u32, usize)>,
    /// The checkpoints that it took.
    taken: Vec<Key>,
}

pub struct Sequences {
    pub(crate) all: Vec<Sequence>,
    /// Absent if reuse is off or the backend cannot export its state.
    pub(crate) store: Option<Store>,
    reuse: bool,
    spacing: Spacing,
    releases: u64,
    /// When each sequence was last released, on the count above.
    released: Vec<u64>,
}

impl Sequences {
    pub fn new(backend: &dyn Backend, options: &CacheOptions) -> Self {
        let (limits, reuse) = (backend.limits(), options.checkpoints > 0);
        let spacing = Spacing::for_rows(limits.rows);
        Self {
            all: (0..limits.sequences).map(|_| Sequence::default()).collect(),
            store: backend.state_layout().filter(|_| reuse).map(|layout| Store::new(options, layout, spacing)),
            reuse,
            spacing,
            releases: 0,
            released: vec![0; limits.sequences],
        }
    }

    pub fn any_idle(&self) -> bool {
        self.all.iter().any(|sequence| !sequence.busy)
    }

    pub fn usage(&self) -> Usage {
        self.store.as_ref().map(Store::usage).unwrap_or_default()
    }

    /// Takes an idle sequence and fills it with as much of the prompt as is known, short of its last token.
    pub fn claim(&mut self, backend: &mut dyn Backend, prompt: Prompt<'_>) -> Result<usize, StepError> {
        let cached = prompt.cached && self.reuse;
        let reusable = if cached { &prompt.tokens[..prompt.tokens.len().saturating_sub(1)] } else { &[] };
        let describe = |sequence: usize| {
            let (held, last_used) = (backend.tokens(sequence), self.released[sequence]);
            Idle { sequence, held: held.len(), shared: shared_prefix(held, reusable), last_used }
        };
        let idle: Vec<_> = (0..self.all.len()).filter(|&index| !self.all[index].busy).map(describe).collect();
        let Idle { sequence, held, shared, .. } = marks::choose_sequence(&idle, reusable.len())
            .ok_or_else(|| StepError::Refused("no sequence is idle".into()))?;

        let (known, known_length) = self.closest(backend, reusable);
        if let Some(store) = &mut self.store {
            store.now += 1;
            store.note_failed_writes();
            store.wanted = best(store, reusable).map(|(key, _)| key);
        }
        // A retry, or a follow-up that spells the answer otherwise, will not come back for the rest of that answer.
        if shared < held && shared + TAIL < self.all[sequence].prompt_tokens {
            self.park(backend, sequence)?;
        }
        self.fill(backend, sequence, reusable)?;

        let (start, end) = (backend.tokens(sequence).len(), prompt.tokens.len());
        if known < known_length && known < reusable.len() {
            info!(
                "reuse ends at token {start} of {end}: the prompt parts from the closest conversation, of \
                 {known_length} tokens, at token {known}{}",
                prompt.hints.describe(known)
            );
        }
        let mut state = Sequence { busy: true, prompt_tokens: end, ..Sequence::default() };
        if let Some(store) = &mut self.store {
            store.wanted = None;
            state.keep = cached && !prompt.hints.transient;
            state.last_used = store.now;
            if let Some((key, length)) = best(store, &reusable[..start]) {
                store.tree.entries.entry(key).and_modify(|entry| entry.used = store.now);
                state.newest = length;
            }
            store.trim();
            if state.keep && store.layout.recurrent {
                let read = Read { newest: state.newest, start, known, end };
                state.marks = marks::plan(read, prompt.hints, self.spacing).into();
                state.call = prompt.hints.call_token.map(|token| (token, end));
            }
        }
        self.all[sequence] = state;
        Ok(sequence)
    }

    /// The most tokens that any known conversation shares with a prompt, and the length of the one that fits best.
    fn closest(&self, backend: &dyn Backend, prompt: &[u32]) -> (usize, usize) {
        let stored = self.store.iter().flat_map(|store| store.tree.entries.values()).map(|entry| &entry.tokens[..]);
        let all = (0..self.all.len()).map(|sequence| backend.tokens(sequence)).chain(stored);
        let matches = all.map(|tokens| (shared_prefix(tokens, prompt), tokens.len()));
        matches
            .max_by_key(|&(shared, length)| (shared, shared == length, length))
            .filter(|best| best.0 > 0)
            .unwrap_or((0, 0))
    }

    /// Takes a checkpoint at a sequence's end, before something else takes its place.
    pub(crate) fn park(&mut self, backend: &mut dyn Backend, sequence: usize) -> Result<(), StepError> {
        let (state, held) = (&self.all[sequence], backend.tokens(sequence).len());
        let Some(store) = self.store.as_ref().filter(|store| store.keeps_idle && state.keep) else { return Ok(()) };
        if held < state.newest + self.spacing.copy {
            return Ok(());
        }
        let in_answer = store.layout.recurrent && held > state.prompt_tokens && state.newest > 0;
        self.checkpoint(backend, sequence, if in_answer { Reason::Answer } else { Reason::Prompt })
    }

    /// Leaves a sequence with the longest prefix of `reusable` that it, or a checkpoint, can give.
    fn fill(&mut self, backend: &mut dyn Backend, sequence: usize, reusable: &[u32]) -> Result<(), StepError> {
        let shared = shared_prefix(backend.tokens(sequence), reusable);
        let stored = self.store.as_ref().and_then(|store| best(store, reusable));
        let stays = stored.is_none_or(|(_, length)| length < shared + LEAST_GAIN);
        if stays && self.cut(backend, sequence, shared)? {
            return Ok(());
        }
        if let Some(store) = &mut self.store {
            // Each failure takes its checkpoint out of the tree.
            while let Some((key, length)) = best(store, reusable) {
                store.wanted = Some(key);
                if load(store, backend, sequence, key, length)? {
                    return Ok(());
                }
                store.remove(key);
            }
        }
        // Without a recurrent state, whatever a failed load left is sound.
        let sound = self.store.as_ref().is_some_and(|store| !store.layout.recurrent);
        let keep = if sound { shared_prefix(backend.tokens(sequence), reusable) } else { 0 };
        match self.cut(backend, sequence, keep)? {
            true => Ok(()),
            false => Err(StepError::Failed("the backend could not empty a sequence".into())),
        }
    }

    pub(crate) fn cut(&mut self, backend: &mut dyn Backend, sequence: usize, length: usize) -> Result<bool, StepError> {
        if let Some(store) = &mut self.store {
            store.vacate(backend, sequence, length, true)?;
        }
        Ok(backend.truncate(sequence, length))
    }

    pub fn release(&mut self, sequence: usize) {
        self.releases += 1;
        self.released[sequence] = self.releases;
        self.all[sequence].busy = false;
    }

    /// Empties a sequence whose state is in doubt, and forgets what its request added.
    pub fn clear(&mut self, backend: &mut dyn Backend, sequence: usize) {
        let state = std::mem::take(&mut self.all[sequence]);
        if let Some(store) = &mut self.store {
            state.taken.into_iter().for_each(|key| store.remove(key));
            // What is left was there before the request. If the device has failed, the next step says so.
            if store.vacate(backend, sequence, 0, true).is_err() {
                let _ = store.vacate(backend, sequence, 0, false);
            }
        }
        backend.truncate(sequence, 0);
    }

    /// Where a read from `position` must end its step for a checkpoint, if before the prompt's end.
    pub fn next_pause(&self, sequence: usize, position: usize) -> Option<usize> {
        self.all[sequence].marks.iter().map(|mark| mark.position).find(|&mark| mark > position)
    }

    /// To be called before each step of a sequence.
    pub fn checkpoint_if_due(&mut self, backend: &mut dyn Backend, sequence: usize) -> Result<(), StepError> {
        let (state, tokens) = (&mut self.all[sequence], backend.tokens(sequence));
        let (position, gain) = (tokens.len(), tokens.len().saturating_sub(state.newest));
        let mut due = state.marks.pop_front_if(|mark| mark.position <= position).map(|mark| mark.reason);
        if let Some(next) = state.marks.front().filter(|_| due.is_none() && gain >= self.spacing.interval) {
            due = (next.position >= position + self.spacing.split).then_some(Reason::Along);
        }
        if let Some((token, seen)) = state.call.filter(|&(_, seen)| seen < position) {
            let opened = tokens[seen..].contains(&token);
            state.call = (!opened).then_some((token, position));
            due = (opened && gain >= self.spacing.copy).then_some(Reason::Answer);
        }
        due.map_or(Ok(()), |reason| self.checkpoint(backend, sequence, reason))
    }

    fn checkpoint(&mut self, backend: &mut dyn Backend, sequence: usize, reason: Reason) -> Result<(), StepError> {
        let (Some(store), state) = (&mut self.store, &mut self.all[sequence]) else { return Ok(()) };
        let checkpoint = backend.checkpoint(sequence);
        let added = checkpoint.and_then(|checkpoint| store.add(backend, sequence, checkpoint, reason, state.last_used));
        state.taken.extend(unless_refused(added)?);
        state.newest = backend.tokens(sequence).len();
        Ok(())
    }

    /// Writes to disk what a crash would make costly to read again, for as long as `go_on` says.
    pub fn save_while_idle(&mut self, backend: &mut dyn Backend, go_on: &dyn Fn() -> bool) -> Result<(), StepError> {
        if self.store.as_ref().is_some_and(|store| !store.layout.recurrent) {
            (0..self.all.len()).try_for_each(|sequence| self.park(backend, sequence))?;
        }
        self.store.as_mut().map_or(Ok(()), |store| store.save(backend, Occasion::Idle, go_on))
    }

    /// Writes every conversation to disk, as far as the deadline allows. Nothing is cached afterwards.
    pub fn close(&mut self, backend: &mut dyn Backend, deadline: Instant) -> Result<(), StepError> {
        if self.store.as_ref().is_some_and(Store::has_disk) {
            (0..self.all.len()).try_for_each(|sequence| self.park(backend, sequence))?;
        }
        let Some(mut store) = self.store.take() else { return Ok(()) };
        store.save(backend, Occasion::Exit, &|| Instant::now() < deadline)?;
        store.close(deadline);
        Ok(())
    }
}

/// The checkpoint that gives the most of `tokens`, and how many.
pub(crate) fn best(store: &Store, tokens: &[u32]) -> Option<(Key, usize)> {
    let entries = store.tree.entries.iter();
    let usable = entries.filter_map(|(&key, entry)| match store.layout.recurrent {
        true => tokens.starts_with(&entry.tokens).then_some((key, entry.tokens.len())),
        false => Some((key, shared_prefix(&entry.tokens, tokens))),
    });
    usable.filter(|&(_, length)| length > 0).max_by_key(|&(key, length)| (length, store.tree.entries[&key].used))
}

/// Makes a sequence hold a checkpoint's first `length` tokens, and says whether that worked.
fn load(
    store: &mut Store,
    backend: &mut dyn Backend,
    sequence: usize,
    key: Key,
    length: usize,
) -> Result<bool, StepError> {
    let entry = &store.tree.entries[&key];
    let (tokens, pages) = (entry.tokens.clone(), entry.pages.clone());
    let shared = shared_prefix(backend.tokens(sequence), &tokens[..length]);
    let Some(snapshot) = store.snapshot(key) else { return Ok(false) };
    let Snapshot { checkpoint, tail } = &*snapshot;
    store.vacate(backend, sequence, shared, true)?;
    let missing = if shared < length { shared / PAGE_TOKENS..length.div_ceil(PAGE_TOKENS) } else { 0..0 };
    for index in missing {
        let range = page_range(index, tokens.len());
        let page = match pages.get(index) {
            Some(&page) => store.page(backend, page)?,
            None => None,
        };
        let Some(bytes) = page.as_deref().or((index == pages.len()).then_some(tail)) else { return Ok(false) };
        if unless_refused(backend.import(sequence, range.start, &tokens[range], bytes))?.is_none() {
            return Ok(false);
        }
    }
    let loaded = match store.layout.recurrent {
        true => unless_refused(backend.restore(sequence, checkpoint))?.is_some(),
        false => backend.truncate(sequence, length),
    };
    if loaded {
        pages[..length / PAGE_TOKENS].iter().for_each(|&page| store.hold(page, sequence));
        store.note_start(key);
    }
    Ok(loaded)
}
