//! Brings a snapshot's files onto this machine: by a link to a copy that is here, or else from the hub.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use cuesta_system::{ByteProgress, Size};

use crate::client::{HubClient, RetryPolicy};
use crate::digest::Digest;
use crate::listing::ListedFile;
use crate::lock::Lock;
use crate::store::{self, Snapshot};
use crate::{Error, HubSettings, capacity};

pub(crate) struct Download<'a> {
    pub settings: &'a HubSettings,
    pub client: &'a HubClient,
    pub snapshot: &'a Snapshot,
    /// Whether to hash again the files that were checked when they came.
    pub verify: bool,
}

impl Download<'_> {
    /// Fetches the files that are not here yet, having checked that all of them fit.
    pub fn fetch(&self, files: &[ListedFile]) -> Result<(), Error> {
        self.check_room(files)?;
        files.iter().try_for_each(|entry| self.fetch_one(entry))
    }

    pub fn check_room(&self, files: &[ListedFile]) -> Result<(), Error> {
        let needed = files.iter().map(|entry| self.missing_bytes(entry)).fold(0, u64::saturating_add);
        capacity::check_disk(self.settings.home.root(), needed)
    }

    fn missing_bytes(&self, entry: &ListedFile) -> u64 {
        if entry.is_at(&self.snapshot.path_of(entry))
            || !store::duplicates(self.settings, self.snapshot, entry).is_empty()
        {
            return 0;
        }
        entry.bytes.saturating_sub(self.partial_path(entry).metadata().map_or(0, |partial| partial.len()))
    }

    fn partial_path(&self, entry: &ListedFile) -> PathBuf {
        self.snapshot.partial_path(self.settings, entry)
    }

    fn fetch_one(&self, entry: &ListedFile) -> Result<(), Error> {
        let _lock =
            Lock::take(self.settings, &self.snapshot.key_of(entry), &format!("downloading {}", entry.file_name()))?;
        let (target, partial) = (self.snapshot.path_of(entry), self.partial_path(entry));
        if entry.is_at(&target) && (!self.verify || Digest::of_file(entry, &target)?.matches()) {
            return Ok(());
        }
        if fs::remove_file(&target).is_ok() {
            tracing::warn!("{} is damaged; fetching it again", target.display());
        }
        for folder in [&target, &partial].into_iter().filter_map(|path| path.parent()) {
            fs::create_dir_all(folder).map_err(Error::io(folder))?;
        }
        for duplicate in store::duplicates(self.settings, self.snapshot, entry) {
            if (duplicate.checked && !self.verify) || Digest::of_file(entry, &duplicate.path)?.matches() {
                tracing::info!("reusing {}", duplicate.path.display());
                return link(&duplicate.path, &target, &partial).map_err(Error::io(&target));
            }
            tracing::warn!("not reusing {}, as its hash is wrong", duplicate.path.display());
        }
        if entry.digest.is_none() {
            tracing::warn!("the hub gives no hash for {}; only its size is checked", entry.path);
        }
        let resumed = partial.exists();
        let mut sound = self.download(entry, &partial)?;
        if !sound && resumed {
            tracing::warn!("{} has the wrong hash after resuming; starting over", entry.path);
            sound = self.download(entry, &partial)?;
        }
        if !sound {
            let fix = "it was discarded; try again, and check the proxy or mirror if this repeats";
            return Err(Error::Hub(format!("{} does not have its published size and hash; {fix}", entry.path)));
        }
        fs::rename(&partial, &target).map_err(Error::io(&target))
    }

    /// Completes `partial`. If it then proves wrong, removes it and returns false.
    fn download(&self, entry: &ListedFile, partial: &Path) -> Result<bool, Error> {
        File::options().append(true).create(true).open(partial).map_err(Error::io(partial))?;
        let mut digest = Digest::of_file(entry, partial)?;
        capacity::check_disk(self.settings.home.root(), entry.bytes.saturating_sub(digest.bytes))?;
        match digest.bytes {
            0 => tracing::info!("downloading {} ({})", entry.path, Size::Decimal(entry.bytes)),
            done => {
                tracing::info!("resuming {} at {} of {}", entry.path, Size::Decimal(done), Size::Decimal(entry.bytes))
            }
        }
        let mut furthest = digest.bytes;
        self.client.retry(RetryPolicy::ForLimits, |advanced| {
            let result = self.append(entry, partial, &mut digest);
            *advanced = digest.bytes > furthest;
            furthest = furthest.max(digest.bytes);
            result
        })?;
        let sound = digest.matches();
        let settle =
            || if sound { File::options().append(true).open(partial)?.sync_all() } else { fs::remove_file(partial) };
        settle().map_err(Error::io(partial))?;
        Ok(sound)
    }

    /// Appends what one connection brings. `digest` always covers exactly the bytes of `partial`.
    fn append<'e>(&self, entry: &'e ListedFile, partial: &Path, digest: &mut Digest<'e>) -> Result<(), Error> {
        if digest.bytes >= entry.bytes {
            return Ok(());
        }
        let (mut body, sent_from) =
            self.client.read(&self.snapshot.repo, &self.snapshot.commit, entry, digest.bytes, None)?;
        let start = digest.bytes;
        if sent_from != start {
            // What is here stays, as this answer may break off early, or not be the file at all.
            tracing::warn!("the server cannot resume {}; passing over its first {}", entry.path, Size::Decimal(start));
            let skipped = io::copy(&mut body.by_ref().take(start), &mut io::sink());
            skipped.map_err(|error| Error::Network(format!("the download of {} stopped: {error}", entry.path)))?;
        }
        let mut file = File::options().append(true).open(partial).map_err(Error::io(partial))?;
        let progress = ByteProgress::new(entry.file_name().to_owned(), start, entry.bytes);
        let (mut body, mut buffer) = (body.take(entry.bytes - start), vec![0; 1 << 18]);
        while digest.bytes < entry.bytes {
            let broke = |cause: &dyn std::fmt::Display| {
                Error::Network(format!(
                    "the download of {} stopped at {}: {cause}",
                    entry.path,
                    Size::Decimal(digest.bytes)
                ))
            };
            let read = match body.read(&mut buffer) {
                Ok(0) => return Err(broke(&"the server sent too little")),
                Ok(read) => read,
                Err(error) => return Err(broke(&error)),
            };
            file.write_all(&buffer[..read]).map_err(Error::io(partial))?;
            digest.update(&buffer[..read]);
            progress.advance(read as u64);
        }
        Ok(())
    }
}

/// Makes `target` share `source`'s bytes, by the cheapest means that the file systems allow.
fn link(source: &Path, target: &Path, partial: &Path) -> io::Result<()> {
    let source = source.canonicalize()?;
    let Err(error) = cuesta_system::disk::link(&source, target) else {
        // An abandoned download of the same bytes, if there is one, is now of no use.
        let _ = fs::remove_file(partial);
        return Ok(());
    };
    tracing::info!("cannot link to {} ({error}); copying it", source.display());
    fs::copy(&source, partial).and_then(|_| fs::rename(partial, target))
}
