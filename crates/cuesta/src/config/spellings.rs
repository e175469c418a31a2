//! Strata's and llama-server's flags, and what each means here.

use anyhow::Context;
use cuesta_model::MAX_WINDOW;

use super::setting::{Setting, printable};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takes {
    Nothing,
    Value,
    /// Perhaps `on`, `off`, `auto` or a number. `--slots` is a count in Strata, and a switch in llama-server.
    Perhaps,
}

/// Flags are separated by spaces, and one flag's names by `|`. The first name stands for all. Those that neither a
/// command nor [`translate`] knows are accepted, and have no effect.
const FLAGS: [(Takes, &str); 3] = [
    (
        Takes::Value,
        "model|m|native|hf|hfr|hf-repo parallel|np|batch mtp|md|model-draft|spec-draft-model \
         prefill|ub|ubatch-size pool-workers|t|threads vram-reserve-mib|fitt|fit-target gpu|mg|main-gpu device|dev \
         conversation-cache-mib|cram|cache-ram prompt-cache|ctxcp|ctx-checkpoints|swa-checkpoints seed|s \
         spec-min-p|spec-draft-p-min|draft-p-min idle-unload|sleep-idle-seconds max-context|kv-unified-per-slot \
         repeat-penalty|repetition-penalty ctx-size|c cache-type-k|ctk cache-type-v|ctv spec-type models-preset \
         spec-draft-n-max|draft-max|draft-n|draft reasoning|rea \
         engine pack ple-gguf kv kv-resident short-read adapt-async pool-affinity resident-budget-gib \
         shared-expert-arena ple-io prompt-cache-every prompt-cache-root conversation-cache-slots layer-split \
         mmproj|mm batch-size|b n-gpu-layers|ngl|gpu-layers n-cpu-moe|ncmoe override-tensor|ot load-mode|lm \
         moe-cache-mib threads-batch|tb threads-http split-mode|sm tensor-split|ts numa prio poll timeout|to \
         cache-reuse repeat-last-n n-predict|n|predict reasoning-format chat-template chat-template-file \
         n-gpu-layers-draft|ngld spec-draft-n-min|draft-min fit-ctx|fitc verbosity|lv keep",
    ),
    (
        Takes::Nothing,
        "list-devices kv-unified|kvu kv-grow resident-experts mmap-experts vision cpu-moe|cmoe jinja no-jinja \
         mmap no-mmap mlock no-mmproj no-warmup cont-batching|cb metrics props no-slots no-webui no-context-shift \
         swa-full no-kv-offload|nkvo no-op-offload verbose|v",
    ),
    (Takes::Perhaps, "flash-attn|fa fit slots"),
];

fn all() -> impl Iterator<Item = (&'static str, Takes)> {
    FLAGS.iter().flat_map(|(takes, flags)| flags.split_whitespace().map(|names| (names, *takes)))
}

/// The name that stands for this one, and what follows it on a command line.
pub fn find(name: &str) -> Option<(&'static str, Takes)> {
    let (names, takes) = all().find(|(names, _)| names.split('|').any(|other| other == name))?;
    Some((names.split('|').next()?, takes))
}

pub fn long_names<'a>() -> impl Iterator<Item = &'a str> {
    all().flat_map(|(names, _)| names.split('|')).filter(|name| name.len() > 5)
}

/// What a setting comes to in our flags.
#[derive(Default)]
pub struct Meaning {
    /// No value stands for the flag's default.
    pub flags: Vec<(&'static str, Option<String>)>,
    pub note: Option<String>,
    /// Whether another setting takes this one into account.
    pub used_elsewhere: bool,
}

impl Meaning {
    fn flag(name: &'static str, value: impl ToString) -> Meaning {
        Meaning { flags: vec![(name, Some(value.to_string()))], ..Meaning::default() }
    }

    fn default_of(name: &'static str) -> Meaning {
        Meaning { flags: vec![(name, None)], ..Meaning::default() }
    }

    fn noting(self, note: String) -> Meaning {
        Meaning { note: Some(note), ..self }
    }
}

/// `None` if the setting needs no change. `others` are the settings of every source, the strongest last.
pub fn translate(setting: &Setting, others: &[Setting]) -> anyhow::Result<Option<Meaning>> {
    let (text, written) = (setting.text(), &setting.written);
    let lower = text.to_ascii_lowercase();
    let other = |name: &str| others.iter().rfind(|other| other.name == name);
    let number = || text.parse::<u32>().ok().with_context(|| format!("expected a whole number, not {text:?}"));
    Ok(Some(match (&*setting.name, &*lower) {
        ("ctx-size", "0") => Meaning::default_of("max-context"),
        ("ctx-size", _) if others.iter().any(|other| other.written.to_ascii_lowercase().ends_with("slot")) => {
            Meaning::default()
        }
        ("ctx-size", _) => {
            let unified = other("kv-unified").and_then(Setting::truth) == Some(true);
            let slots = other("parallel").and_then(|slots| slots.text().parse::<u32>().ok());
            match slots.filter(|&slots| slots > 1 && !unified) {
                Some(slots) => Meaning::flag("max-context", number()? / slots)
                    .noting(format!("{written} is shared by {slots} requests: --max-context {}", number()? / slots)),
                None => Meaning::flag("max-context", number()?),
            }
        }
        ("kv-unified", _) => Meaning { used_elsewhere: other("ctx-size").is_some(), ..Meaning::default() },
        ("slots", _) if text.parse::<u32>().is_ok() => Meaning::flag("parallel", text),
        ("parallel", "-1" | "auto") => Meaning::default_of("parallel"),
        ("pool-workers", "-1") => Meaning::default_of("pool-workers"),
        ("seed", "-1") => Meaning::default_of("seed"),
        ("idle-unload", "-1" | "0") => Meaning::default_of("idle-unload"),
        ("conversation-cache-mib", "-1") => Meaning::default_of("conversation-cache-mib")
            .noting(format!("{written} -1 is taken as the default, as the cache always has a limit")),
        ("gpu", "auto" | "all") => Meaning::default_of("gpu"),
        ("gpu", _) if text.contains(',') => {
            Meaning::flag("gpu", first(text)).noting(format!("{written} names several cards; using the first of them"))
        }
        ("alias", _) if text.contains(',') => Meaning::flag("alias", first(text))
            .noting(format!("{written} gives several names; using the first of them")),
        ("vram-reserve-mib", _) if text.contains(',') && written.contains("fit") => {
            Meaning::flag("vram-reserve-mib", first(text))
        }
        ("mmap-experts", _) if setting.truth() == Some(true) => Meaning::flag("resident-budget-gib", 0),
        ("device", _) => return Ok(device(&lower, written)),
        ("cache-type-k" | "cache-type-v", _) => {
            let [keys, values] = ["cache-type-k", "cache-type-v"].map(|name| other(name).map_or("f16", Setting::text));
            Meaning::flag("kv", kv_format(keys, values)?)
        }
        ("spec-draft-n-max", _) => Meaning::flag("spec", (number()? as usize + 1).min(MAX_WINDOW)),
        ("spec-type", _) => {
            let has = |part: &str| lower.split(',').any(|kind| kind.contains(part));
            let off = [("mtp", "mtp", "none"), ("ngram", "suffix-draft", "0")].into_iter();
            let flags = off.filter(|(kind, ..)| !has(kind)).map(|(_, name, value)| (name, Some(value.into())));
            Meaning { flags: flags.collect(), used_elsewhere: true, note: None }
        }
        ("reasoning", _) if setting.truth() == Some(false) => Meaning::flag("reasoning-effort", "none"),
        _ => return Ok(None),
    }))
}

fn first(list: &str) -> &str {
    list.split(',').next().unwrap_or_default().trim()
}

/// llama-server names a card with its backend, as in `CUDA0`.
fn device(list: &str, written: &str) -> Option<Meaning> {
    let name = first(list).trim_end_matches(|letter: char| letter.is_ascii_digit());
    let number = &first(list)[name.len()..];
    let mut meaning = match name {
        "none" => return Some(Meaning::flag("device", "cpu")),
        "vulkan" | "sycl" => return Some(Meaning::default()),
        "cuda" if !number.is_empty() => Meaning::flag("device", "cuda"),
        "rocm" if !number.is_empty() => Meaning::flag("device", "hip"),
        _ => return None,
    };
    meaning.flags.push(("gpu", Some(number.into())));
    meaning.note = list.contains(',').then(|| format!("{written} names several cards; using the first of them"));
    Some(meaning)
}

/// The smallest of our formats that keeps both at least about as exactly.
fn kv_format(keys: &str, values: &str) -> anyhow::Result<&'static str> {
    let bits = |name: &str| match &*name.to_ascii_lowercase() {
        "f32" | "f16" | "bf16" => Ok(16),
        "q8_0" | "q5_0" | "q5_1" => Ok(8),
        "q4_0" | "q4_1" | "iq4_nl" => Ok(4),
        _ => Err(anyhow::anyhow!("{} is not a type of cache; expected f16, q8_0 or q4_0", printable(name))),
    };
    Ok(match (bits(keys)?, bits(values)?) {
        (4, 4) => "q4_0",
        (8, 4) => "k8v4",
        (..=8, ..=8) => "int8",
        _ => "fp16",
    })
}
