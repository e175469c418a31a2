//! From a name to a GGUF file on this machine.

use std::path::{Path, PathBuf};

use cuesta_formats::{Gguf, Header, quoted};

use crate::client::{HubClient, RetryPolicy};
use crate::download::Download;
use crate::listing::{self, Selection};
use crate::store::{Inventory, Located, Snapshot};
use crate::{Error, HubName, HubSettings, Name, Quant, import, remote};

/// The models on this machine and on the hub.
pub struct Library {
    settings: HubSettings,
    check: Option<Box<Check>>,
}

/// Says why a GGUF with this header is not worth its download.
type Check = dyn Fn(&HubName, &Header) -> Result<(), String>;

/// How far to trust what is already downloaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// Use it, and ask the hub only for what is absent.
    Any,
    /// Ask the hub for the latest commit.
    Latest,
    /// Ask the hub, and hash every file again.
    Verified,
}

impl Library {
    /// Touches neither disk nor network.
    pub fn new(settings: HubSettings) -> Library {
        Library { settings, check: None }
    }

    /// Has `check` see each GGUF's header before the download begins.
    pub fn checking(self, check: impl Fn(&HubName, &Header) -> Result<(), String> + 'static) -> Library {
        Library { check: Some(Box::new(check)), ..self }
    }

    /// The settings that it was made with.
    pub fn settings(&self) -> &HubSettings {
        &self.settings
    }

    /// The path of the model's GGUF, after downloading and importing what is needed. `quant` is for checkpoints.
    pub fn get(&self, name: &Name, quant: Option<Quant>, freshness: Freshness) -> Result<PathBuf, Error> {
        let (folder, selection) = match name {
            Name::Path(path) if !path.is_dir() => return Ok(without_import(path.clone(), quant)),
            Name::Path(folder) => (folder.clone(), select_in(folder)?),
            Name::Hub(name) => self.obtain(name, freshness)?,
        };
        if !selection.is_checkpoint {
            return Ok(without_import(folder.join(&selection.files[0].path), quant));
        }
        // Imports are kept by repository, so that a new commit replaces the old one's.
        let source = match name {
            Name::Path(_) => folder.canonicalize().map_err(Error::io(&folder))?,
            Name::Hub(name) => PathBuf::from(&name.repo),
        };
        import::once(&self.settings, &folder, &source, quant_of(name, quant))
    }

    /// Whether [`Library::get`] would need no download.
    pub fn has(&self, name: &HubName) -> bool {
        Inventory::take(&self.settings).find(name).is_some()
    }

    /// The header of what [`Library::get`] would give, with no download and no import.
    pub fn header(&self, name: &Name, quant: Option<Quant>) -> Result<Header, Error> {
        let (folder, selection) = match name {
            Name::Path(path) if !path.is_dir() => return Ok(Gguf::open(path)?.header().clone()),
            Name::Path(folder) => (folder.clone(), select_in(folder)?),
            Name::Hub(hub_name) => match Inventory::take(&self.settings).find(hub_name) {
                Some(Located { folder, selection, .. }) => (folder, selection),
                None => {
                    let client = self.client(hub_name)?;
                    let (snapshot, selection) = self.list(&client, hub_name, RetryPolicy::ForLimits)?;
                    return remote::header(&client, &snapshot, &selection, quant_of(name, quant));
                }
            },
        };
        match selection.is_checkpoint {
            true => import::header(&folder, quant_of(name, quant)),
            false => Ok(Gguf::open(&selection.entry_point(&folder))?.header().clone()),
        }
    }

    fn client(&self, name: &HubName) -> Result<HubClient, Error> {
        if self.settings.offline {
            return Err(Error::Setting(format!("{name} needs the hub, but HF_HUB_OFFLINE is set")));
        }
        HubClient::new(&self.settings)
    }

    fn list(
        &self,
        client: &HubClient,
        name: &HubName,
        retry_policy: RetryPolicy,
    ) -> Result<(Snapshot, Selection), Error> {
        let (commit, files) = client.list(name, retry_policy)?;
        let selection = listing::select(&files, name.selector.as_deref())
            .map_err(|why| Error::Name(format!("{} {why}", name.repo)))?;
        check_listing(name, &selection)?;
        Ok((Snapshot::new(&self.settings, name, commit, files), selection))
    }

    fn obtain(&self, name: &HubName, freshness: Freshness) -> Result<(PathBuf, Selection), Error> {
        let here = Inventory::take(&self.settings).find(name).filter(|_| freshness != Freshness::Verified);
        let mut here = here.map(|Located { folder, selection, .. }| (folder, selection));
        if let Some(here) = here.take_if(|_| freshness == Freshness::Any || self.settings.offline) {
            return Ok(here);
        }
        let client = self.client(name)?;
        let retry_policy = if here.is_some() { RetryPolicy::Brief } else { RetryPolicy::ForLimits };
        match (self.list(&client, name, retry_policy), here) {
            (Ok((mut snapshot, selection)), _) => {
                self.download(&client, name, &mut snapshot, &selection, freshness)?;
                Ok((snapshot.folder, selection))
            }
            (Err(Error::Network(cause)), Some(here)) => {
                tracing::warn!("using {name} as downloaded before: {cause}");
                Ok(here)
            }
            (Err(error), _) => Err(error),
        }
    }

    fn download(
        &self,
        client: &HubClient,
        name: &HubName,
        snapshot: &mut Snapshot,
        selection: &Selection,
        freshness: Freshness,
    ) -> Result<(), Error> {
        let (settings, verify) = (&self.settings, freshness == Freshness::Verified);
        let is_new = !selection.is_checkpoint && !snapshot.holds(selection);
        if let Some(check) = self.check.as_ref().filter(|_| is_new) {
            Download { settings, client, snapshot, verify }.check_room(&selection.files)?;
            let checked = check(name, &remote::header(client, snapshot, selection, Quant::default())?);
            checked.map_err(|why| Error::Hub(format!("{name} is not downloaded, as it would not load: {why}")))?;
        }
        snapshot.save(settings)?;
        let download = Download { settings, client, snapshot, verify };
        if selection.is_checkpoint {
            // config.json comes first, and says whether the weights are worth their download.
            download.fetch(&selection.files[..1])?;
            import::check_supported(&snapshot.folder)?;
        }
        download.fetch(&selection.files)
    }
}

fn select_in(folder: &Path) -> Result<Selection, Error> {
    listing::select(&listing::walk(folder, 1), None).map_err(|why| Error::Name(format!("{} {why}", folder.display())))
}

/// That of the flag, or else the one in a hub name.
fn quant_of(name: &Name, flag: Option<Quant>) -> Quant {
    let Name::Hub(HubName { selector: Some(selector), .. }) = name else { return flag.unwrap_or_default() };
    flag.or(selector.parse().ok()).unwrap_or_default()
}

fn check_listing(name: &HubName, selection: &Selection) -> Result<(), Error> {
    if let Some(entry) = selection.files.iter().find(|entry| !listing::is_safe(&entry.path)) {
        return Err(Error::Hub(format!("{} lists the unsafe file name {}", name.repo, quoted(&entry.path))));
    }
    let published = name.release.map_or(&[][..], |release| release.sha256);
    match selection.files.iter().zip(published).find(|(entry, sha256)| entry.digest.as_deref() != Some(sha256)) {
        Some((entry, _)) => Err(Error::Hub(format!(
            "the hub lists {} without its published SHA-256; check HF_ENDPOINT, and HF_TOKEN if the model is gated",
            entry.path
        ))),
        None => Ok(()),
    }
}

fn without_import(path: PathBuf, quant: Option<Quant>) -> PathBuf {
    if quant.is_some() {
        tracing::warn!("--quant applies to safetensors checkpoints only; {} is used as it is", path.display());
    }
    path
}
