//! The home folder, `CUESTA_HOME`, and every path in it.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

/// The paths in an environment's variables.
pub struct Environment<'a> {
    pub lookup: &'a dyn Fn(&str) -> Option<OsString>,
    /// The user's own folder, for which `~` stands.
    pub user: Option<PathBuf>,
}

impl Environment<'_> {
    pub fn of_this_process() -> Self {
        Environment { lookup: &|name| std::env::var_os(name), user: std::env::home_dir() }
    }

    /// Expands a leading `~`, as no shell does so in a service file or an .env file.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        let path = PathBuf::from((self.lookup)(name).filter(|value| !value.is_empty())?);
        Some(path.strip_prefix("~").ok().zip(self.user.as_ref()).map_or(path.clone(), |(rest, user)| user.join(rest)))
    }

    pub fn xdg_cache(&self) -> Option<PathBuf> {
        self.path("XDG_CACHE_HOME").or_else(|| Some(self.user.as_ref()?.join(".cache")))
    }

    /// The system's place for caches.
    pub fn cache(&self) -> Option<PathBuf> {
        match std::env::consts::OS {
            "windows" => self.path("LOCALAPPDATA"),
            "macos" => self.user.as_ref().map(|user| user.join("Library/Caches")),
            _ => self.xdg_cache(),
        }
    }

    /// `CUESTA_HOME`, or else a folder in the system's place for caches.
    pub fn home(&self) -> io::Result<Home> {
        let root = self.path("CUESTA_HOME").or_else(|| Some(self.cache()?.join("cuesta")));
        root.map(Home).ok_or_else(|| io::Error::other("there is no home folder for models; set CUESTA_HOME"))
    }
}

/// Where cuesta keeps its files. Users have these on disk, so the names must not change.
#[derive(Clone, Debug)]
pub struct Home(pub PathBuf);

impl Home {
    /// It is in the home folder only if `CUESTA_HOME` is set, and otherwise in the system's place for settings.
    pub const CONFIG_FILE: &str = "config.toml";

    pub fn from_env() -> io::Result<Home> {
        Environment::of_this_process().home()
    }

    pub fn root(&self) -> &Path {
        &self.0
    }
}

macro_rules! paths {
    ($($(#[$doc:meta])* $method:ident = $name:literal;)*) => {
        impl Home {
            $($(#[$doc])* pub fn $method(&self) -> PathBuf { self.0.join($name) })*
        }
    };
}

paths! {
    /// Downloads, by repository and commit.
    models = "models";
    /// A text file that names another folder for the downloads and imports.
    models_folder_note = "models-folder.txt";
    /// Unfinished downloads.
    downloads = "downloads";
    /// GGUF files made from safetensors checkpoints.
    imports = "imports";
    /// Lock files, so that one process at a time fetches or imports a file.
    locks = "locks";
    /// Draft sidecars made from Strata's draft folders.
    drafts = "drafts";
    /// Models with random weights, for benchmarks.
    synthetic = "synthetic";
    /// The disk tier of the conversation cache.
    conversations = "conversations";
    /// Each model's ranking of its experts.
    expert_profiles = "expert-profiles";
    /// What `cuesta calibrate` found.
    calibrations = "calibrations";
    /// The record of the fast paths that have failed.
    fallbacks = "fallbacks.json";
    /// The addresses of the running servers.
    running = "running";
}
