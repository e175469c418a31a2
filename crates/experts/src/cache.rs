//! The expert cache's policy: slots in a range of bytes, filled by decayed use counts.

use std::ops::Range;

/// An expert's index among all layers' experts, layer by layer.
pub type ExpertId = u32;

#[derive(Clone, Copy, Debug)]
pub struct LayerShape {
    pub experts: usize,
    pub expert_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Adaptation {
    /// Tokens after which a use counts half.
    pub half_life: f32,
    /// The lead, in uses, that a newcomer needs over the expert it would replace.
    pub min_gain: f32,
    /// The most experts replaced in one update. Filling empty slots is not limited by it.
    pub max_swaps: usize,
}

impl Default for Adaptation {
    fn default() -> Self {
        Adaptation { half_life: 1024.0, min_gain: 2.5, max_swaps: 96 }
    }
}

/// An expert to copy to `offset`, where `evicted` was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Swap {
    pub admitted: ExpertId,
    pub evicted: Option<ExpertId>,
    pub offset: u64,
}

#[derive(Clone, Copy)]
struct Slot {
    offset: u64,
    holder: Option<ExpertId>,
}

/// Experts of one size, and the slots of that size in order of offset.
struct Class {
    bytes: u64,
    members: Vec<ExpertId>,
    slots: Vec<Slot>,
    usable: Range<usize>,
    /// Members that were used while not held, since the last update.
    missed: Vec<ExpertId>,
}

pub struct Cache {
    adaptation: Adaptation,
    classes: Vec<Class>,
    class_of: Vec<u16>,
    held: Vec<bool>,
    heat: Vec<f32>,
    /// What one use adds to `heat`. It grows instead of every count decaying.
    use_heat: f32,
}

impl Cache {
    /// Cuts `range` into empty slots. Each size gets the same share of its experts, spread evenly through the range
    /// so that lending either end costs all sizes alike.
    pub fn new(layers: &[LayerShape], range: Range<u64>, adaptation: Adaptation) -> Cache {
        let (mut classes, mut class_of, mut order) = (Vec::<Class>::new(), Vec::new(), Vec::new());
        for layer in layers {
            let bytes = layer.expert_bytes;
            let class = classes.iter().position(|class| class.bytes == bytes).unwrap_or_else(|| {
                classes.push(Class { bytes, members: vec![], slots: vec![], usable: 0..0, missed: vec![] });
                classes.len() - 1
            });
            for expert in 0..layer.experts {
                order.push((expert, class_of.len() as ExpertId));
                class_of.push(class as u16);
            }
        }
        order.sort_unstable();
        let mut offset = range.start;
        for (_, id) in order {
            let class = &mut classes[class_of[id as usize] as usize];
            class.members.push(id);
            if offset + class.bytes <= range.end {
                class.slots.push(Slot { offset, holder: None });
                class.usable.end += 1;
                offset += class.bytes;
            }
        }
        let count = class_of.len();
        Cache { adaptation, classes, class_of, held: vec![false; count], heat: vec![0.0; count], use_heat: 1.0 }
    }

    pub fn slots(&self) -> usize {
        self.classes.iter().map(|class| class.slots.len()).sum()
    }

    /// Counts `uses` routings to an expert.
    pub fn record(&mut self, expert: ExpertId, uses: u32) {
        let index = expert as usize;
        self.heat[index] += self.use_heat * uses as f32;
        if !self.held[index] {
            let class = &mut self.classes[self.class_of[index] as usize];
            if class.missed.len() >= 2 * class.members.len() {
                class.missed.sort_unstable();
                class.missed.dedup();
            }
            class.missed.push(expert);
        }
    }

    /// Lets `tokens` tokens pass.
    pub fn advance(&mut self, tokens: usize) {
        self.use_heat *= (tokens as f32 / self.adaptation.half_life).min(32.0).exp2();
        if self.use_heat > 1e6 {
            self.heat.iter_mut().for_each(|heat| *heat /= self.use_heat);
            self.use_heat = 1.0;
        }
    }

    /// Uses only the slots that lie wholly in `range` from now on, and returns the experts that lose theirs.
    pub fn restrict(&mut self, range: Range<u64>) -> Vec<ExpertId> {
        let mut evicted = Vec::new();
        for class in &mut self.classes {
            let start = class.slots.partition_point(|slot| slot.offset < range.start);
            let end = class.slots.partition_point(|slot| slot.offset + class.bytes <= range.end).max(start);
            let before = std::mem::replace(&mut class.usable, start..end);
            for index in (before.start..start.min(before.end)).chain(end.max(before.start)..before.end) {
                if let Some(expert) = class.slots[index].holder.take() {
                    self.held[expert as usize] = false;
                    class.missed.push(expert);
                    evicted.push(expert);
                }
            }
        }
        evicted
    }

    /// Fills every empty slot with the hottest experts outside, or, with none empty, replaces the coldest holders by
    /// missed experts that lead them. The caller must carry out the swaps.
    pub fn update(&mut self) -> Vec<Swap> {
        let Cache { classes, held, heat, adaptation, .. } = self;
        let lead = adaptation.min_gain * self.use_heat;
        let heat_of = |expert: ExpertId| heat[expert as usize];
        let mut swaps = Vec::new();
        let mut swaps_left = adaptation.max_swaps;
        let class_count = classes.len();
        for (index, class) in classes.iter_mut().enumerate() {
            let slots = &mut class.slots[class.usable.clone()];
            let mut places: Vec<usize> = (0..slots.len()).filter(|&slot| slots[slot].holder.is_none()).collect();
            let mut newcomers = std::mem::take(&mut class.missed);
            if places.is_empty() {
                newcomers.sort_unstable();
                newcomers.dedup();
            } else {
                newcomers.clone_from(&class.members);
                // The hottest go where neither borrower soon reaches; prompts, from the top, take the most.
                places.sort_by_key(|&slot| slot.abs_diff(slots.len() / 4));
            }
            newcomers.retain(|&expert| !held[expert as usize]);
            newcomers.sort_by(|&x, &y| heat_of(y).total_cmp(&heat_of(x)));
            if let (true, Some(&hottest)) = (places.is_empty(), newcomers.first()) {
                let holder_heat = |slot: usize| slots[slot].holder.map_or(0.0, heat_of);
                places.extend((0..slots.len()).filter(|&slot| holder_heat(slot) + lead <= heat_of(hottest)));
                let wanted = newcomers.len().min(swaps_left.div_ceil(class_count - index));
                let colder = |x: &usize, y: &usize| holder_heat(*x).total_cmp(&holder_heat(*y));
                if places.len() > wanted {
                    places.select_nth_unstable_by(wanted, colder);
                    places.truncate(wanted);
                }
                places.sort_unstable_by(colder);
            }
            for (admitted, place) in newcomers.into_iter().zip(places) {
                let slot = &mut slots[place];
                if let Some(evicted) = slot.holder {
                    if heat_of(admitted) < heat_of(evicted) + lead {
                        break;
                    }
                    held[evicted as usize] = false;
                    swaps_left -= 1;
                }
                held[admitted as usize] = true;
                swaps.push(Swap { admitted, evicted: slot.holder.replace(admitted), offset: slot.offset });
            }
        }
        swaps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYERS: [LayerShape; 2] =
        [LayerShape { experts: 8, expert_bytes: 10 }, LayerShape { experts: 8, expert_bytes: 30 }];

    fn filled(bytes: u64) -> Cache {
        let mut cache = Cache::new(&LAYERS, 0..bytes, Adaptation { half_life: 8.0, min_gain: 2.0, max_swaps: 4 });
        assert_eq!(cache.update().len(), cache.slots());
        cache
    }

    #[test]
    fn slots_are_sized_in_bytes_and_never_overlap() {
        let mut cache = Cache::new(&LAYERS, 100..225, Adaptation::default());
        let mut ranges: Vec<_> =
            cache.update().iter().map(|swap| (swap.offset, LAYERS[swap.admitted as usize / 8].expert_bytes)).collect();
        ranges.sort_unstable();
        assert_eq!(ranges, [(100, 10), (110, 30), (140, 10), (150, 30), (180, 10), (190, 30)]);
    }

    #[test]
    fn a_newcomer_needs_a_lead_over_the_coldest_holder() {
        let mut cache = filled(80);
        cache.record(0, 5);
        cache.record(1, 1);
        cache.record(7, 2);
        assert_eq!(cache.update(), []);
        cache.record(7, 1);
        assert!(matches!(cache.update()[..], [Swap { admitted: 7, evicted: Some(1), .. }]));
    }

    #[test]
    fn old_uses_fade() {
        let mut cache = filled(40);
        cache.record(0, 100);
        cache.record(5, 3);
        assert_eq!(cache.update(), []);
        cache.advance(1_000_000);
        cache.record(5, 3);
        assert!(matches!(cache.update()[..], [Swap { admitted: 5, evicted: Some(0), .. }]));
    }

    #[test]
    fn lent_slots_are_emptied_and_come_back_with_the_hottest() {
        let mut cache = filled(80);
        assert_eq!(cache.restrict(0..40).len(), 2);
        assert!(cache.update().iter().all(|swap| swap.offset < 40));
        cache.record(6, 1);
        cache.record(13, 1);
        assert_eq!(cache.restrict(0..80), []);
        assert_eq!(cache.update().iter().map(|swap| swap.admitted).collect::<Vec<_>>(), [6, 13]);
    }
}
