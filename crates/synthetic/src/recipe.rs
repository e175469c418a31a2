//! Writes a synthetic model's file on many threads.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, thread};

use cuesta_formats::{Format, Gguf, Metadata, TensorInfo, Writer};
use cuesta_system::disk;

use crate::release::{ATTENTION_INTERVAL, NGRAM_ROWS, Tensor};
use crate::routing::Routing;
use crate::{Release, weights};

/// Its value describes the recipe.
pub(crate) const MARK: &str = "cuesta.synthetic";
/// Changes whenever a recipe would give other weights, so that older files are made again.
pub(crate) const VERSION: u32 = 2;
/// Small enough to stay in a core's cache between being made and being written.
const CHUNK_BYTES: u64 = 1 << 20;

/// Why a file was not written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The recipe has too few layers to reach the first with attention, or more than the release.
    #[error("a synthetic {0} has {ATTENTION_INTERVAL} to {most} layers, not {1}", most = .0.layers())]
    Layers(Release, usize),
    /// The recipe's n-gram table is empty, or larger than the release's.
    #[error("a synthetic model has 1 to {most} rows for each n-gram head, not {0}", most = NGRAM_ROWS[0])]
    NgramRows(u64),
    /// Something that is not ours lies at the path.
    #[error("{} exists and is not a synthetic model of this release; choose another path or remove it", .0.display())]
    Occupied(PathBuf),
    /// The disk is too small.
    #[error(
        "{} needs {:.1} GB, but its disk has {:.1} GB free; choose another disk or fewer layers",
        path.display(), *needed as f64 / 1e9, *free as f64 / 1e9
    )]
    #[allow(missing_docs)]
    NoRoom { path: PathBuf, needed: u64, free: u64 },
    /// The folder cannot be made or measured.
    #[error("cannot use the folder of {}: {}", .0.display(), .1)]
    Folder(PathBuf, io::Error),
    /// Writing failed.
    #[error(transparent)]
    File(#[from] cuesta_formats::Error),
}

/// Whether a file's weights were made up by a [`Recipe`].
pub fn is_synthetic(metadata: &Metadata) -> bool {
    metadata.get(MARK).is_some()
}

/// All that decides a synthetic file's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe {
    /// Whose names, shapes and formats to take.
    pub release: Release,
    /// How many of the first layers to keep.
    pub layers: usize,
    /// Rows for each n-gram head, if there are any. The release's twenty million take 28.8 GB, of which a token reads
    /// 16 rows.
    pub ngram_rows: u64,
    /// Replaces the release's format in every routed expert's matrix whose rows are whole blocks of it.
    pub expert_format: Option<Format>,
    /// Other seeds give other weights.
    pub seed: u64,
}

impl Recipe {
    /// Every layer, and a million rows for each n-gram head.
    pub fn new(release: Release) -> Self {
        Self { release, layers: release.layers(), ngram_rows: 1_000_000, expert_format: None, seed: 0 }
    }

    /// Whether the file at `path` was made by this recipe.
    pub fn is_at(&self, path: &Path) -> bool {
        mark_of(path) == Some(self.mark())
    }

    /// Writes the model as one file, which appears whole or not at all. It replaces only a synthetic model.
    ///
    /// `progress` is called from each thread with the bytes just written and the bytes in all.
    pub fn write(&self, path: &Path, threads: usize, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<(), Error> {
        let (metadata, tensors) = self.describe()?;
        // Made at first use, so that a path that cannot be written is refused at once.
        let routing = LazyLock::new(|| Routing::new(self.release, self.seed));
        write_file(path, &metadata, tensors, &|tensor, rows, out| routing.fill(tensor, rows, out), threads, progress)
    }

    /// Whether the file at `path` is this recipe's draft sidecar.
    pub fn sidecar_is_at(&self, path: &Path) -> bool {
        mark_of(path) == Some(self.sidecar_mark())
    }

    /// As [`Recipe::write`], for a shared draft sidecar. It fits every release of the same model.
    pub fn write_sidecar(
        &self,
        path: &Path,
        threads: usize,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<(), Error> {
        self.describe()?;
        let (mut metadata, tensors) = self.release.sidecar(self.layers);
        metadata.insert(MARK, self.sidecar_mark());
        write_file(path, &metadata, tensors, &plain_weights(self.seed), threads, progress)
    }

    fn sidecar_mark(&self) -> String {
        let model = if self.release == Release::Qwen36 { "qwen3.6 " } else { "" };
        format!("version {VERSION}, {model}draft layer after {} layers, seed {}", self.layers, self.seed)
    }

    fn mark(&self) -> String {
        let Self { release, layers, ngram_rows, expert_format, seed } = self;
        let experts = expert_format.map(|format| format!(", {format} experts")).unwrap_or_default();
        format!("version {VERSION}, {release}, {layers} layers, {ngram_rows} n-gram rows, seed {seed}{experts}")
    }

    fn describe(&self) -> Result<(Metadata, Vec<Tensor>), Error> {
        if !(ATTENTION_INTERVAL..=self.release.layers()).contains(&self.layers) {
            return Err(Error::Layers(self.release, self.layers));
        }
        if !(1..=NGRAM_ROWS[0]).contains(&self.ngram_rows) {
            return Err(Error::NgramRows(self.ngram_rows));
        }
        // Heads of one size would hash a context to the same row.
        let rows: Vec<u64> = (self.ngram_rows..).take(NGRAM_ROWS.len()).collect();
        let mut metadata = self.release.metadata(self.layers, &rows);
        metadata.insert("general.name", format!("Synthetic {} (random weights)", self.release));
        metadata.insert(MARK, self.mark());
        let mut tensors = self.release.tensors(self.layers, &rows);
        for (_, shape, format) in tensors.iter_mut().filter(|tensor| tensor.0.ends_with("_exps.weight")) {
            let fits = |wanted: &Format| shape[0].is_multiple_of(wanted.block_values() as u64);
            *format = self.expert_format.filter(fits).unwrap_or(*format);
        }
        Ok((metadata, weights::with_scale_tensors(tensors)))
    }
}

pub(crate) fn mark_of(path: &Path) -> Option<String> {
    Gguf::open(path).ok()?.header().metadata().require(MARK).ok()
}

/// Random values for every tensor, with no routing built in.
pub(crate) fn plain_weights(seed: u64) -> impl Fn(&TensorInfo, Range<u64>, &mut [u8]) + Sync {
    move |tensor, rows, out| weights::fill(tensor, rows, seed, out)
}

/// `fill` makes a range of a tensor's rows.
pub(crate) fn write_file(
    path: &Path,
    metadata: &Metadata,
    tensors: Vec<Tensor>,
    fill: &(impl Fn(&TensorInfo, Range<u64>, &mut [u8]) + Sync),
    threads: usize,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<(), Error> {
    let total = tensors.iter().map(|(_, shape, format)| format.tensor_bytes(shape)).sum();
    prepare_place(path, total)?;
    let writer = Writer::create(path, metadata, tensors)?;
    let tensors = writer.tensors().iter().enumerate();
    let chunks: Vec<_> = tensors.flat_map(|(index, tensor)| chunks(tensor).map(move |rows| (index, rows))).collect();
    let next = AtomicUsize::new(0);
    let work = || {
        let mut bytes = Vec::new();
        while let Some((index, rows)) = chunks.get(next.fetch_add(1, Ordering::Relaxed)) {
            let tensor = &writer.tensors()[*index];
            let row_bytes = row_bytes(tensor);
            bytes.resize(((rows.end - rows.start) * row_bytes) as usize, 0);
            fill(tensor, rows.clone(), &mut bytes);
            let stop_the_others = |_: &_| next.store(chunks.len(), Ordering::Relaxed);
            writer.write(*index, rows.start * row_bytes, &bytes).inspect_err(stop_the_others)?;
            progress(bytes.len() as u64, total);
        }
        Ok::<(), Error>(())
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads.max(1)).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    Ok(writer.finish()?)
}

fn prepare_place(path: &Path, needed: u64) -> Result<(), Error> {
    let version = |mark: String| mark.strip_prefix("version ")?.split(',').next()?.parse::<u32>().ok();
    if path.symlink_metadata().is_ok() && mark_of(path).and_then(version).is_none_or(|version| version > VERSION) {
        return Err(Error::Occupied(path.to_owned()));
    }
    let unusable = |error| Error::Folder(path.to_owned(), error);
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder).map_err(unusable)?;
    // The writer discards what an interrupted run left.
    let leftover = path.with_added_extension("partial").metadata().map_or(0, |file| file.len());
    let free = disk::free_bytes(folder).map_err(unusable)?;
    if free + leftover < needed {
        return Err(Error::NoRoom { path: path.to_owned(), needed, free });
    }
    Ok(())
}

fn row_bytes(tensor: &TensorInfo) -> u64 {
    tensor.format.tensor_bytes(&tensor.shape[..1])
}

/// Ranges of rows, which do not depend on the number of threads.
fn chunks(tensor: &TensorInfo) -> impl Iterator<Item = Range<u64>> {
    let (rows, step) = (tensor.bytes / row_bytes(tensor), CHUNK_BYTES.div_ceil(row_bytes(tensor)));
    (0..rows).step_by(step as usize).map(move |first| first..rows.min(first + step))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::fs;

    use cuesta_formats::Header;

    use super::*;

    /// Writes two tensors of several chunks under the recipe's mark.
    fn write_small(recipe: Recipe, path: &Path, threads: usize) -> Result<Vec<u8>, Error> {
        let mut metadata = Metadata::new();
        metadata.insert("general.architecture", "qwen4exp");
        metadata.insert(MARK, recipe.mark());
        let tensors = ["gate", "up"].map(|name| (name.to_owned(), vec![2560, 640, 7], Format::Q2_0));
        write_file(path, &metadata, tensors.into(), &plain_weights(recipe.seed), threads, &|_, _| {})?;
        Ok(fs::read(path).unwrap())
    }

    #[test]
    fn contents_follow_the_seed_and_not_the_threads() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/model.gguf");
        let (recipe, other) = (Recipe::new(Release::Q2_0), Recipe { seed: 1, ..Recipe::new(Release::Q2_0) });
        let first = write_small(recipe, &path, 1).unwrap();
        assert!(first == write_small(recipe, &path, 5).unwrap());
        assert!(recipe.is_at(&path) && !other.is_at(&path));

        let second = write_small(other, &path, 5).unwrap();
        let data_bytes = 2 * 640 * 7 * 720;
        let rows = [&first, &second].into_iter().flat_map(|file| file[file.len() - data_bytes..].chunks(720));
        assert_eq!(rows.collect::<HashSet<_>>().len(), 2 * 2 * 640 * 7, "no row is repeated or left out");
    }

    #[test]
    fn another_file_is_never_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.gguf");
        fs::write(&path, "precious").unwrap();
        assert!(matches!(write_small(Recipe::new(Release::Q2_0), &path, 1), Err(Error::Occupied(_))));
        assert_eq!(fs::read(&path).unwrap(), b"precious");
        let mut newer = Metadata::new();
        newer.insert(MARK, format!("version {}, Q2_0", VERSION + 1));
        Writer::create(&path, &newer, []).unwrap().finish().unwrap();
        assert!(matches!(write_small(Recipe::new(Release::Q2_0), &path, 1), Err(Error::Occupied(_))));
    }

    #[test]
    fn a_small_disk_is_noticed_first() {
        let folder = tempfile::tempdir().unwrap();
        assert!(matches!(prepare_place(&folder.path().join("model.gguf"), 1 << 60), Err(Error::NoRoom { .. })));
    }

    fn header_of((metadata, tensors): (Metadata, Vec<Tensor>)) -> Header {
        let place = |(name, shape, format): Tensor| {
            let bytes = format.tensor_bytes(&shape);
            TensorInfo { name, shape, format, shard: 0, offset: 0, bytes }
        };
        Header::new(metadata, tensors.into_iter().map(place).collect())
    }

    #[test]
    fn qwen36_has_its_own_depth_and_sidecar() {
        let recipe = Recipe::new(Release::Qwen36);
        let (header, sidecar) = (header_of(recipe.describe().unwrap()), header_of(Release::Qwen36.sidecar(40)));
        assert_eq!(header.tensors().len(), 733);
        assert!(cuesta_model::build(&header.with_sidecar(&sidecar, 1), &Default::default()).unwrap().draft.is_some());
        assert_ne!(recipe.sidecar_mark(), Recipe { release: Release::Q2_0, ..recipe }.sidecar_mark());
        let error = Recipe { layers: 41, ..recipe }.describe().unwrap_err();
        assert_eq!(error.to_string(), "a synthetic qwen3.6 has 4 to 40 layers, not 41");
    }

    #[test]
    fn experts_take_another_format_where_it_fits() {
        for (wanted, down) in
            [(Format::Nvfp4, Format::Nvfp4), (Format::Mxfp4, Format::Mxfp4), (Format::Iq1S, Format::Q2_0)]
        {
            let recipe = Recipe { expert_format: Some(wanted), ..Recipe::new(Release::Q2_0) };
            assert_ne!(recipe.mark(), Recipe::new(Release::Q2_0).mark());
            let program = cuesta_model::build(&header_of(recipe.describe().unwrap()), &Default::default()).unwrap();
            let layers = program.ops.iter().filter_map(|op| match op {
                cuesta_model::Op::Experts(op) => {
                    Some((op.up.first.format, op.down.first.format, op.up.first.scale.is_some()))
                }
                _ => None,
            });
            assert_eq!(layers.collect::<Vec<_>>(), [(wanted, down, wanted == Format::Nvfp4); 48]);
        }
    }

    #[test]
    fn a_cut_down_recipe_is_a_model_that_can_chat() {
        let (metadata, tensors) = Recipe { layers: 5, ngram_rows: 7, ..Recipe::new(Release::Iq3S) }.describe().unwrap();
        assert!(is_synthetic(&metadata));
        let tokenizer = cuesta_text::Tokenizer::from_metadata(&metadata).unwrap();
        let chat = cuesta_text::Chat { add_generation_prompt: true, ..Default::default() };
        let prompt = cuesta_text::ChatTemplate::from_metadata(&metadata).unwrap().encode(&tokenizer, &chat).unwrap();
        assert_eq!((prompt[0], tokenizer.decode(&prompt[1..]).as_str()), (248_045, "assistant\n"));

        let (header, sidecar) = (header_of((metadata, tensors)), header_of(Release::Iq3S.sidecar(5)));
        // The published file has 2,786,568,256 bytes, of which its header takes about 11 MB.
        let megabytes = sidecar.tensors().iter().map(|tensor| tensor.bytes).sum::<u64>() / 1_000_000;
        assert_eq!((sidecar.tensors().len(), megabytes), (32, 2775));
        assert!(cuesta_model::build(&header.with_sidecar(&sidecar, 1), &Default::default()).unwrap().draft.is_some());
        cuesta_model::build(&header, &Default::default()).unwrap();
        assert!(header.tensor("blk.4.ssm_a").is_some() && header.tensor("blk.5.ssm_a").is_none());
    }
}
