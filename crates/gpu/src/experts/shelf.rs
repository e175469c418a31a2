//! Which of one layer's experts RAM holds, when it cannot hold all. Plain data in, decisions out.

pub struct Shelf {
    holders: Vec<Option<usize>>,
    slots: Vec<Option<usize>>,
}

impl Shelf {
    pub fn new(experts: usize, slots: usize) -> Shelf {
        Shelf { holders: vec![None; slots], slots: vec![None; experts] }
    }

    pub fn capacity(&self) -> usize {
        self.holders.len()
    }

    pub fn slot_of(&self, expert: usize) -> Option<usize> {
        self.slots[expert]
    }

    /// Gives an expert that has no slot an empty one, or else that of the least `worth` among those not `in_use`.
    pub fn admit(&mut self, expert: usize, in_use: &[usize], worth: impl Fn(usize) -> f32) -> Option<usize> {
        let held = self.holders.iter().enumerate().filter_map(|(slot, holder)| Some((slot, (*holder)?)));
        let free = held.filter(|(_, holder)| !in_use.contains(holder)).map(|(slot, holder)| (slot, worth(holder)));
        let coldest = || free.min_by(|x, y| x.1.total_cmp(&y.1)).map(|(slot, _)| slot);
        let slot = self.holders.iter().position(Option::is_none).or_else(coldest)?;
        if let Some(evicted) = self.holders[slot].replace(expert) {
            self.slots[evicted] = None;
        }
        self.slots[expert] = Some(slot);
        Some(slot)
    }

    pub fn remove(&mut self, expert: usize) {
        if let Some(slot) = self.slots[expert].take() {
            self.holders[slot] = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_coldest_that_is_not_in_use_makes_room() {
        let (mut shelf, worth) = (Shelf::new(6, 3), |expert| expert as f32);
        assert_eq!([2, 0, 1].map(|expert| shelf.admit(expert, &[], worth)), [0, 1, 2].map(Some));
        assert_eq!(shelf.admit(3, &[0, 3], worth), Some(2));
        assert_eq!([0, 1, 3].map(|expert| shelf.slot_of(expert)), [Some(1), None, Some(2)]);
        assert_eq!(shelf.admit(4, &[0, 2, 3, 4], worth), None);
        shelf.remove(3);
        assert_eq!((shelf.admit(5, &[], worth), shelf.slot_of(0)), (Some(2), Some(1)));
    }
}
