//! Hands out aligned parts of a range of device addresses. Carving from address 0 measures a layout.

/// Every part starts on this boundary, and kernels may read up to 16 bytes past a part's end.
pub const ALIGNMENT: u64 = 256;
pub const OVERREAD: u64 = 16;

pub struct Carver {
    next: u64,
}

impl Carver {
    pub fn new(start: u64) -> Carver {
        Carver { next: start }
    }

    pub fn bytes(&mut self, bytes: usize) -> u64 {
        let address = self.next;
        self.next = (address + bytes as u64 + OVERREAD).next_multiple_of(ALIGNMENT);
        address
    }

    pub fn array<T>(&mut self, count: usize) -> u64 {
        self.bytes(count * size_of::<T>())
    }

    pub fn end(&self) -> u64 {
        self.next
    }
}
