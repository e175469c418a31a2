//! Keeps two processes from writing one file. The system frees a lock when its holder dies.

use std::fs::{self, File, TryLockError};
use std::time::{Duration, Instant};

use crate::{Error, HubSettings};

pub(crate) struct Lock {
    _file: File,
}

impl Lock {
    /// Takes the lock `key`. `activity` says what its holder does, as in "downloading x".
    pub fn take(settings: &HubSettings, key: &str, activity: &str) -> Result<Lock, Error> {
        let folder = settings.home.locks();
        fs::create_dir_all(&folder).map_err(Error::io(&folder))?;
        let path = folder.join(key);
        let file = File::options().append(true).read(true).create(true).open(&path).map_err(Error::io(&path))?;
        let mut waiting_since = None;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Lock { _file: file }),
                Err(TryLockError::Error(error)) => {
                    tracing::warn!("cannot lock {} ({error}); going on without", path.display());
                    return Ok(Lock { _file: file });
                }
                Err(TryLockError::WouldBlock) => {}
            }
            if settings.lock_wait.is_zero() {
                return Err(Error::Busy(activity.to_owned()));
            }
            let since = waiting_since.get_or_insert_with(|| {
                tracing::info!("waiting for another cuesta process that is {activity}");
                Instant::now()
            });
            if since.elapsed() >= settings.lock_wait {
                return Err(Error::Busy(activity.to_owned()));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}
