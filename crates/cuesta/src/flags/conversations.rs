//! The flags that say how much of past conversations is kept, and where.

use std::path::PathBuf;

use cuesta_engine::{CacheOptions, DiskOptions, Fingerprint};
use cuesta_formats::Gguf;
use cuesta_load::LoadOptions;
use cuesta_system::Home;

use crate::flags::numbers::whole;

const MAX_MIB: u64 = 1 << 32;

#[derive(Clone, Debug, clap::Args, serde::Serialize, serde::Deserialize)]
#[command(next_help_heading = "Conversations")]
pub struct ConversationFlags {
    /// Checkpoints of the recurrent state that RAM always has room for; 0 turns all reuse off
    #[arg(long, visible_alias = "ctx-checkpoints", value_name = "N")]
    #[arg(value_parser = whole(0..=512usize))]
    #[arg(default_value_t = CacheOptions::default().checkpoints)]
    prompt_cache: usize,
    /// Further RAM for conversations [default: 40% of what the experts leave, up to 8192]
    #[arg(long, visible_alias = "cache-ram", value_name = "MIB", value_parser = whole(0..=MAX_MIB))]
    conversation_cache_mib: Option<u64>,
    /// Disk space for conversations; 0 writes nothing [default: a quarter of what is free, up to 32768]
    #[arg(long, value_name = "MIB", value_parser = whole(0..=MAX_MIB))]
    conversation_disk_mib: Option<u64>,
    /// The most that is written to that disk in a day, by all models together
    #[arg(long, value_name = "MIB", value_parser = whole(0..=MAX_MIB))]
    #[arg(default_value_t = DiskOptions::new(PathBuf::new()).daily_write_bytes >> 20)]
    conversation_write_mib: u64,
    /// The folder for them [default: conversations, in CUESTA_HOME]
    #[arg(long, value_name = "FOLDER")]
    #[serde(with = "cuesta_system::optional_path")]
    conversation_dir: Option<PathBuf>,
    /// The VRAM that conversations may keep once they have sat out twice --parallel requests
    #[arg(long, value_name = "MIB", value_parser = whole(0..=MAX_MIB))]
    #[arg(default_value_t = CacheOptions::default().stale_bytes >> 20)]
    conversation_vram_mib: u64,
}

impl ConversationFlags {
    /// To be called before the model is loaded, as the default for RAM starts from what is free.
    pub fn options(&self, file: &Gguf, load: &LoadOptions, saves_slots: bool) -> CacheOptions {
        let spare_ram =
            || cuesta_engine::spare_ram_share(load.shared_ram(file), cuesta_model::expert_bytes(file.header()));
        let bytes = self.conversation_disk_mib.map(|mib| mib << 20);
        let default_folder =
            || default_folder().inspect_err(|error| tracing::warn!("conversations are not kept on disk: {error}")).ok();
        let model_name = file.paths()[0].file_name().unwrap_or_default().to_string_lossy().into();
        let daily_write_bytes = self.conversation_write_mib << 20;
        let folder = (bytes != Some(0)).then(|| self.conversation_dir.clone().or_else(default_folder)).flatten();
        // Only a file can meet other weights.
        let model = match self.prompt_cache {
            0 => Fingerprint::default(),
            _ if folder.is_some() || saves_slots => Fingerprint::of(file),
            _ => Fingerprint::without_weights(file),
        };
        CacheOptions {
            checkpoints: self.prompt_cache,
            stale_bytes: self.conversation_vram_mib << 20,
            ram_bytes: self.conversation_cache_mib.map_or_else(spare_ram, |mib| mib << 20),
            disk: folder.map(|folder| DiskOptions { bytes, daily_write_bytes, model_name, ..DiskOptions::new(folder) }),
            model,
            ..CacheOptions::default()
        }
    }
}

pub fn default_folder() -> anyhow::Result<PathBuf> {
    Ok(Home::from_env()?.conversations())
}

#[test]
fn weights_are_sampled_only_where_state_can_reach_a_file() {
    use clap::{Args, FromArgMatches};

    let file = Gguf::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/granite.gguf").as_ref()).unwrap();
    for (flag, saves_slots, expected) in [
        ("--conversation-disk-mib=1", false, (true, true)),
        ("--conversation-disk-mib=0", true, (true, true)),
        ("--conversation-disk-mib=0", false, (true, false)),
        ("--prompt-cache=0", true, (false, false)),
    ] {
        let command = ConversationFlags::augment_args(clap::Command::new("serve"));
        let matches = command.get_matches_from(["serve", "--conversation-dir=folder", "--cache-ram=0", flag]);
        let flags = ConversationFlags::from_arg_matches(&matches).unwrap();
        let model = flags.options(&file, &LoadOptions::default(), saves_slots).model;
        assert_eq!((model.of_contents != 0, model.of_weights != 0), expected, "{flag}");
    }
}
