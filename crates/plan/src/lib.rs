//! Where every byte of a model goes, decided before anything is allocated.
//!
//! [`plan`] turns a model's [`Needs`], the [`Room`] on the machine and the user's [`Wishes`] into a [`Plan`], or into
//! a [`Refusal`] that says what would fit. It reads no file and asks no device.
//!
//! The card holds a fixed part and an arena. The arena is the expert cache, and lends from one end to keys and values
//! as conversations grow, and from the other to a prompt's buffers while it is read.

use std::fmt;

/// Prompt chunks are never planned smaller than this, unless the user asks.
const LEAST_ROWS: usize = 64;
const AUTO_ROWS: usize = 8192;
/// A context that was not asked for is cut down to fit, but not below this.
const LEAST_CONTEXT: usize = 4096;
/// RAM that the expert copy leaves for the system, the page cache and checkpoints.
const RAM_RESERVE_BYTES: u64 = 3 << 30;

/// What a model asks of the card, in bytes unless named otherwise.
#[derive(Clone, Debug)]
pub struct Needs {
    pub dense: u64,
    /// Recurrent state of all sequences.
    pub state: u64,
    /// Buffers for decoding.
    pub scratch: u64,
    /// One page of keys and values, for every sequence.
    pub page: u64,
    pub page_tokens: usize,
    /// A prompt's buffers take `prompt_base` and `prompt_row` for each token of the chunk.
    pub prompt_base: u64,
    pub prompt_row: u64,
    /// The ring that experts stream through adds `ring_row` for each token, up to `ring_most`.
    pub ring_row: u64,
    pub ring_most: u64,
    pub experts: u64,
    pub trained_context: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// VRAM that may be allocated.
    pub vram: u64,
    /// RAM that is free or can be freed, if known.
    pub ram: Option<u64>,
}

/// What the user fixed; the rest is chosen.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wishes {
    pub context: Option<usize>,
    pub rows: Option<usize>,
    pub cache_bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub context: usize,
    /// Tokens in a prompt chunk. Deep in a conversation, where the arena is short, chunks are smaller.
    pub rows: usize,
    pub arena_bytes: u64,
    /// The part of the arena that has expert slots, and where it starts.
    pub cache_bytes: u64,
    pub cache_offset: u64,
    /// Whether the experts are copied to pinned RAM, rather than read from the files as they are needed.
    pub experts_in_ram: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "the model needs {} of VRAM with no expert cached, and {} is usable; free VRAM, lower --vram-reserve-mib or \
         --parallel, or use --device cpu",
        Size(*needed), Size(*usable)
    )]
    Model { needed: u64, usable: u64 },
    #[error(
        "a context of {context} tokens needs {} of VRAM, and {} is usable; --max-context {fitting} would fit",
        Size(*needed), Size(*usable)
    )]
    Context { context: usize, needed: u64, usable: u64, fitting: usize },
}

/// Bytes, printed in MiB.
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} MiB", self.0.div_ceil(1 << 20))
    }
}

impl Needs {
    pub fn fixed(&self) -> u64 {
        self.dense + self.state + self.scratch
    }

    pub fn keys_and_values(&self, context: usize) -> u64 {
        (context.div_ceil(self.page_tokens) as u64).saturating_mul(self.page)
    }

    pub fn prompt(&self, rows: usize) -> u64 {
        self.prompt_base + rows as u64 * self.prompt_row + self.ring_most.min(rows as u64 * self.ring_row)
    }

    /// The most tokens whose buffers fit in `bytes`.
    pub fn rows_within(&self, bytes: u64) -> usize {
        let room = bytes.saturating_sub(self.prompt_base);
        (room / (self.prompt_row + self.ring_row)).max(room.saturating_sub(self.ring_most) / self.prompt_row) as usize
    }
}

pub fn plan(needs: &Needs, room: Room, wishes: Wishes) -> Result<Plan, Refusal> {
    let least_rows = wishes.rows.map_or(LEAST_ROWS, |rows| rows.min(LEAST_ROWS));
    let base = needs.fixed() + needs.prompt(least_rows);
    let needed = |context| base.saturating_add(needs.keys_and_values(context));
    let fitting = (room.vram.saturating_sub(base) / needs.page.max(1)) as usize * needs.page_tokens;
    let least_context = wishes.context.unwrap_or(needs.trained_context).min(LEAST_CONTEXT);
    let context = wishes.context.unwrap_or(needs.trained_context.min(fitting).max(least_context));
    if needed(context) > room.vram {
        return Err(match fitting {
            0 => Refusal::Model { needed: needed(least_context), usable: room.vram },
            _ => Refusal::Context { context, needed: needed(context), usable: room.vram, fitting },
        });
    }

    let spare = room.vram - needs.fixed();
    // A chunk that borrowed the whole cache would have every expert uploaded again after it.
    let auto_rows = needs.rows_within(spare / 4 * 3).clamp(LEAST_ROWS, AUTO_ROWS);
    let rows = wishes.rows.unwrap_or(auto_rows).min(needs.rows_within(spare)).min(context.max(LEAST_ROWS));
    let cache_bytes = wishes.cache_bytes.unwrap_or(u64::MAX).min(needs.experts).min(spare);
    let arena_bytes = (cache_bytes + needs.keys_and_values(context) + needs.prompt(rows)).min(spare);
    Ok(Plan {
        context,
        rows,
        arena_bytes,
        cache_bytes,
        // Room that the cache does not need goes to prompts first, since every request has one.
        cache_offset: (arena_bytes - cache_bytes).saturating_sub(needs.prompt(rows)),
        experts_in_ram: room.ram.is_none_or(|ram| needs.experts + RAM_RESERVE_BYTES.min(needs.experts) <= ram),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn needs() -> Needs {
        Needs {
            dense: 3 * GIB,
            state: GIB / 8,
            scratch: GIB / 8,
            page: 6 << 20,
            page_tokens: 256,
            prompt_base: 64 << 20,
            prompt_row: 512 << 10,
            ring_row: 700 << 10,
            ring_most: GIB,
            experts: 32 * GIB,
            trained_context: 262_144,
        }
    }

    fn room(vram: u64) -> Room {
        Room { vram, ram: Some(64 * GIB) }
    }

    #[test]
    fn a_long_context_takes_nothing_from_the_cache_until_it_is_used() {
        let plan = plan(&needs(), room(11 * GIB), Wishes::default()).unwrap();
        assert_eq!((plan.context, plan.cache_offset), (262_144, 0));
        assert_eq!(plan.cache_bytes, 11 * GIB - needs().fixed());
    }

    #[test]
    fn the_default_context_shrinks_and_a_chosen_one_is_refused_with_one_that_fits() {
        let shrunk = plan(&needs(), room(6 * GIB), Wishes::default()).unwrap().context;
        let refusal = plan(&needs(), room(6 * GIB), Wishes { context: Some(shrunk + 1), ..Wishes::default() });
        assert!(matches!(refusal, Err(Refusal::Context { fitting, .. }) if fitting == shrunk && shrunk < 262_144));
    }

    #[test]
    fn a_card_too_small_for_the_dense_part_is_refused() {
        assert!(matches!(plan(&needs(), room(3 * GIB), Wishes::default()), Err(Refusal::Model { .. })));
    }

    #[test]
    fn every_plan_fits_and_can_read_a_prompt_at_full_depth() {
        let needs = needs();
        for vram in (4..90).map(|gib| gib * GIB) {
            for (rows, cache_bytes) in [(None, None), (Some(16), Some(0)), (Some(32_768), Some(GIB))] {
                let plan = plan(&needs, room(vram), Wishes { context: None, rows, cache_bytes }).unwrap();
                assert!(needs.fixed() + plan.arena_bytes <= vram);
                assert!(plan.cache_offset + plan.cache_bytes <= plan.arena_bytes);
                assert!(needs.rows_within(plan.arena_bytes - needs.keys_and_values(plan.context)) >= 16);
            }
        }
    }

    #[test]
    fn experts_stay_in_their_files_when_ram_is_short() {
        let in_ram = |ram| plan(&needs(), Room { vram: 12 * GIB, ram }, Wishes::default()).unwrap().experts_in_ram;
        assert!(in_ram(Some(48 * GIB)) && in_ram(None) && !in_ram(Some(32 * GIB)));
    }
}
