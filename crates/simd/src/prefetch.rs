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

/// Starts to take the lines of `count` floats from whoever has them. Otherwise the next atomic operation, which waits
/// for all stores, would wait for those lines.
pub(crate) fn for_writing(start: *const f32, count: usize) {
    for offset in (0..4 * count).step_by(LINE_BYTES) {
        let address = start.wrapping_byte_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and CPUs without this one treat it as doing nothing.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = address;
    }
}

pub(crate) fn slice<T>(items: &[T]) {
    span(items.as_ptr().cast(), size_of_val(items));
}

/// Prefetches what the kernel's own prefetches would leave out.
pub(crate) fn start_of(matrix: &Matrix<'_>, tile: &Tile) {
    if tile.begins_stream {
        Upcoming::new(matrix, tile).fetch(DISTANCE);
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
        slice(now);
        self.0 = later;
    }
}
