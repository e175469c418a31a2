//! Reads that bypass the page cache, and so take no RAM beyond their own buffer.

use std::fs::File;
use std::io;

/// A second handle to a file, for unbuffered reads.
#[derive(Debug)]
pub struct Uncached(File);

#[cfg(target_os = "linux")]
impl Uncached {
    /// Offsets, lengths and buffers of unbuffered reads are multiples of this.
    const BLOCK: usize = 4096;

    pub fn open(file: &File) -> io::Result<Uncached> {
        use std::os::{fd::AsRawFd, unix::fs::OpenOptionsExt};

        // By descriptor, as the path may by now name another file.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let uncached = Uncached(File::options().read(true).custom_flags(libc::O_DIRECT).open(path)?);
        // Some file systems refuse only the read.
        uncached.read_at(0, &mut [0], &mut Vec::new())?;
        Ok(uncached)
    }

    /// `spare` is a buffer to use again in the next call.
    pub fn read_at(&self, offset: u64, out: &mut [u8], spare: &mut Vec<u8>) -> io::Result<()> {
        use std::os::unix::fs::FileExt;

        let lead = (offset % Self::BLOCK as u64) as usize;
        let len = (lead + out.len()).next_multiple_of(Self::BLOCK);
        spare.resize(spare.len().max(len + Self::BLOCK), 0);
        let skipped = spare.as_ptr().addr().wrapping_neg() % Self::BLOCK;
        let (blocks, mut done) = (&mut spare[skipped..][..len], 0);
        while done < lead + out.len() {
            match self.0.read_at(&mut blocks[done..], offset - lead as u64 + done as u64) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
                // Only the file's end leaves part of a block.
                Ok(bytes) if done + bytes < lead + out.len() && (bytes == 0 || bytes % Self::BLOCK != 0) => {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                Ok(bytes) => done += bytes,
            }
        }
        out.copy_from_slice(&blocks[lead..][..out.len()]);
        Ok(())
    }
}

#[cfg(not(target_os = "linux"))]
impl Uncached {
    pub fn open(_: &File) -> io::Result<Uncached> {
        Err(io::Error::other("only Linux has them"))
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8], _: &mut Vec<u8>) -> io::Result<()> {
        crate::disk::read_at(&self.0, offset, out)
    }
}
