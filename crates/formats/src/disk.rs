//! File operations that differ between platforms.

use std::fs::File;
use std::io;
use std::path::Path;

/// Fills `out` from `offset`. Several threads may share the file.
pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    platform::read_at(file, offset, out)
}

/// Writes `bytes` at `offset`. Several threads may share the file.
pub fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    platform::write_at(file, offset, bytes)
}

/// Bytes that this user may still write on the disk of `path`, which need not exist yet.
pub fn free_bytes(path: &Path) -> io::Result<u64> {
    let path = std::path::absolute(path)?;
    platform::free_bytes(path.ancestors().find(|folder| folder.is_dir()).unwrap_or(&path))
}

/// Grows a file to `bytes`, and on Linux takes the room for them at once.
pub fn allocate(file: &File, bytes: u64) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        // SAFETY: the descriptor is open, and no memory is passed.
        let code = unsafe { libc::posix_fallocate(std::os::fd::AsRawFd::as_raw_fd(file), 0, bytes as libc::off_t) };
        if code != 0 && code != libc::EOPNOTSUPP {
            return Err(io::Error::from_raw_os_error(code));
        }
    }
    file.set_len(bytes)
}

#[cfg(unix)]
mod platform {
    use std::os::unix::{ffi::OsStrExt, fs::FileExt};

    use super::*;

    pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
        file.read_exact_at(out, offset)
    }

    pub fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
        file.write_all_at(bytes, offset)
    }

    #[allow(clippy::unnecessary_cast, reason = "the fields' widths differ between systems")]
    pub fn free_bytes(folder: &Path) -> io::Result<u64> {
        let folder = std::ffi::CString::new(folder.as_os_str().as_bytes())?;
        // SAFETY: `statvfs` is plain integers, for which zero is valid.
        let mut disk: libc::statvfs = unsafe { std::mem::zeroed() };
        // SAFETY: the path ends in a zero byte, and `disk` is writable.
        if unsafe { libc::statvfs(folder.as_ptr(), &mut disk) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok((disk.f_bavail as u64).saturating_mul(disk.f_frsize as u64))
    }
}

#[cfg(windows)]
mod platform {
    use std::os::windows::{ffi::OsStrExt, fs::FileExt};
    use std::ptr::null_mut;

    use super::*;

    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetDiskFreeSpaceExW(folder: *const u16, available: *mut u64, total: *mut u64, free: *mut u64) -> i32;
    }

    pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
        repeat(out.len(), io::ErrorKind::UnexpectedEof, |done| file.seek_read(&mut out[done..], offset + done as u64))
    }

    pub fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
        repeat(bytes.len(), io::ErrorKind::WriteZero, |done| file.seek_write(&bytes[done..], offset + done as u64))
    }

    fn repeat(total: usize, stuck: io::ErrorKind, mut step: impl FnMut(usize) -> io::Result<usize>) -> io::Result<()> {
        let mut done = 0;
        while done < total {
            match step(done)? {
                0 => return Err(stuck.into()),
                bytes => done += bytes,
            }
        }
        Ok(())
    }

    pub fn free_bytes(folder: &Path) -> io::Result<u64> {
        let folder: Vec<u16> = folder.as_os_str().encode_wide().chain([0]).collect();
        let mut available = 0;
        // SAFETY: the path ends in a zero, `available` is writable, and the other two outputs may be null.
        match unsafe { GetDiskFreeSpaceExW(folder.as_ptr(), &mut available, null_mut(), null_mut()) } {
            0 => Err(io::Error::last_os_error()),
            _ => Ok(available),
        }
    }
}
