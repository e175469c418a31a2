//! Copies a sequence's recurrent state between the GPU and a checkpoint's bytes.
//!
//! That is about 100 MB, and every request waits meanwhile. So it passes through the pinned buffer of the logits, which
//! is idle between steps, and the whole pool copies it.

use cuesta_simd::Pool;

use crate::error::Result;
use crate::parallel::in_parallel;
use crate::runner::Runner;

/// What one thread copies at a time.
const TASK_BYTES: usize = 512 << 10;

/// Cuts parts, each an address and a size, into rounds of `room` bytes. The last round may have less.
fn rounds(parts: impl Iterator<Item = (u64, usize)>, room: usize) -> Vec<Vec<(u64, usize)>> {
    let (mut rounds, mut free) = (Vec::<Vec<_>>::new(), 0);
    for (mut address, mut size) in parts {
        while size > 0 {
            if free == 0 {
                rounds.push(Vec::new());
                free = room;
            }
            let taken = size.min(free);
            rounds.last_mut().expect("one was added").push((address, taken));
            (address, size, free) = (address + taken as u64, size - taken, free - taken);
        }
    }
    rounds
}

fn copy(pool: &mut Pool, to: &mut [u8], from: &[u8]) -> Result<()> {
    in_parallel(pool, to.chunks_mut(TASK_BYTES).zip(from.chunks(TASK_BYTES)), |(to, from)| {
        to.copy_from_slice(from);
        Ok(())
    })
}

pub fn read(Runner { gpu, pool, .. }: &mut Runner, sequence: usize, to: &mut [u8]) -> Result<()> {
    let staging: &mut [u8] = bytemuck::cast_slice_mut(gpu.logits.items_mut());
    for (round, to) in rounds(gpu.layout.state.parts(sequence), staging.len()).iter().zip(to.chunks_mut(staging.len()))
    {
        let mut at = 0;
        for &(address, size) in round {
            // SAFETY: the memory is pinned and outlives the stream, and nothing reads it before the wait below.
            unsafe { gpu.handle.stream.download(staging[at..at + size].as_mut_ptr(), address, size)? };
            at += size;
        }
        gpu.handle.finish()?;
        copy(pool, to, &staging[..at])?;
    }
    Ok(())
}

pub fn write(Runner { gpu, pool, .. }: &mut Runner, sequence: usize, from: &[u8]) -> Result<()> {
    let staging: &mut [u8] = bytemuck::cast_slice_mut(gpu.logits.items_mut());
    for (round, from) in rounds(gpu.layout.state.parts(sequence), staging.len()).iter().zip(from.chunks(staging.len()))
    {
        copy(pool, &mut staging[..from.len()], from)?;
        let mut at = 0;
        for &(address, size) in round {
            // SAFETY: the memory is pinned and outlives the stream, and nothing changes it before the wait below.
            unsafe { gpu.handle.queue_write(&gpu.handle.stream, address, &staging[at..at + size])? };
            at += size;
        }
        gpu.handle.finish()?;
    }
    Ok(())
}

#[test]
fn rounds_are_full_and_keep_the_parts_in_order() {
    let cut = rounds([(100, 3), (200, 0), (300, 9), (400, 1)].into_iter(), 5);
    assert_eq!(cut, [vec![(100, 3), (300, 2)], vec![(302, 5)], vec![(307, 2), (400, 1)]]);
}
