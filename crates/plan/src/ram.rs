//! How many of the experts RAM holds.

use crate::Refusal;

/// RAM that the experts leave for the system, the buffers, the page cache and checkpoints.
const RESERVE_BYTES: u64 = 3 << 30;

/// What a model asks of RAM besides its experts, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct RamNeeds {
    /// Pinned buffers for inputs and logits.
    pub buffers: u64,
    /// What experts that are read from the files pass through.
    pub read_buffers: u64,
    /// The token embedding, which is mapped from its file.
    pub embedding: u64,
    pub ngram_table: u64,
    /// The vision tower's weights, which are pinned.
    pub tower: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct RamWishes {
    /// A ceiling for the experts' bytes.
    pub budget: Option<u64>,
    pub table_in_ram: bool,
}

/// The experts that RAM holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residents {
    All,
    /// The hottest that the card lacks. The others are read from the files.
    Hottest {
        bytes: u64,
        limit: Limit,
    },
}

/// What sets the size of the hottest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Budget,
    Ram,
    /// The card shares the RAM, and holds the others.
    Card,
}

/// What is kept from the experts, but for the n-gram table and the read buffers.
pub(crate) fn reserve(experts: u64, needs: &RamNeeds) -> u64 {
    RESERVE_BYTES.min(experts).max(needs.buffers + needs.embedding) + needs.tower
}

/// `cold` is the keys and values that the card leaves to RAM.
pub(crate) fn plan(
    experts: u64,
    cold: u64,
    needs: &RamNeeds,
    ram: Option<u64>,
    wishes: RamWishes,
) -> Result<Residents, Refusal> {
    let (usable, budget) = (ram.unwrap_or(u64::MAX), wishes.budget.unwrap_or(u64::MAX));
    let table = if wishes.table_in_ram { needs.ngram_table } else { 0 };
    let own = needs.buffers + needs.embedding + needs.tower;
    let room = usable.saturating_sub(cold).saturating_sub(table + reserve(experts, needs));
    if experts <= room.min(budget) {
        return Ok(Residents::All);
    }
    let needed = own + needs.read_buffers;
    if needed > usable {
        return Err(Refusal::Ram { needed, usable });
    }
    if needed + table > usable {
        return Err(Refusal::Table { needed: needed + table, usable });
    }
    if cold > usable - needed - table {
        return Err(Refusal::ColdPages { needed: cold.saturating_add(needed + table), usable });
    }
    let room = room.saturating_sub(needs.read_buffers);
    Ok(Residents::Hottest { bytes: room.min(budget), limit: if budget <= room { Limit::Budget } else { Limit::Ram } })
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;
    const NEEDS: RamNeeds =
        RamNeeds { buffers: GIB / 8, read_buffers: GIB, embedding: GIB / 4, ngram_table: 27 * GIB, tower: 0 };

    fn residents(ram_gib: u64, budget_gib: Option<u64>, table_in_ram: bool) -> Result<Residents, Refusal> {
        plan(
            32 * GIB,
            0,
            &NEEDS,
            Some(ram_gib * GIB),
            RamWishes { budget: budget_gib.map(|gib| gib * GIB), table_in_ram },
        )
    }

    #[test]
    fn the_budget_is_a_ceiling_and_free_ram_is_another() {
        let hottest = |gib: u64, limit| Ok(Residents::Hottest { bytes: gib * GIB, limit });
        assert_eq!(residents(35, None, false), Ok(Residents::All));
        assert_eq!(residents(64, Some(40), false), Ok(Residents::All));
        assert_eq!(residents(64, Some(16), false), hottest(16, Limit::Budget));
        assert_eq!(residents(32, None, false), hottest(28, Limit::Ram));
        assert_eq!(residents(16, Some(40), false), hottest(12, Limit::Ram));
        assert_eq!(residents(48, None, true), hottest(17, Limit::Ram));
        assert_eq!(plan(32 * GIB, 0, &NEEDS, None, RamWishes::default()), Ok(Residents::All));
    }

    #[test]
    fn ram_too_small_for_the_buffers_or_the_table_is_refused() {
        assert!(matches!(residents(1, None, false), Err(Refusal::Ram { .. })));
        assert!(matches!(residents(24, None, true), Err(Refusal::Table { .. })));
    }
}
