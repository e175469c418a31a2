//! The flags that say how much of past conversations is kept, and where.

use std::path::PathBuf;

use cuesta_engine::{CacheOptions, DiskOptions, LoadOptions};
use cuesta_formats::Gguf;

use crate::numbers::whole;

const MOST_MIB: u64 = 1 << 32;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Conversations")]
pub struct ConversationFlags {
    /// Checkpoints of the recurrent state that RAM always has room for; 0 turns all reuse off
    #[arg(long, visible_alias = "ctx-checkpoints", value_name = "N")]
    #[arg(value_parser = whole(0..=512usize))]
    #[arg(default_value_t = CacheOptions::default().checkpoints)]
    prompt_cache: usize,
    /// Further RAM for conversations [default: 40% of what the experts leave, up to 8192]
    #[arg(long, visible_alias = "cache-ram", value_name = "MIB", value_parser = whole(0..=MOST_MIB))]
    conversation_cache_mib: Option<u64>,
    /// Disk space for conversations; 0 writes nothing [default: a quarter of what is free, up to 32768]
    #[arg(long, value_name = "MIB", value_parser = whole(0..=MOST_MIB))]
    conversation_disk_mib: Option<u64>,
    /// The folder for them [default: conversations, in CUESTA_HOME]
    #[arg(long, value_name = "FOLDER")]
    conversation_dir: Option<PathBuf>,
    /// With --parallel, the VRAM that conversations may keep once they have fallen out of use
    #[arg(long, value_name = "MIB", value_parser = whole(0..=MOST_MIB))]
    #[arg(default_value_t = CacheOptions::default().stale_bytes >> 20)]
    conversation_vram_mib: u64,
    /// Keep only the live conversation, for a command that is no server
    #[arg(long, hide = true)]
    alone: bool,
}

impl ConversationFlags {
    /// To be called before the model is loaded, as the default for RAM starts from what is free.
    pub fn options(&self, file: &Gguf, load: &LoadOptions) -> CacheOptions {
        // Nothing is stored, so the fingerprint's read of each tensor is spared.
        if self.alone {
            return CacheOptions::default();
        }
        let spare_ram = || {
            let experts = file.header().tensors().iter().filter(|tensor| tensor.name.contains("_exps."));
            let available = load.shared_ram(file);
            cuesta_engine::spare_ram_share(available, experts.map(|tensor| tensor.bytes).sum())
        };
        let bytes = self.conversation_disk_mib.map(|mib| mib << 20);
        let folder = (bytes != Some(0)).then(|| self.conversation_dir.clone().or_else(default_folder)).flatten();
        CacheOptions {
            checkpoints: self.prompt_cache,
            stale_bytes: self.conversation_vram_mib << 20,
            ram_bytes: self.conversation_cache_mib.map_or_else(spare_ram, |mib| mib << 20),
            disk: folder.map(|folder| DiskOptions { bytes, ..DiskOptions::new(folder) }),
            model: cuesta_engine::Fingerprint::of(file),
            ..CacheOptions::default()
        }
    }
}

fn default_folder() -> Option<PathBuf> {
    let settings = cuesta_hub::Settings::from_env();
    let settings = settings.inspect_err(|error| tracing::warn!("conversations are not kept on disk: {error}"));
    Some(settings.ok()?.home.join("conversations"))
}
