//! Asks for memory before it is needed. The hardware's own prefetcher stops at every page.

use crate::Matrix;
use crate::tiles::Tile;

/// Bytes by which prefetches run ahead of a kernel.
pub(crate) const DISTANCE: usize = 4096;
const LINE_BYTES: usize = 64;

/// Starts to bring the line at `address`, which need not be valid, into the L2 cache: that has room for more
/// outstanding misses than L1.
#[inline(always)]
fn line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[inline(always)]
pub(crate) fn span(start: *const u8, bytes: usize) {
    for index in 0..bytes.div_ceil(LINE_BYTES) {
        line(start.wrapping_add(index * LINE_BYTES));
    }
}

/// The first weights of a thread's share. A kernel's own prefetches begin [`DISTANCE`] bytes in.
#[derive(Default)]
pub(crate) struct Upcoming<'a>(&'a [u8]);

impl<'a> Upcoming<'a> {
    /// As much as stays in the smallest L2 cache until it is used.
    const MAX_BYTES: usize = 128 * 1024;

    pub fn new(matrix: &Matrix<'a>, first: &Tile) -> Self {
        let stride = matrix.row_bytes();
        let bytes = &matrix.bytes[first.rows.start * stride..first.stream_end * stride];
        Self(&bytes[..bytes.len().min(Self::MAX_BYTES)])
    }

    /// Prefetches the next `bytes` bytes, or what is left.
    pub fn fetch(&mut self, bytes: usize) {
        let (now, later) = self.0.split_at(bytes.min(self.0.len()));
        span(now.as_ptr(), now.len());
        self.0 = later;
    }
}
