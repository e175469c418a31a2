//! How the card's memory is used now, and where each expert is.

use cuesta_model::{ExpertState, Insight, MemoryUse, Tier};

use super::Machine;

pub fn of(machine: &Machine) -> Insight {
    let Machine { layout, arena, pages, store, residence, .. } = machine;
    let (mut on_card, mut in_ram, mut in_files) = (0, 0, 0);
    let mut experts = Vec::new();
    for layer in &layout.layers.0 {
        let bytes = layer.slab.bytes as u64;
        let state = |id: usize| {
            let (cached, held) = (residence.table.get(id) != 0, store.is_in_ram(id));
            on_card += bytes * u64::from(cached);
            in_ram += bytes * u64::from(held);
            in_files += bytes * u64::from(!cached && !held);
            let below = if held { Tier::Ram } else { Tier::File };
            ExpertState { tier: if cached { Tier::Card } else { below }, heat: residence.cache.heat(id as u32) }
        };
        experts.push((layer.first_id..layer.first_id + layer.experts).map(state).collect());
    }
    let card = vec![
        ("Dense weights", layout.needs.dense),
        ("State and buffers", layout.needs.state + layout.needs.scratch),
        ("Keys and values", pages.end() - arena.start),
        ("Experts", on_card),
        ("Room for prompts and context", (arena.end - pages.end()).saturating_sub(on_card)),
    ];
    let mut ram = vec![("Experts", in_ram)];
    ram.extend(layout.needs.cold.map(|_| ("Keys and values", pages.ram_bytes())));
    let memories = [("VRAM", card), ("RAM", ram), ("Disk", vec![("Experts", in_files)])];
    Insight { memories: memories.map(|(name, parts)| MemoryUse { name, parts }).into(), experts }
}
