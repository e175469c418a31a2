//! Where every byte of a model goes, decided before anything is allocated.
//!
//! [`plan`] turns a model's [`Needs`], the [`Room`] on the machine and the user's [`Wishes`] into a [`Plan`], or into
//! a [`Refusal`] that says what would fit. It reads no file and asks no device.
//!
//! The card holds a fixed part and an arena. The arena is the expert cache, and lends from one end to keys and values
//! as conversations grow, and from the other to a prompt's buffers while it is read.
//! RAM holds all the experts if it can, and otherwise as many as its budget allows. Beside a card that shares
//! it, RAM holds only those that the card can lack.

mod cold;
mod parts;
mod ram;
mod unified;

use std::fmt;

pub use cold::ColdPages;
pub use parts::Parts;
pub use ram::{Limit, RamNeeds, RamWishes, Residents};

/// Prompt chunks are never planned smaller than this, unless the user asks.
const LEAST_ROWS: usize = 64;
/// Launch grids count a prompt's rows and jobs in 16 bits.
pub const MOST_ROWS: usize = 32_768;
/// A context that was not asked for is cut down to fit, but not below this.
const LEAST_CONTEXT: usize = 4096;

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
    /// The part of a page that holds the indexer's keys.
    pub indexer_page: u64,
    pub page_tokens: usize,
    /// `None` if every page stays on the card.
    pub cold: Option<ColdPages>,
    /// A prompt's buffers take `prompt_base` and `prompt_row` for each token of the chunk.
    pub prompt_base: u64,
    pub prompt_row: u64,
    /// The ring that experts stream through adds `ring_row` for each token, up to `ring_most`.
    pub ring_row: u64,
    pub ring_most: u64,
    /// What the vision tower borrows for the largest picture, in the place of a prompt's buffers.
    pub tower: u64,
    pub experts: u64,
    pub trained_context: usize,
    pub ram: RamNeeds,
}

#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// VRAM that may be allocated.
    pub vram: u64,
    /// RAM that is free or can be freed, if known.
    pub ram: Option<u64>,
    /// For a card that shares the RAM: how much of `vram` is its own all the same.
    pub own_vram: Option<u64>,
}

/// What the user fixed; the rest is chosen.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wishes {
    pub context: Option<usize>,
    pub rows: Option<usize>,
    /// A ceiling for the rows, when they are chosen.
    pub most_rows: Option<usize>,
    pub cache_bytes: Option<u64>,
    pub ram: RamWishes,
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
    pub residents: Residents,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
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
    #[error(
        "--ple-io ram needs {} of RAM with no expert in it, and {} is free; use --ple-io mmap or direct",
        Size(*needed), Size(*usable)
    )]
    Table { needed: u64, usable: u64 },
    #[error(
        "the model needs {} of RAM with no expert in it, and {} is free; free RAM, or raise --ram-limit-mib",
        Size(*needed), Size(*usable)
    )]
    Ram { needed: u64, usable: u64 },
    #[error(
        "--kv-resident needs {} of RAM with no expert in it, and {} is free; raise it, or lower --max-context",
        Size(*needed), Size(*usable)
    )]
    ColdPages { needed: u64, usable: u64 },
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

    /// Those on the card.
    pub fn keys_and_values(&self, context: usize) -> u64 {
        let pages = context.div_ceil(self.page_tokens);
        self.cold.map_or((pages as u64).saturating_mul(self.page), |cold| cold.vram(pages, self.page))
    }

    pub fn keys_and_values_in_ram(&self, context: usize) -> u64 {
        self.cold.map_or(0, |cold| cold.ram(context.div_ceil(self.page_tokens)))
    }

    /// The most tokens, in whole pages, whose keys and values take no more of the card than `bytes`.
    fn context_within(&self, bytes: u64) -> usize {
        let with = |pages: usize, bit: u32| Some(pages | 1 << bit);
        let fits = |pages: &usize| self.keys_and_values(pages * self.page_tokens) <= bytes;
        (0..32).rev().fold(0, |pages, bit| with(pages, bit).filter(fits).unwrap_or(pages)) * self.page_tokens
    }

    pub fn prompt(&self, rows: usize) -> u64 {
        self.prompt_base + rows as u64 * self.prompt_row + self.ring(rows)
    }

    /// The most that is borrowed at once, with prompt chunks of `rows`.
    pub fn borrowed(&self, rows: usize) -> u64 {
        self.prompt(rows).max(self.tower)
    }

    fn ring(&self, rows: usize) -> u64 {
        self.ring_most.min(rows as u64 * self.ring_row)
    }

    /// The most tokens whose buffers fit in `bytes`.
    pub fn rows_within(&self, bytes: u64) -> usize {
        let room = bytes.saturating_sub(self.prompt_base);
        (room / (self.prompt_row + self.ring_row)).max(room.saturating_sub(self.ring_most) / self.prompt_row) as usize
    }
}

impl Wishes {
    /// The chunk that every plan must have room for at the end of its context.
    pub fn least_rows(&self) -> usize {
        self.rows.or(self.most_rows).map_or(LEAST_ROWS, |rows| rows.min(LEAST_ROWS))
    }

    pub fn least_context(&self, needs: &Needs) -> usize {
        self.context.unwrap_or(needs.trained_context).min(LEAST_CONTEXT)
    }
}

pub fn plan(needs: &Needs, room: Room, wishes: Wishes) -> Result<Plan, Refusal> {
    if let Some(own) = room.own_vram {
        return unified::plan(needs, room, own, wishes);
    }
    let plan = plan_card(needs, room.vram, wishes)?;
    let cold = needs.keys_and_values_in_ram(plan.context);
    Ok(Plan { residents: ram::plan(needs.experts, cold, &needs.ram, room.ram, wishes.ram)?, ..plan })
}

/// All but the residents.
fn plan_card(needs: &Needs, vram: u64, wishes: Wishes) -> Result<Plan, Refusal> {
    let base = needs.fixed() + needs.borrowed(wishes.least_rows());
    let needed = |context| base.saturating_add(needs.keys_and_values(context));
    let fitting = needs.context_within(vram.saturating_sub(base));
    let least_context = wishes.least_context(needs);
    let context = wishes.context.unwrap_or(needs.trained_context.min(fitting).max(least_context));
    if needed(context) > vram {
        return Err(match fitting {
            0 => Refusal::Model { needed: needed(least_context), usable: vram },
            _ => Refusal::Context { context, needed: needed(context), usable: vram, fitting },
        });
    }

    let spare = vram - needs.fixed();
    // A chunk that borrowed the whole cache would have every expert uploaded again after it.
    let auto_rows = needs.rows_within(spare / 4 * 3).max(LEAST_ROWS).min(wishes.most_rows.unwrap_or(MOST_ROWS));
    let rows = wishes.rows.unwrap_or(auto_rows).min(needs.rows_within(spare)).min(context.max(LEAST_ROWS));
    let cache_bytes = wishes.cache_bytes.unwrap_or(u64::MAX).min(needs.experts).min(spare);
    let arena_bytes = (cache_bytes + needs.keys_and_values(context) + needs.borrowed(rows)).min(spare);
    Ok(Plan {
        context,
        rows,
        arena_bytes,
        cache_bytes,
        // Room that the cache does not need goes to prompts first, since every request has one.
        cache_offset: (arena_bytes - cache_bytes).saturating_sub(needs.borrowed(rows)),
        residents: Residents::All,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    pub const GIB: u64 = 1 << 30;

    pub fn needs() -> Needs {
        Needs {
            dense: 3 * GIB,
            state: GIB / 8,
            scratch: GIB / 8,
            page: 6 << 20,
            indexer_page: 1 << 20,
            page_tokens: 256,
            cold: None,
            prompt_base: 64 << 20,
            prompt_row: 512 << 10,
            ring_row: 700 << 10,
            tower: 0,
            ring_most: GIB,
            experts: 32 * GIB,
            trained_context: 262_144,
            ram: RamNeeds::default(),
        }
    }

    fn room(vram: u64) -> Room {
        Room { vram, ram: Some(64 * GIB), own_vram: None }
    }

    #[test]
    fn the_tower_has_room_at_the_end_of_any_context_and_costs_the_cache_nothing() {
        let seeing = Needs { tower: GIB, ram: RamNeeds { tower: GIB, ..needs().ram }, ..needs() };
        for vram in (7..30).map(|gib| gib * GIB) {
            let room = Room { vram, ram: None, own_vram: None };
            let [with, without] = [&seeing, &needs()].map(|needs| plan(needs, room, Wishes::default()).unwrap());
            assert!(with.arena_bytes >= seeing.keys_and_values(with.context) + GIB);
            assert_eq!((with.cache_bytes, with.vram_parts(&seeing).total()), (without.cache_bytes, vram));
            assert_eq!(with.ram_parts(&seeing, RamWishes::default()).get("tower"), GIB);
        }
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
    fn cold_pages_move_a_context_to_ram_and_come_before_the_experts() {
        let cold = ColdPages { hot: 128, keys_per_slot: Some(6), cells: 5 << 20, staged: 1 << 19 };
        let (needs, wishes) = (Needs { cold: Some(cold), ..needs() }, Wishes::default());
        let on = |ram_gib| plan(&needs, Room { ram: Some(ram_gib * GIB), ..room(6 * GIB) }, wishes);
        let [roomy, short] = [64, 36].map(|ram_gib| on(ram_gib).unwrap());
        let (card, ram) = (roomy.vram_parts(&needs), roomy.ram_parts(&needs, wishes.ram));
        assert_eq!((roomy.context, card.total(), card.get("indexer")), (262_144, 6 * GIB, GIB));
        assert_eq!((ram.get("kv"), roomy.residents), (896 * cold.cells, Residents::All));
        assert_eq!(short.ram_parts(&needs, wishes.ram).total(), 33 * GIB);
        assert!(matches!(on(4), Err(Refusal::ColdPages { .. })));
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
                let plan = plan(&needs, room(vram), Wishes { rows, cache_bytes, ..Wishes::default() }).unwrap();
                assert!(needs.fixed() + plan.arena_bytes <= vram);
                assert!(plan.cache_offset + plan.cache_bytes <= plan.arena_bytes);
                assert!(needs.rows_within(plan.arena_bytes - needs.keys_and_values(plan.context)) >= 16);
                assert_eq!(plan.vram_parts(&needs).total(), needs.fixed() + plan.arena_bytes);
            }
        }
    }

    #[test]
    fn automatic_chunks_grow_with_the_cache_up_to_their_ceiling() {
        let rows =
            |gib, most_rows| plan(&needs(), room(gib * GIB), Wishes { most_rows, ..Wishes::default() }).unwrap().rows;
        assert!((8192..MOST_ROWS).contains(&rows(12, None)));
        assert_eq!([rows(32, None), rows(32, Some(4096)), rows(32, Some(16))], [MOST_ROWS, 4096, 16]);
        assert_eq!(rows(12, Some(MOST_ROWS)), rows(12, None));
    }
}
