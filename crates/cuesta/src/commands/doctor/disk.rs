//! The space and the speed of the disk that holds the models.

use std::fs::File;
use std::io::ErrorKind::{InvalidInput, UnexpectedEof, Unsupported};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use cuesta_hub::HubSettings;
use cuesta_system::{Home, Size, Uncached, disk};

use super::Finding;

const PIECE: usize = 8 << 20;
const SCRATCH_PIECES: usize = 16;
const MAX_TIME: Duration = Duration::from_secs(2);
/// Under a SATA SSD's.
const SLOW_BYTES_A_SECOND: f64 = 400e6;
const LITTLE_SPACE: u64 = 4 << 30;

pub fn check(file: Option<&Path>) -> Vec<Finding> {
    let home = match HubSettings::from_env().map(|settings| settings.home) {
        Ok(Home(root)) => root,
        Err(error) => return vec![Finding::failure("disk space", error.to_string())],
    };
    let space = match disk::free_bytes(&home) {
        Ok(free) => Finding::ok("disk space", format!("{} free for models", Size::Gib(free)))
            .warn_if(free < LITTLE_SPACE, "Set CUESTA_HOME to a folder on a larger disk"),
        Err(error) => Finding::failure("disk space", format!("{error}; check CUESTA_HOME")),
    };
    let speed = match file.map_or_else(|| scratch_rate(&home), read_rate) {
        Ok(rate) => Finding::ok("disk speed", format!("{:.2} GB/s, read past the file cache", rate / 1e9))
            .warn_if(rate < SLOW_BYTES_A_SECOND, "Starts will be slow; keep the models on an NVMe disk"),
        Err(error) if matches!(error.kind(), InvalidInput | UnexpectedEof | Unsupported) => {
            Finding::warning("disk speed", "not measured: it takes 8 MiB of a file that can be read unbuffered".into())
        }
        Err(error) if file.is_some() => Finding::failure("disk speed", format!("cannot read the file: {error}")),
        Err(error) => Finding::failure("disk speed", format!("cannot use CUESTA_HOME: {error}")),
    };
    vec![space, speed]
}

fn scratch_rate(folder: &Path) -> io::Result<f64> {
    std::fs::create_dir_all(folder)?;
    let path = folder.join(format!("doctor-{}.partial", std::process::id()));
    let mut file = File::create(&path)?;
    // A disk or a file system may compress what is regular.
    let mut piece = vec![0; PIECE];
    fastrand::fill(&mut piece);
    let start = Instant::now();
    let mut pieces = (0..SCRATCH_PIECES).take_while(|&index| index == 0 || start.elapsed() < MAX_TIME);
    let written = pieces.try_for_each(|_| file.write_all(&piece).and_then(|()| file.sync_data()));
    drop(file);
    let rate = written.and_then(|()| read_rate(&path));
    std::fs::remove_file(path).and(rate)
}

/// In bytes a second.
fn read_rate(path: &Path) -> io::Result<f64> {
    // Opening a pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err(InvalidInput.into());
    }
    let file = File::open(path)?;
    let (uncached, mut piece, mut spare) = (Uncached::open(&file)?, vec![1; PIECE], vec![1; 2 * PIECE]);
    let (start, length, mut done) = (Instant::now(), file.metadata()?.len(), 0);
    while done == 0 || (done + PIECE as u64 <= length && start.elapsed() < MAX_TIME) {
        uncached.read_at(done, &mut piece, &mut spare)?;
        done += PIECE as u64;
    }
    Ok(done as f64 / start.elapsed().as_secs_f64())
}
