//! From what the user typed, config files and variables to one plain list of our own flags.
//!
//! Each source becomes a [`ConfigSource`] of named [`Setting`]s. [`spellings`] turns other programs' names and values
//! into ours, [`merge`] lets later sources win, and clap parses the result. [`safety`] refuses what must not be
//! ignored. What a command takes is looked up in its definition, so a new flag needs no entry here.

mod command_line;
mod flags;
mod foreign_flags;
mod merge;
mod own_file;
mod paths;
mod preset;
mod safety;
mod setting;
mod several;
mod spellings;
mod strata;
#[cfg(test)]
mod tests;
mod text_file;
mod variables;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, ensure};
use cuesta_system::Home;

use self::flags::Flags;
use self::setting::{ConfigSource, Setting, SourceKind};
pub use self::several::ModelFlags;
pub use self::text_file::{decode as decode_text, read as read_text_file, without_comment};
pub use self::variables::{KEY_VARIABLES, Variables};

static ADOPTED: OnceLock<Resolved> = OnceLock::new();

#[derive(clap::Args)]
#[command(next_help_heading = "Config file")]
struct ConfigFlags {
    /// Read settings from our TOML, Strata's JSON or llama-server's INI; flags win [default: config.toml, for serve,
    /// run and calibrate]
    #[arg(long, value_name = "FILE|none")]
    config: Option<PathBuf>,
    /// Look for the HIP runtime in these folders first
    #[arg(long, value_name = "DIR,...")]
    lib_dirs: Option<String>,
}

/// Gives `--config` and `--lib-dirs` to each subcommand that runs a model.
pub fn add_flags(program: clap::Command) -> clap::Command {
    program.mut_subcommands(|command| {
        if flags::runs_a_model(&command) { <ConfigFlags as clap::Args>::augment_args(command) } else { command }
    })
}

#[derive(Debug, Default)]
pub struct Resolved {
    /// The subcommand and its flags.
    pub words: Vec<OsString>,
    /// The long names of the flags that were typed, and so come from no file or variable.
    pub typed: Vec<String>,
    /// For the log, once it has started.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    /// For the graphics driver and the hub.
    pub variables: Vec<(String, String)>,
    /// A preset's models, if all are to be served.
    pub sections: Vec<ModelFlags>,
}

impl Resolved {
    /// Sets the driver's variables, and keeps these settings for [`adopted`].
    ///
    /// # Safety
    /// No other thread may be running, as the environment changes.
    pub unsafe fn adopt(self) {
        // CUDA puts the fastest GPU first unless it is told to number them as nvidia-smi does.
        let is_numbered =
            ["CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES"].iter().any(|name| std::env::var_os(name).is_some());
        let order = (!is_numbered).then_some(("CUDA_DEVICE_ORDER", "PCI_BUS_ID"));
        for (name, value) in order.into_iter().chain(self.variables.iter().map(|(name, value)| (&**name, &**value))) {
            // SAFETY: the caller's promise.
            unsafe { std::env::set_var(name, value) };
        }
        ADOPTED.get_or_init(|| self);
    }
}

/// This process's settings.
pub fn adopted() -> &'static Resolved {
    ADOPTED.get_or_init(Resolved::default)
}

/// `words` follow the program's name.
pub fn resolve(program: &clap::Command, words: Vec<OsString>, variables: &Variables) -> anyhow::Result<Resolved> {
    let command = words.iter().enumerate().find_map(|(at, word)| Some((at, program.find_subcommand(word)?)));
    let command = command.filter(|(_, command)| flags::runs_a_model(command));
    let asks_for_help = words.first().is_some_and(|word| word == "help");
    let Some((at, command)) = command.filter(|_| !asks_for_help) else {
        command_line::hide_stray_key(program, &words)?;
        return Ok(Resolved { words, ..Resolved::default() });
    };
    let flags = Flags::new(program, command.get_name());
    let mut typed = command_line::read(&flags, [&words[..at], &words[at + 1..]].concat())?;
    for (flag, words) in [("help", &[flags.name(), "--help"][..]), ("list-devices", &["devices"])] {
        if typed.take(flag).is_some() {
            return Ok(Resolved { words: words.iter().map(Into::into).collect(), ..Resolved::default() });
        }
    }
    let names_config = typed.settings.iter().any(|setting| setting.name == "config");
    let mut inherited = if flags.name() == "serve" { variables.llama_server()? } else { ConfigSource::variables() };
    let path_in =
        |setting: Option<Setting>| setting.map(|setting| setting.required_value().map(PathBuf::from)).transpose();
    let mut preset =
        path_in(typed.take("models-preset").or(inherited.take("models-preset")))?.filter(|path| !is_none(path));
    let mut config = path_in(typed.take("config"))?.or_else(|| default_file(flags.name(), variables));
    if let Some(path) = config.take_if(|path| has_ending(path, "ini")) {
        ensure!(preset.replace(path).is_none(), "--config and --models-preset both name a preset; give one");
    }
    let cannot_use = |path: &Path| format!("cannot use {}", path.display());
    let mut sources = Vec::new();
    if let Some(path) = config.filter(|path| !is_none(path)) {
        let mut source = read_file(&path, &flags).with_context(|| cannot_use(&path))?;
        variables.take_precedence_over(&mut source);
        sources.push(source);
    }
    if let Some(path) = preset {
        let (text, file) = (
            text_file::read(&path).with_context(|| cannot_use(&path))?,
            ConfigSource::file(SourceKind::Foreign, &path),
        );
        let all = several::resolve(&text, file.clone(), &flags, &sources, [&inherited, &typed], variables);
        if let Some(resolved) = all.with_context(|| cannot_use(&path))? {
            return Ok(resolved);
        }
        let mut source = preset::read(&text, file, &mut typed).with_context(|| cannot_use(&path))?;
        variables.take_precedence_over(&mut source);
        sources.push(source);
    }
    sources.extend([inherited, typed]);
    let mut resolved = merge::merge(&flags, sources)?;
    resolved.typed.extend(names_config.then(|| "config".into()));
    Ok(resolved)
}

fn is_none(path: &Path) -> bool {
    path.as_os_str().eq_ignore_ascii_case("none")
}

/// A benchmark reads no file unasked. A calibration is for real use, and so has its settings.
fn default_file(command: &str, variables: &Variables) -> Option<PathBuf> {
    let path = variables.config_folder()?.join(Home::CONFIG_FILE);
    (["serve", "run", "calibrate"].contains(&command) && path.exists()).then_some(path)
}

fn has_ending(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(ending))
}

fn read_file(path: &Path, flags: &Flags) -> anyhow::Result<ConfigSource> {
    let text = &text_file::read(path)?;
    if has_ending(path, "json") || text.trim_start().starts_with('{') {
        strata::read(text, ConfigSource::file(SourceKind::Foreign, path))
    } else {
        own_file::read(text, ConfigSource::file(SourceKind::Own, path), flags)
    }
}
