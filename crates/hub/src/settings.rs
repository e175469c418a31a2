//! Where the hub is and where files go, read from the environment.

use std::path::{Path, PathBuf};
use std::time::Duration;

use cuesta_system::{Environment, Home};

use crate::{Error, Keeper, elsewhere};

/// All that a [`Library`](crate::Library) takes from its surroundings, but for certificates.
#[derive(Clone, smart_default::SmartDefault)]
pub struct HubSettings {
    /// Downloads and imports go under this folder.
    #[default(Home(PathBuf::new()))]
    pub home: Home,
    /// The hub's address.
    #[default("https://huggingface.co")]
    pub endpoint: String,
    /// The access token, which is sent to `endpoint` alone.
    pub token: Option<String>,
    /// The cache of Hugging Face's own tools, which is read and never written.
    pub hub_cache: Option<PathBuf>,
    /// Other programs' folders of models, which are read and never written.
    pub other_folders: Vec<(Keeper, PathBuf)>,
    /// Whether the network is off limits.
    pub offline: bool,
    /// Whether to go through the proxy that `HTTPS_PROXY` and its kin, or Windows, name.
    pub system_proxy: bool,
    /// The longest silence on a connection.
    #[default(Duration::from_secs(30))]
    pub timeout: Duration,
    /// The pause before the first retry; it doubles each time.
    #[default(Duration::from_millis(500))]
    pub retry_pause: Duration,
    /// The longest wait for another process that is fetching or importing the same file.
    #[default(Duration::from_secs(600))]
    pub lock_wait: Duration,
}

impl HubSettings {
    /// The defaults: the public hub, no token, no proxy and no other cache.
    pub fn new(home: PathBuf) -> HubSettings {
        HubSettings { home: Home(home), ..HubSettings::default() }
    }

    /// Reads `CUESTA_HOME` and the `HF_*` variables.
    pub fn from_env() -> Result<HubSettings, Error> {
        HubSettings::from_variables(&Environment::of_this_process())
    }

    /// Has this and later processes keep downloads and imports in `folder`, and no longer in `CUESTA_HOME`.
    pub fn keep_models_in(folder: &Path) -> Result<(), Error> {
        let note = home_of(&Environment::of_this_process())?.models_folder_note();
        let text = folder.to_str().ok_or_else(|| Error::Setting("the folder's name is not Unicode".into()))?;
        // It shows that the folder can be written to.
        std::fs::create_dir_all(Home(folder.into()).models()).map_err(Error::io(folder))?;
        cuesta_system::disk::replace(&note, format!("{text}\n").as_bytes()).map_err(Error::io(&note))
    }

    fn from_variables(environment: &Environment<'_>) -> Result<HubSettings, Error> {
        let text = |name: &str| (environment.lookup)(name).and_then(|value| tidy(value.to_str()?));
        let path = |name: &str| environment.path(name);
        let home = models_folder(&home_of(environment)?)?;
        let hub_home = path("HF_HOME").or_else(|| Some(environment.xdg_cache()?.join("huggingface")));
        let token_file = path("HF_TOKEN_PATH").or_else(|| Some(hub_home.as_ref()?.join("token")));
        let seconds = |value: String| match value.parse().ok().and_then(|x| Duration::try_from_secs_f64(x).ok()) {
            Some(timeout) if !timeout.is_zero() => Ok(timeout.min(Duration::from_secs(3600))),
            _ => Err(Error::Setting(format!("HF_HUB_DOWNLOAD_TIMEOUT is {value:?}, not a number of seconds"))),
        };
        let defaults = HubSettings::new(home);
        Ok(HubSettings {
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| defaults.endpoint.clone()),
            token: text("HF_TOKEN")
                .or_else(|| text("HUGGING_FACE_HUB_TOKEN"))
                .or_else(|| tidy(&std::fs::read_to_string(token_file?).ok()?)),
            hub_cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .or_else(|| Some(hub_home?.join("hub"))),
            offline: text("HF_HUB_OFFLINE")
                .is_some_and(|flag| ["1", "on", "yes", "true"].contains(&&*flag.to_lowercase())),
            timeout: text("HF_HUB_DOWNLOAD_TIMEOUT").map(seconds).transpose()?.unwrap_or(defaults.timeout),
            other_folders: elsewhere::folders(environment),
            system_proxy: true,
            ..defaults
        })
    }
}

fn home_of(environment: &Environment<'_>) -> Result<Home, Error> {
    environment.home().map_err(|error| Error::Setting(error.to_string()))
}

fn models_folder(home: &Home) -> Result<PathBuf, Error> {
    let note = home.models_folder_note();
    let text = note.is_file().then(|| std::fs::read_to_string(&note)).transpose().map_err(Error::io(&note))?;
    match text.and_then(|text| tidy(&text)).map(|folder| home.root().join(folder)) {
        None => Ok(home.root().into()),
        Some(folder) if folder.is_dir() => Ok(folder),
        // Making it again would fill the disk that the user meant to spare.
        Some(folder) => Err(Error::Setting(format!(
            "models are kept in {}, which is not there; connect its disk, or change or delete {}",
            folder.display(),
            note.display()
        ))),
    }
}

fn tidy(text: &str) -> Option<String> {
    Some(text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(user: &Path, variables: &[(&str, &str)]) -> Result<HubSettings, Error> {
        let lookup = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into());
        HubSettings::from_variables(&Environment { lookup: &lookup, user: Some(user.to_owned()) })
    }

    #[test]
    fn the_token_file_is_read_as_an_editor_saves_it_unless_the_variable_is_set() {
        let user = tempfile::tempdir().unwrap();
        std::fs::write(user.path().join("token"), "\u{feff}hf_file\r\n").unwrap();
        let mut variables = vec![("CUESTA_HOME", "~/models"), ("HF_HOME", "~"), ("HF_ENDPOINT", "")];
        let found = settings(user.path(), &variables).unwrap();
        assert_eq!(found.token.as_deref(), Some("hf_file"));
        assert_eq!(found.home.root(), user.path().join("models"));
        assert_eq!(found.hub_cache, Some(user.path().join("hub")));
        assert_eq!(found.endpoint, "https://huggingface.co");
        variables.push(("HF_TOKEN", " hf_variable "));
        assert_eq!(settings(user.path(), &variables).unwrap().token.as_deref(), Some("hf_variable"));
    }

    #[test]
    fn a_note_moves_the_models_to_a_folder_that_must_be_there() {
        let user = tempfile::tempdir().unwrap();
        let (folder, variables) = (user.path().join("other disk"), [("CUESTA_HOME", "~")]);
        std::fs::write(user.path().join("models-folder.txt"), format!("\u{feff}{}\r\n", folder.display())).unwrap();
        assert!(settings(user.path(), &variables).err().unwrap().to_string().contains("connect its disk"));
        std::fs::create_dir(&folder).unwrap();
        assert_eq!(settings(user.path(), &variables).unwrap().home.root(), folder);
    }

    #[test]
    fn a_timeout_must_be_a_positive_number() {
        for value in ["soon", "0", "-1", "NaN"] {
            let variables = [("CUESTA_HOME", "home"), ("HF_HUB_DOWNLOAD_TIMEOUT", value)];
            let error = settings(Path::new("nobody"), &variables).err().unwrap();
            assert!(error.to_string().contains("HF_HUB_DOWNLOAD_TIMEOUT"), "{error}");
        }
    }
}
