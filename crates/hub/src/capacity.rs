//! How much this machine's disk and memory hold.

use std::path::Path;

use cuesta_formats::disk;

use crate::Error;

/// Fails unless `needed` more bytes fit under `folder`.
pub(crate) fn check_disk(folder: &Path, needed: u64) -> Result<(), Error> {
    match disk::free_bytes(folder) {
        Ok(free) if free < needed => return Err(Error::Space { folder: folder.to_owned(), needed, free }),
        Ok(_) => {}
        Err(error) => tracing::warn!("cannot tell the free space of {} ({error}); going on", folder.display()),
    }
    Ok(())
}

/// Bytes of RAM that this process may use: the machine's, or its container's limit.
#[cfg(unix)]
pub fn memory_bytes() -> Option<u64> {
    // SAFETY: `sysconf` has no preconditions.
    let (pages, page_bytes) = unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    let installed = u64::try_from(pages).ok()? * u64::try_from(page_bytes).ok()?;
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limit = |path| std::fs::read_to_string(path).ok()?.trim().parse().ok();
    Some(limits.into_iter().filter_map(limit).fold(installed, u64::min))
}

/// Bytes of RAM in the machine.
#[cfg(windows)]
pub fn memory_bytes() -> Option<u64> {
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetPhysicallyInstalledSystemMemory(kibibytes: *mut u64) -> i32;
    }
    let mut kibibytes = 0;
    // SAFETY: the one output is writable.
    (unsafe { GetPhysicallyInstalledSystemMemory(&mut kibibytes) } != 0).then_some(kibibytes * 1024)
}
