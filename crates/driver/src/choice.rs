//! Which card is used when the user names none.

use crate::{DeviceInfo, Driver, Result};

impl Driver {
    /// Of the cards that are `usable`, the discrete one with the most free memory. If none is, the best of the others,
    /// so that the caller can say what is wrong with it.
    pub fn default_card(&self, usable: impl Fn(&DeviceInfo) -> bool) -> Result<Option<DeviceInfo>> {
        let free_bytes = |card: &DeviceInfo| {
            let memory = self.open(card.ordinal).and_then(|device| device.memory());
            let memory = memory.inspect_err(|error| tracing::warn!("passing over card {}: {error}", card.ordinal));
            memory.ok().map(|(free, _)| free)
        };
        let cards = self.devices()?;
        let chosen = best(cards.clone(), &usable, free_bytes);
        if chosen.as_ref().is_some_and(&usable) {
            for DeviceInfo { ordinal, name, architecture, .. } in cards.iter().filter(|card| !usable(card)) {
                tracing::info!(
                    "passing over card {ordinal}, {name} ({architecture}): this build has no kernels for it"
                );
            }
        }
        Ok(chosen)
    }
}

/// Two idle cards of one kind differ by a few MiB, which should not move the choice from one start to the next.
const FREE_STEP_BYTES: u64 = 256 << 20;

/// Asking for free memory takes a context, so only rivals are asked. The lower number wins a tie.
fn best(
    mut cards: Vec<DeviceInfo>,
    usable: impl Fn(&DeviceInfo) -> bool,
    free_bytes: impl Fn(&DeviceInfo) -> Option<u64>,
) -> Option<DeviceInfo> {
    let class = |card: &DeviceInfo| (usable(card), !card.integrated);
    let best_class = cards.iter().map(class).max()?;
    cards.retain(|card| class(card) == best_class);
    if cards.len() == 1 || !best_class.0 {
        return cards.into_iter().next();
    }
    let free: Vec<_> = cards.iter().map(free_bytes).collect();
    let enough = free.iter().max()?.map(|most| most.saturating_sub(FREE_STEP_BYTES));
    cards.into_iter().zip(free).find(|(_, free)| *free >= enough).map(|(card, _)| card)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each card as its name and its free MiB, if it opens.
    fn choose(cards: &[(&str, Option<u64>)]) -> Option<usize> {
        let info = |(ordinal, (name, _)): (usize, &(&str, _))| DeviceInfo {
            ordinal,
            name: name.to_string(),
            architecture: String::new(),
            total_bytes: 24 << 30,
            own_bytes: 24 << 30,
            multiprocessors: 1,
            integrated: *name == "integrated",
        };
        let free = |card: &DeviceInfo| cards[card.ordinal].1.map(|mib| mib << 20);
        best(cards.iter().enumerate().map(info).collect(), |card| card.name != "old", free).map(|card| card.ordinal)
    }

    #[test]
    fn the_default_is_the_usable_discrete_card_with_the_most_free_memory() {
        assert_eq!(choose(&[]), None);
        assert_eq!(choose(&[("busy", Some(2000)), ("idle", Some(11000))]), Some(1));
        assert_eq!(choose(&[("integrated", Some(60000)), ("small", Some(8000))]), Some(1));
        assert_eq!(choose(&[("old", Some(24000)), ("integrated", Some(4000))]), Some(1));
        assert_eq!(choose(&[("broken", None), ("full", Some(100))]), Some(1));
        assert_eq!(choose(&[("twin", Some(23000)), ("twin", Some(23010))]), Some(0));
        assert_eq!(choose(&[("old", Some(8000))]), Some(0));
    }
}
