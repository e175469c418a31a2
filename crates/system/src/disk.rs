//! File operations that differ between platforms.

use std::fs::File;
use std::io;
use std::path::Path;

pub(crate) use platform::read_some;
use platform::write_some;
#[cfg(windows)]
pub(crate) use platform::{READS, request_at};

/// A file's first `limit` bytes, so that a huge or endless one cannot fill the RAM.
pub fn read_up_to(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    io::Read::read_to_end(&mut io::Read::take(File::open(path)?, limit), &mut bytes).map(|_| bytes)
}

/// Writes a whole file, and creates its folder. A reader sees the old contents or the new, also after a power cut.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    replace_with_mode(path, contents, 0o666)
}

/// The same for a file that only its owner may read.
pub fn replace_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    replace_with_mode(path, contents, 0o600)
}

#[cfg_attr(not(unix), allow(unused_variables, unused_mut))]
fn replace_with_mode(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let (folder, mut builder) = (path.parent().unwrap_or(Path::new(".")), tempfile::Builder::new());
    std::fs::create_dir_all(folder)?;
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(mode));
    let mut temporary = builder.tempfile_in(folder)?;
    io::Write::write_all(&mut temporary, contents)?;
    temporary.as_file().sync_all()?;
    Ok(temporary.persist(path).map(drop)?)
}

/// Makes `target` share `source`'s bytes: by a hard link, or else by a symbolic one where that needs no privilege.
pub fn link(source: &Path, target: &Path) -> io::Result<()> {
    match std::fs::hard_link(source, target) {
        #[cfg(unix)]
        Err(_) => std::os::unix::fs::symlink(source.canonicalize()?, target),
        linked => linked,
    }
}

/// The size of the files in a folder and below it. Links are not followed, and what cannot be read counts nothing.
pub fn folder_bytes(folder: &Path) -> u64 {
    let bytes = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => folder_bytes(&entry.path()),
        metadata => metadata.map_or(0, |file| file.len()),
    };
    folder.read_dir().into_iter().flatten().flatten().map(bytes).sum()
}

/// Opens a file for [`read_at`] and for mapping. Windows serves one read at a time on a file opened the usual way, and
/// on this one allows none of the standard library's reads.
pub fn open_for_threads(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(windows)]
    std::os::windows::fs::OpenOptionsExt::custom_flags(&mut options, platform::FILE_FLAG_OVERLAPPED.0);
    let file = options.read(true).open(path)?;
    #[cfg(windows)]
    read_at_normal_priority(&file);
    // Pages that were read ahead start more read-ahead when they are used, so one header could draw gigabytes into the
    // page cache. A mapping still reads ahead.
    #[cfg(target_os = "linux")]
    // SAFETY: the descriptor is open, and no memory is passed.
    unsafe {
        libc::posix_fadvise(std::os::fd::AsRawFd::as_raw_fd(&file), 0, 0, libc::POSIX_FADV_RANDOM)
    };
    Ok(file)
}

/// A program that Task Scheduler starts has its reads served last. A refusal leaves them so.
#[cfg(windows)]
pub(crate) fn read_at_normal_priority(file: &File) {
    use windows::Win32::Storage::FileSystem::*;

    #[repr(align(8))]
    struct Aligned(FILE_IO_PRIORITY_HINT_INFO);
    let hint = Aligned(FILE_IO_PRIORITY_HINT_INFO { PriorityHint: IoPriorityHintNormal });
    let (pointer, size) = ((&raw const hint.0).cast(), size_of_val(&hint.0) as u32);
    // SAFETY: the file is open, and the structure is of the stated kind, size and alignment.
    let _ = unsafe { SetFileInformationByHandle(crate::handle(file), FileIoPriorityHintInfo, pointer, size) };
}

/// Fills `out` from `offset`. Several threads may share the file.
pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    repeat(out.len(), io::ErrorKind::UnexpectedEof, |done| read_some(file, offset + done as u64, &mut out[done..]))
}

/// Writes `bytes` at `offset`. Several threads may share the file.
pub fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    repeat(bytes.len(), io::ErrorKind::WriteZero, |done| write_some(file, offset + done as u64, &bytes[done..]))
}

fn repeat(total: usize, stuck: io::ErrorKind, mut step: impl FnMut(usize) -> io::Result<usize>) -> io::Result<()> {
    let mut done = 0;
    while done < total {
        match step(done) {
            Ok(0) => return Err(stuck.into()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            bytes => done += bytes?,
        }
    }
    Ok(())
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

    pub fn read_some(file: &File, offset: u64, out: &mut [u8]) -> io::Result<usize> {
        file.read_at(out, offset)
    }

    pub fn write_some(file: &File, offset: u64, bytes: &[u8]) -> io::Result<usize> {
        file.write_at(bytes, offset)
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
    use std::os::windows::fs::FileExt;
    use std::sync::atomic::{AtomicU64, Ordering};

    use windows::Win32::Foundation::{ERROR_HANDLE_EOF, ERROR_IO_PENDING};
    pub use windows::Win32::Storage::FileSystem::FILE_FLAG_OVERLAPPED;
    use windows::Win32::Storage::FileSystem::{GetDiskFreeSpaceExW, ReadFile};
    use windows::Win32::System::IO::{GetOverlappedResult, OVERLAPPED, OVERLAPPED_0_0};
    use windows::Win32::System::Threading::CreateEventW;
    use windows::core::{HSTRING, Owned};

    use super::*;
    use crate::{handle, io_error};

    /// One read's length has 32 bits.
    const MAX_BYTES: usize = 1 << 30;

    /// Reads that have ended. The system's own count takes in those of pipes.
    pub static READS: AtomicU64 = AtomicU64::new(0);

    pub fn request_at(offset: u64) -> OVERLAPPED {
        let mut request = OVERLAPPED::default();
        request.Anonymous.Anonymous = OVERLAPPED_0_0 { Offset: offset as u32, OffsetHigh: (offset >> 32) as u32 };
        request
    }

    /// Waits on an event of its own, as the file's is set by any thread's read.
    pub fn read_some(file: &File, offset: u64, out: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the event is new, so nothing else closes it.
        let event = unsafe { Owned::new(CreateEventW(None, true, false, None).map_err(io_error)?) };
        let (mut request, mut bytes) = (OVERLAPPED { hEvent: *event, ..request_at(offset) }, 0);
        let (len, request) = (out.len().min(MAX_BYTES), &raw mut request);
        // SAFETY: a read that has begun is waited for, so the buffer and the request outlive it.
        let outcome = unsafe {
            match ReadFile(handle(file), Some(&mut out[..len]), None, Some(request)) {
                Err(error) if error.code() != ERROR_IO_PENDING.into() => Err(error),
                _ => GetOverlappedResult(handle(file), request, &mut bytes, true),
            }
        };
        READS.fetch_add(1, Ordering::Relaxed);
        match outcome {
            Err(error) if error.code() == ERROR_HANDLE_EOF.into() => Ok(0),
            outcome => outcome.map(|()| bytes as usize).map_err(io_error),
        }
    }

    pub fn write_some(file: &File, offset: u64, bytes: &[u8]) -> io::Result<usize> {
        file.seek_write(bytes, offset)
    }

    pub fn free_bytes(folder: &Path) -> io::Result<u64> {
        // The root of a network share is found only with a backslash at its end.
        let (folder, mut available) = (HSTRING::from(&*folder.join("")), 0);
        // SAFETY: the one output is a local.
        unsafe { GetDiskFreeSpaceExW(&folder, Some(&mut available), None, None) }.map_err(io_error)?;
        Ok(available)
    }
}
