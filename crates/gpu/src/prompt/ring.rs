//! Two banks on the card for the experts that it lacks: one fills while kernels read the other.

use cuesta_driver::{Device, Event};

use crate::backend::Machine;
use crate::carve::Carver;
use crate::error::Result;

struct Bank {
    address: u64,
    filled: Event,
    /// Recorded after the last kernel that reads the bank.
    drained: Event,
    /// The experts in it, and their addresses.
    placed: Vec<(usize, u64)>,
}

pub struct Ring {
    banks: [Bank; 2],
    /// How many fillings have been sent, and how many read.
    sent: usize,
    read: usize,
}

impl Ring {
    pub fn new(device: &Device) -> Result<Ring> {
        let bank = || -> Result<Bank> {
            Ok(Bank { address: 0, filled: device.untimed_event()?, drained: device.untimed_event()?, placed: vec![] })
        };
        Ok(Ring { banks: [bank()?, bank()?], sent: 0, read: 0 })
    }

    /// Places the banks, empty.
    pub fn lay_out(&mut self, bank_bytes: usize, carver: &mut Carver) {
        self.banks.iter_mut().for_each(|bank| bank.address = carver.bytes(bank_bytes));
        self.read = self.sent;
    }

    /// Queues copies to the next bank, whose last filling must have been released.
    pub fn send(&mut self, machine: &Machine, layer: usize, experts: &[usize]) -> Result<()> {
        let (bank, copies) = (&mut self.banks[self.sent % 2], &machine.residence.copies);
        copies.wait(&bank.drained)?;
        let addresses = (bank.address..).step_by(machine.layout.layers.0[layer].slab.bytes);
        bank.placed = experts.iter().copied().zip(addresses).collect();
        let uploads: Vec<_> = bank.placed.iter().map(|&(expert, to)| (layer, expert, to)).collect();
        machine.store.upload(copies, &uploads)?;
        self.sent += 1;
        Ok(copies.record(&bank.filled)?)
    }

    /// Has later kernels wait for the oldest filling, and returns its experts with their addresses.
    pub fn take(&mut self, machine: &Machine) -> Result<Vec<(usize, u64)>> {
        let bank = &mut self.banks[self.read % 2];
        machine.card.stream.wait(&bank.filled)?;
        Ok(std::mem::take(&mut bank.placed))
    }

    /// Frees that filling's bank, once the kernels launched so far have run.
    pub fn release(&mut self, machine: &Machine) -> Result<()> {
        self.read += 1;
        Ok(machine.card.stream.record(&self.banks[(self.read - 1) % 2].drained)?)
    }

    /// Whether all that was sent has arrived.
    pub fn is_idle(&self) -> Result<bool> {
        Ok(self.banks[(self.sent + 1) % 2].filled.is_done()?)
    }
}
