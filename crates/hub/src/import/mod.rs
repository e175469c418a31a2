//! Turns a safetensors checkpoint into a standard GGUF.
//!
//! An architecture's module fills an [`ImportPlan`]: the metadata, and for each tensor the checkpoint rows that it is
//! made of. The plan is checked whole before a byte is written; [`convert`] then streams it through all cores.

mod config;
mod convert;
mod granitemoe;
mod plan;
mod qwen;
mod qwen35moe;
mod qwen4exp;
mod safetensors;
mod vocabulary;

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use cuesta_formats::{Format, Gguf, Header, RemoteFile, TensorInfo, Writer, quoted};
use cuesta_system::Size;

use self::config::Config;
use self::plan::ImportPlan;
use self::safetensors::Safetensors;
use crate::digest::sha256;
use crate::lock::Lock;
use crate::{Error, HubSettings, capacity};

/// Raised whenever the same checkpoint would give a different file, so that old imports are redone.
const IMPORT_VERSION: u32 = 1;
const FINGERPRINT_KEY: &str = "cuesta.import.fingerprint";

/// The files that an import reads besides the weights, config.json first.
pub(crate) const SMALL_FILES: &[&str] = &[
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    safetensors::INDEX,
];

/// How an import stores its large matrices. The discriminants are the values of `general.file_type`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Quant {
    /// 32-bit floats.
    F32 = 0,
    /// IEEE 16-bit floats.
    F16 = 1,
    /// bfloat16, which most checkpoints hold.
    Bf16 = 32,
    /// 8-bit blocks.
    #[default]
    Q8_0 = 7,
}

impl Quant {
    fn format(self) -> Format {
        match self {
            Quant::F32 => Format::F32,
            Quant::F16 => Format::F16,
            Quant::Bf16 => Format::Bf16,
            Quant::Q8_0 => Format::Q8_0,
        }
    }
}

impl FromStr for Quant {
    type Err = String;

    fn from_str(name: &str) -> Result<Quant, String> {
        let all = [Quant::F32, Quant::F16, Quant::Bf16, Quant::Q8_0];
        let named = all.into_iter().find(|quant| quant.format().name().eq_ignore_ascii_case(name));
        named.ok_or_else(|| "choose f32, f16, bf16 or q8_0".to_owned())
    }
}

/// Writes the checkpoint in `folder` to `target`, which appears whole or not at all.
pub fn import(folder: &Path, target: &Path, quant: Quant) -> Result<(), Error> {
    let source = folder.canonicalize().map_err(Error::io(folder))?;
    write(&Safetensors::open(folder)?, &model_name(&source), target, quant)
}

/// The stored import of `folder`, made now unless a current one exists. `source` names where the checkpoint is from.
pub(crate) fn once(settings: &HubSettings, folder: &Path, source: &Path, quant: Quant) -> Result<PathBuf, Error> {
    check_supported(folder)?;
    let checkpoint = Safetensors::open(folder)?;
    let (name, place, imports) = (model_name(source), place_of(source), self::folder(settings, source));
    let mut target = imports.join(format!("{name}-{}.gguf", quant.format()));
    if version_of(&target) > Some(IMPORT_VERSION) {
        // The later release that made it would only have to make it again.
        target.set_extension(format!("v{IMPORT_VERSION}.gguf"));
    }
    let fingerprint = fingerprint(&checkpoint)?;
    let is_current =
        || Gguf::open(&target).is_ok_and(|file| file.header().metadata().require(FINGERPRINT_KEY) == Ok(&*fingerprint));
    if is_current() {
        return Ok(target);
    }
    let _lock = Lock::take(settings, &format!("{place}-{}", quant.format()), &format!("importing {name}"))?;
    if !is_current() {
        if target.exists() {
            tracing::info!("importing {name} again, as the checkpoint or its import has changed");
        }
        fs::create_dir_all(&imports).map_err(Error::io(&imports))?;
        write(&checkpoint, &name, &target, quant)?;
    }
    Ok(target)
}

fn place_of(source: &Path) -> String {
    sha256(source.as_os_str().as_encoded_bytes())[..16].into()
}

/// Where the imports of the checkpoint from `source` are stored.
pub(crate) fn folder(settings: &HubSettings, source: &Path) -> PathBuf {
    settings.home.imports().join(place_of(source))
}

/// The header that an import of `folder` would have, less its tokenizer.
pub(crate) fn header(folder: &Path, quant: Quant) -> Result<Header, Error> {
    let config = Config::of_model(folder)?;
    architecture(&config)?;
    planned_header(&Safetensors::open(folder)?, &config, quant)
}

/// The same for a checkpoint on the hub, from its config.json and its files of weights.
pub(crate) fn remote_header(
    config_path: &Path,
    config: &[u8],
    weights: impl Iterator<Item = (PathBuf, RemoteFile)>,
    quant: Quant,
) -> Result<Header, Error> {
    let config = Config::parse(config_path.into(), &String::from_utf8_lossy(config))?.flattened()?;
    architecture(&config)?;
    planned_header(&Safetensors::of_files(&config_path.with_file_name(""), weights.map(Ok))?, &config, quant)
}

fn planned_header(checkpoint: &Safetensors, config: &Config, quant: Quant) -> Result<Header, Error> {
    let (architecture, describe) = architecture(config)?;
    let mut plan = ImportPlan::new(checkpoint, architecture, quant.format());
    describe(&mut plan, config)?;
    plan.check_nothing_left()?;
    let tensors = plan.outputs.iter().map(|output| {
        let (name, shape, format) = (output.name.clone(), output.shape(), output.format);
        let bytes = format.tensor_bytes(&shape);
        TensorInfo { name, shape, format, shard: 0, offset: 0, bytes }
    });
    Ok(Header::new(plan.metadata.clone(), tensors.collect()))
}

fn version_of(import: &Path) -> Option<u32> {
    let file = Gguf::open(import).ok()?;
    file.header().metadata().require::<&str>(FINGERPRINT_KEY).ok()?.split_once(':')?.0.parse().ok()
}

/// Fails unless `folder`'s config.json is of a model that can be imported.
pub(crate) fn check_supported(folder: &Path) -> Result<(), Error> {
    architecture(&Config::of_model(folder)?).map(drop)
}

/// Whether `folder` has all its weights and its tokenizer.
pub(crate) fn is_whole(folder: &Path) -> bool {
    Safetensors::open(folder).is_ok()
        && ["tokenizer.json", "tokenizer_config.json"].iter().all(|x| folder.join(x).exists())
}

type Describe = fn(&mut ImportPlan<'_>, &Config) -> Result<(), Error>;

fn architecture(config: &Config) -> Result<(&'static str, Describe), Error> {
    let found: (_, Describe) = match config.text("model_type").unwrap_or("") {
        "granitemoe" => ("granitemoe", granitemoe::describe),
        "qwen3_5_moe" | "qwen3_5_moe_text" => ("qwen35moe", qwen35moe::describe),
        "qwen4_exp" | "qwen4_exp_text" => ("qwen4exp", qwen4exp::describe),
        other => {
            let known = "granitemoe, qwen3_5_moe and qwen4_exp";
            return Err(config.error(format!("model_type {} is not supported, only {known}", quoted(other))));
        }
    };
    if config.get("quantization_config").is_some() {
        return Err(config.error("the checkpoint is quantised; use the BF16 checkpoint or a GGUF release"));
    }
    Ok(found)
}

fn write(checkpoint: &Safetensors, name: &str, target: &Path, quant: Quant) -> Result<(), Error> {
    let config = Config::of_model(&checkpoint.folder)?;
    let (architecture, describe) = architecture(&config)?;
    let mut plan = ImportPlan::new(checkpoint, architecture, quant.format());
    plan.metadata.insert("general.type", "model");
    plan.metadata.insert("general.name", name);
    plan.metadata.insert("general.file_type", quant as u32);
    plan.metadata.insert("general.quantization_version", 2u32);
    plan.metadata.insert(FINGERPRINT_KEY, fingerprint(checkpoint)?);
    describe(&mut plan, &config)?;
    plan.check_nothing_left()?;
    vocabulary::describe(&mut plan.metadata, &checkpoint.folder, &config)?;

    let tensors = plan.outputs.iter().map(|output| (output.name.clone(), output.shape(), output.format));
    let writer = Writer::create(target, &plan.metadata, tensors)?;
    // Where the file system is sparse, the new file has taken no space yet; elsewhere creating it was the check.
    if cfg!(unix) {
        capacity::check_disk(target.parent().filter(|x| x.is_dir()).unwrap_or(Path::new(".")), writer.file_bytes())?;
    }
    tracing::info!("importing {name} as {} ({})", quant.format(), Size::Decimal(writer.file_bytes()));
    convert::run(checkpoint, &plan.outputs, &writer, name)?;
    Ok(writer.finish()?)
}

fn model_name(source: &Path) -> String {
    source.file_name().map_or("model".into(), |name| name.to_string_lossy().replace(char::is_control, "_"))
}

/// Changes when any file that the import reads does.
fn fingerprint(checkpoint: &Safetensors) -> Result<String, Error> {
    let small = SMALL_FILES.iter().map(|name| checkpoint.folder.join(name)).filter(|path| path.exists());
    let mut stamps = String::new();
    for path in small.chain(checkpoint.paths().map(Path::to_owned)) {
        let file = path.metadata().map_err(Error::io(&path))?;
        let modified = file.modified().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
        let name = path.file_name().unwrap_or_default().display();
        stamps += &format!("{name} {} {}\n", file.len(), modified.unwrap_or_default().as_nanos());
    }
    Ok(format!("{IMPORT_VERSION}:{}", sha256(stamps.as_bytes())))
}
