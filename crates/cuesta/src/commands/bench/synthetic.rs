//! The flags that make a model with random weights.

use std::path::{Path, PathBuf};
use std::time::Instant;

use cuesta_formats::Format;
use cuesta_synthetic::{Recipe, Release};
use cuesta_system::Home;
use indicatif::{ProgressBar, ProgressStyle};

use crate::flags::numbers::any_whole;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Synthetic model")]
pub struct SyntheticFlags {
    /// Measure random weights in the layout of this release (39, 56, 66, 84 or 22 GB on disk)
    #[arg(long, value_name = "q2_0|iq3_s|ud-iq4_xs|ud-q4_k_xl|qwen3.6", conflicts_with = "model")]
    synthetic: Option<Release>,
    /// Where the file is written, and reused from [default: under the models' folder]
    #[arg(long, value_name = "PATH", requires = "synthetic", conflicts_with = "model")]
    synthetic_file: Option<PathBuf>,
    /// Keep only the first layers, from 4 [default: all]
    #[arg(long, value_name = "N", requires = "synthetic", conflicts_with = "model", value_parser = any_whole::<usize>)]
    layers: Option<usize>,
    /// Rows for each head of the n-gram table; the release has 20000003 or a few more [default: 1000000]
    #[arg(long, value_name = "N", requires = "synthetic", conflicts_with = "model")]
    #[arg(value_parser = any_whole::<u64>)]
    ngram_rows: Option<u64>,
    /// Store the routed experts in this block format, such as nvfp4, mxfp4 or iq1_s, where their rows are whole blocks
    /// [default: the release's]
    #[arg(long, value_name = "FORMAT", requires = "synthetic", conflicts_with = "model", value_parser = block_format)]
    expert_format: Option<Format>,
    /// Also write a draft layer beside the file (2.8 GB; 0.5 GB for qwen3.6), and time its drafts
    #[arg(long, requires = "synthetic", conflicts_with_all = ["model", "mtp"])]
    draft_layer: bool,
    /// Write the file, print its path and stop
    #[arg(long, requires = "synthetic", conflicts_with = "model")]
    pub write_only: bool,
}

impl SyntheticFlags {
    /// The paths of the synthetic model and its sidecar, if they were asked for. Each is written unless it is there.
    pub fn provide(&self) -> anyhow::Result<Option<(PathBuf, Option<PathBuf>)>> {
        let Some(release) = self.synthetic else { return Ok(None) };
        let mut recipe = Recipe::new(release);
        recipe.layers = self.layers.unwrap_or(recipe.layers);
        recipe.ngram_rows = self.ngram_rows.unwrap_or(recipe.ngram_rows);
        recipe.expert_format = self.expert_format;
        let path = match &self.synthetic_file {
            Some(path) => path.clone(),
            None => {
                let experts = self.expert_format.map(|format| format!("-{format}").to_lowercase()).unwrap_or_default();
                let name = format!("{release}{experts}-{}-layers.gguf", recipe.layers);
                Home::from_env()?.synthetic().join(name)
            }
        };
        if !recipe.is_at(&path) {
            write(&path, |threads, progress| recipe.write(&path, threads, progress))?;
        }
        let sidecar = self.draft_layer.then(|| path.with_file_name(format!("mtp-synthetic-{}.gguf", recipe.layers)));
        if let Some(path) = sidecar.as_ref().filter(|path| !recipe.sidecar_is_at(path)) {
            write(path, |threads, progress| recipe.write_sidecar(path, threads, progress))?;
        }
        Ok(Some((path, sidecar)))
    }
}

fn block_format(name: &str) -> Result<Format, String> {
    Format::from_name(name).filter(|format| !format.is_float()).ok_or_else(|| {
        let known: Vec<_> =
            Format::ALL.iter().filter(|format| !format.is_float()).map(|format| format.name()).collect();
        format!("the block formats are {}", known.join(", "))
    })
}

pub(super) fn write(
    path: &Path,
    work: impl FnOnce(usize, &(dyn Fn(u64, u64) + Sync)) -> Result<(), cuesta_synthetic::Error>,
) -> anyhow::Result<()> {
    let began = Instant::now();
    let style = ProgressStyle::with_template("writing random weights {wide_bar} {percent}%, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style);
    let written = work(std::thread::available_parallelism().map_or(1, usize::from), &|bytes, total| {
        bar.set_length(total);
        bar.inc(bytes);
    });
    bar.finish_and_clear();
    written?;
    let size = cuesta_system::Size::Decimal(bar.position());
    tracing::info!("wrote {size} to {} in {:.1} s", path.display(), began.elapsed().as_secs_f64());
    Ok(())
}
