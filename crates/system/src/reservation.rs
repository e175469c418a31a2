//! Keeps the process's allocators out of a range of addresses.

use std::io;

/// Addresses that nothing else in the process gets until this is dropped.
#[derive(Debug)]
pub struct Reservation {
    #[cfg(windows)]
    base: usize,
}

#[cfg(windows)]
impl Reservation {
    /// Fails if part of the range is in use. `None` if the process cannot have such addresses anyway.
    pub fn new(start: u64, bytes: usize) -> io::Result<Option<Reservation>> {
        use windows::Win32::System::Memory::{MEM_RESERVE, PAGE_NOACCESS, VirtualAlloc};
        use windows::Win32::System::SystemInformation::{GetSystemInfo, SYSTEM_INFO};

        let mut system = SYSTEM_INFO::default();
        // SAFETY: the output is a local.
        unsafe { GetSystemInfo(&mut system) };
        let room = (system.lpMaximumApplicationAddress.addr() + 1).saturating_sub(start as usize);
        if room == 0 {
            return Ok(None);
        }
        let wanted = std::ptr::without_provenance(start as usize);
        // SAFETY: reserving fails where anything lies, so it changes no memory.
        let base = unsafe { VirtualAlloc(Some(wanted), bytes.min(room), MEM_RESERVE, PAGE_NOACCESS) };
        if base.is_null() { Err(io::Error::last_os_error()) } else { Ok(Some(Reservation { base: base.addr() })) }
    }
}

#[cfg(windows)]
impl Drop for Reservation {
    fn drop(&mut self) {
        use windows::Win32::System::Memory::{MEM_RELEASE, VirtualFree};

        // SAFETY: the reservation is ours, holds no memory, and is released once.
        let _ = unsafe { VirtualFree(std::ptr::without_provenance_mut(self.base), 0, MEM_RELEASE) };
    }
}

#[cfg(not(windows))]
impl Reservation {
    /// Always `None`: here GPU drivers reserve the addresses that they hand out.
    pub fn new(_start: u64, _bytes: usize) -> io::Result<Option<Reservation>> {
        Ok(None)
    }
}

#[cfg(windows)]
#[test]
fn a_range_is_reserved_only_while_it_is_free() {
    let (start, heap) = (0x5000_0000_0000, vec![1u8; 1 << 20]);
    assert!(Reservation::new(heap.as_ptr().addr() as u64, heap.len()).is_err());
    let first = Reservation::new(start, 1 << 20).unwrap();
    assert!(first.is_some() && Reservation::new(start + (1 << 16), 1).is_err());
    drop(first);
    assert!(Reservation::new(start, 1 << 20).unwrap().is_some());
    assert!(Reservation::new(1 << 60, 1 << 20).unwrap().is_none());
}
