//! Asks for memory before it is needed. The hardware's own prefetcher stops at every page.

/// Bytes by which prefetches run ahead of a kernel.
pub(crate) const DISTANCE: usize = 4096;
pub(crate) const LINE_BYTES: usize = 64;

/// Starts to bring the line at `address`, which need not be valid, into the L2 cache: that has room for more
/// outstanding misses than L1.
#[inline(always)]
pub(crate) fn line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Prefetches the start of `bytes`, as far as a kernel's own prefetches begin.
pub(crate) fn start(bytes: &[u8]) {
    bytes[..bytes.len().min(DISTANCE)].chunks(LINE_BYTES).for_each(|chunk| line(chunk.as_ptr()));
}
