//! The process in which `serve`, `run` and `calibrate` have their engine: this program again. It parses no flags and
//! reads no config file, but receives its [`EngineSettings`] as one value.

mod stamp;

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use cuesta_calibration::Calibrations;
use cuesta_formats::Gguf;
use cuesta_load::{LoadError, LoadOptions};
use cuesta_model::Tuning;
use cuesta_server::Guides;
use cuesta_supervisor::Parent;
use cuesta_system::{Home, process};
use cuesta_text::Tokenizer;
use serde::{Deserialize, Serialize};

use self::stamp::ModelStamp;
use crate::child;
use crate::devices::hip_search;
use crate::flags::conversations::ConversationFlags;
use crate::flags::drafts::DraftFlags;
use crate::flags::serving::ServingFlags;
use crate::flags::vision::VisionFlags;
use crate::output::{load_bar, logging};

/// The process's arguments are this and the model's file.
pub const FLAG: &str = "--engine-for";
/// With the version, as only the same build can decode the settings.
const VARIABLE: &str = concat!("CUESTA_ENGINE_SETTINGS_", env!("CARGO_PKG_VERSION"));
/// For a process that only opens the GPU and makes a plan.
const PROBE_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
pub struct EngineSettings {
    #[serde(skip)]
    pub model: PathBuf,
    pub load: LoadOptions,
    /// `None` keeps only the live conversation, for a command that is no server.
    pub conversations: Option<ConversationFlags>,
    pub saves_slots: bool,
    pub log: logging::LogFlags,
    drafts: DraftFlags,
    vision: VisionFlags,
    /// The flags that win over a stored calibration, if one is to be used.
    calibration: Option<Tuning>,
    stamp: ModelStamp,
    /// Load nothing, and succeed if the GPU has room for all that the model would take.
    only_probes: bool,
}

impl EngineSettings {
    pub fn new(file: &Gguf, flags: &ServingFlags) -> anyhow::Result<Self> {
        Ok(Self {
            model: file.paths()[0].clone(),
            load: flags.engine.options_for_serving(),
            conversations: None,
            saves_slots: false,
            log: logging::flags(),
            drafts: flags.drafts.clone(),
            vision: flags.vision.clone(),
            calibration: (!flags.no_calibration).then(|| flags.engine.tuning()),
            stamp: ModelStamp::new(file, flags.vision.rules(file)?)?,
            only_probes: false,
        })
    }

    pub fn command(&self) -> io::Result<Command> {
        let encoded = BASE64_STANDARD.encode(postcard::to_allocvec(self).map_err(io::Error::other)?);
        let mut command = child::this_program()?;
        hip_search::apply(&hip_search::for_load(&self.load, hip_search::DEADLINE), &mut command);
        command.arg(FLAG).arg(&self.model).env(VARIABLE, encoded);
        Ok(command)
    }

    /// Asks a process of its own, as the question opens the GPU.
    pub fn lacks_vram(&self) -> bool {
        let probe = Self { only_probes: true, ..self.clone() }.command();
        let outcome = probe.and_then(|mut probe| child::status_within(probe.stderr(Stdio::null()), PROBE_DEADLINE));
        let outcome = outcome.map(|status| status.success());
        !outcome.inspect_err(|error| tracing::warn!("taking the GPU for full: {error}")).unwrap_or(false)
    }

    fn probe(&self, path: &Path) -> anyhow::Result<bool> {
        let file = Arc::new(Gguf::open(path)?);
        let options = self.vision.added_to(self.load.clone(), &file)?;
        self.drafts.load_by(file, &options, &|file, options| cuesta_supervisor::lacks_vram(file.header(), options))
    }

    fn serve(mut self, path: &Path, parent: Parent) -> ! {
        self.load.backend.observer = load_bar::observer();
        parent.agree(&mut self.load);
        let load = || {
            let file = Arc::new(Gguf::open(path)?);
            self.stamp.check_model(&file)?;
            let options = self.vision.added_to(self.load, &file)?;
            self.stamp.check_vision(options.backend.vision.as_deref())?;
            let cache = self.conversations.map(|flags| flags.options(&file, &options, self.saves_slots));
            let (backend, tokenizer) = std::thread::scope(|scope| {
                let tokenizer = scope.spawn(|| Tokenizer::from_metadata(file.header().metadata()));
                (self.drafts.load(file.clone(), &options), tokenizer.join())
            });
            let tokenizer = tokenizer.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            let mut backend = backend?;
            if let (Some(given), Ok(home)) = (self.calibration, Home::from_env()) {
                let setup = Calibrations { folder: home.calibrations(), given }.look_up(&mut *backend, file.header());
                parent.calibrate(&mut *backend, &setup);
            }
            anyhow::Ok((backend, self.drafts.drafting(&file), cache, Guides::new(Arc::new(tokenizer?))))
        };
        match load() {
            Ok((backend, drafting, cache, mut guides)) => {
                parent.serve(backend, drafting, &cache.unwrap_or_default(), |recipe| guides.follow(recipe))
            }
            Err(error) => parent.fail(crate::describe(&error), error.downcast_ref().and_then(LoadError::fault_kind)),
        }
    }
}

pub fn main(model: &Path) -> ! {
    let bytes = std::env::var(VARIABLE).ok().and_then(|text| BASE64_STANDARD.decode(text).ok());
    let settings = bytes.and_then(|bytes| postcard::from_bytes::<EngineSettings>(&bytes).ok());
    logging::start(&settings.as_ref().map(|settings| settings.log.clone()).unwrap_or_default());
    if let Some(settings) = settings.as_ref().filter(|settings| settings.only_probes) {
        process::exit(settings.probe(model).unwrap_or(true).into());
    }
    match (Parent::connect(cuesta_driver::call_in_progress), settings) {
        (Ok(parent), Some(settings)) => settings.serve(model, parent),
        (Ok(parent), None) => parent.fail("cuesta was updated while the server ran; restart the server".into(), None),
        (Err(error), _) => {
            tracing::error!("the engine cannot reach its server: {error}");
            process::exit(1)
        }
    }
}
