//! Typed host memory that the card can address.

use std::marker::PhantomData;

use cuesta_driver::{Device, MappedMemory};

use crate::carve::OVERREAD;
use crate::error::Result;

/// `T` must be plain numbers, for which any bytes are a value. The backend orders all access: the host touches a
/// buffer only while no queued work does, or in its turn of the mailbox's protocol.
pub struct Pinned<T> {
    memory: MappedMemory,
    count: usize,
    item: PhantomData<T>,
}

impl<T: Copy> Pinned<T> {
    pub fn new(device: &Device, count: usize) -> Result<Pinned<T>> {
        let memory = device.allocate_mapped(count * size_of::<T>() + OVERREAD as usize)?;
        Ok(Pinned { memory, count, item: PhantomData })
    }

    /// The card's address for item `index`.
    pub fn address(&self, index: usize) -> u64 {
        self.memory.address() + (index * size_of::<T>()) as u64
    }

    pub fn pointer(&self) -> *mut T {
        self.memory.host().cast()
    }

    pub fn items(&self) -> &[T] {
        // SAFETY: the memory is page-aligned, zeroed and sized for `count` items; see the type's rules for the rest.
        unsafe { std::slice::from_raw_parts(self.pointer(), self.count) }
    }

    pub fn items_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `items`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(), self.count) }
    }
}

/// A table of addresses that the host edits between steps and kernels read from the card's memory.
pub struct AddressTable {
    host: Pinned<u64>,
    address: u64,
    changed: bool,
}

impl AddressTable {
    pub fn new(device: &Device, address: u64, count: usize) -> Result<AddressTable> {
        Ok(AddressTable { host: Pinned::new(device, count)?, address, changed: true })
    }

    pub fn get(&self, index: usize) -> u64 {
        self.host.items()[index]
    }

    pub fn set(&mut self, index: usize, value: u64) {
        self.host.items_mut()[index] = value;
        self.changed = true;
    }

    /// The copy that brings the card up to date, if it is behind.
    pub fn take_update(&mut self) -> Option<(u64, u64, usize)> {
        std::mem::take(&mut self.changed).then(|| (self.host.address(0), self.address, size_of_val(self.host.items())))
    }
}
