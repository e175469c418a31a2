//! Memory that several threads use.

use std::marker::PhantomData;

/// A value clear of the cache lines that the CPU fetches along with its neighbours'.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Apart<T>(pub T);

/// A buffer that several threads fill, each its own part.
pub(crate) struct SharedSlice<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the users of `part`, `read` and `pointer` see to it that no element is written while another thread uses it.
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// The address of `len` elements from `first`, which must lie in the buffer.
    pub fn pointer(&self, first: usize, len: usize) -> *mut T {
        assert!(first <= self.len && len <= self.len - first);
        self.start.wrapping_add(first)
    }

    /// # Safety
    /// Nothing else may use these elements while the result lives.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part(&self, first: usize, len: usize) -> &mut [T] {
        // SAFETY: `pointer` checks the bounds, and the caller has sole use.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(first, len), len) }
    }

    /// # Safety
    /// Nothing may write these elements while the result lives.
    pub unsafe fn read(&self, first: usize, len: usize) -> &[T] {
        // SAFETY: `pointer` checks the bounds, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.pointer(first, len), len) }
    }
}
