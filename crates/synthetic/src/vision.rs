//! A vision encoder with random weights, as an `mmproj` file holds one.

use std::path::Path;

use cuesta_formats::{Format, Gguf, Metadata};

use crate::recipe::{MARK, VERSION, mark_of, plain_weights, write_file};
use crate::release::Tensor;
use crate::{Error, weights};

const PATCH: u64 = 16;
const MERGE: u64 = 2;

/// All that decides a synthetic vision encoder's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VisionRecipe {
    /// Each is attention and an MLP.
    pub blocks: u32,
    /// Of attention.
    pub heads: u32,
    /// Values in a head: a multiple of four.
    pub head_size: u32,
    /// The width inside a block's MLP.
    pub hidden: u32,
    /// Along a side of the learned square of positions.
    pub positions: u32,
    /// The language model's width.
    pub output: u32,
}

impl VisionRecipe {
    /// The published vision encoder's sizes.
    pub fn published(output: u32) -> Self {
        Self { blocks: 27, heads: 16, head_size: 72, hidden: 4304, positions: 48, output }
    }

    /// Whether the file at `path` was made by this recipe.
    pub fn is_at(&self, path: &Path) -> bool {
        mark_of(path) == Some(self.mark())
    }

    /// As [`Recipe::write`](crate::Recipe::write).
    pub fn write(&self, path: &Path, threads: usize, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<(), Error> {
        write_file(path, &self.metadata(), self.tensors(), &plain_weights(0), threads, progress)
    }

    /// A small vision encoder in memory, in which attention weighs on the embeddings, so that a wrong one shows.
    pub fn build(&self) -> Result<Gguf, cuesta_formats::Error> {
        Gguf::in_memory(self.metadata(), self.tensors(), |tensor, bytes| {
            let boosts = [("patch_embd", 0.2), ("attn_qkv.weight", 2.0), ("attn_out.weight", 2.0)];
            let boost = boosts.iter().find(|(part, _)| tensor.name.contains(part)).map_or(1.0, |found| found.1);
            weights::fill_boosted(tensor, 0..tensor.values() / tensor.shape[0], 0, boost, bytes);
        })
    }

    fn mark(&self) -> String {
        format!("version {VERSION}, {self:?}")
    }

    fn width(&self) -> u32 {
        self.heads * self.head_size
    }

    fn metadata(&self) -> Metadata {
        let mut metadata = Metadata::new();
        metadata.insert("general.architecture", "clip");
        metadata.insert("clip.projector_type", "qwen3vl_merger");
        metadata.insert(MARK, self.mark());
        for (key, count) in [
            ("block_count", self.blocks),
            ("embedding_length", self.width()),
            ("feed_forward_length", self.hidden),
            ("attention.head_count", self.heads),
            ("patch_size", PATCH as u32),
            ("spatial_merge_size", MERGE as u32),
            ("projection_dim", self.output),
        ] {
            metadata.insert(format!("clip.vision.{key}"), count);
        }
        metadata.insert("clip.vision.attention.layer_norm_epsilon", 1e-6f32);
        metadata.insert("clip.vision.image_mean", vec![0.5f32; 3]);
        metadata.insert("clip.vision.image_std", vec![0.5f32; 3]);
        metadata
    }

    fn tensors(&self) -> Vec<Tensor> {
        let [width, hidden, output] = [self.width(), self.hidden, self.output].map(u64::from);
        let (joined, kernels) = (MERGE * MERGE * width, vec![PATCH, PATCH, 3, width]);
        let mut tensors = vec![
            ("v.patch_embd.weight.1".into(), kernels.clone(), Format::F32),
            ("v.position_embd.weight".into(), vec![width, u64::from(self.positions).pow(2)], Format::F32),
        ];
        let mut affine = |name: &str, shape: &[u64]| {
            let format = if shape.len() == 2 { Format::Bf16 } else { Format::F32 };
            tensors.push((format!("{name}.weight"), shape.to_vec(), format));
            tensors.push((format!("{name}.bias"), shape[shape.len() - 1..].to_vec(), Format::F32));
        };
        affine("v.patch_embd", &kernels);
        for block in 0..self.blocks {
            let mut part = |name: &str, shape: &[u64]| affine(&format!("v.blk.{block}.{name}"), shape);
            part("ln1", &[width]);
            part("attn_qkv", &[width, 3 * width]);
            part("attn_out", &[width, width]);
            part("ln2", &[width]);
            part("ffn_up", &[width, hidden]);
            part("ffn_down", &[hidden, width]);
        }
        affine("v.post_ln", &[width]);
        affine("mm.0", &[joined, joined]);
        affine("mm.2", &[joined, output]);
        tensors
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_the_published_files() {
        let tensors = VisionRecipe::published(2560).tensors();
        let count = |format| tensors.iter().filter(|tensor| tensor.2 == format).count();
        assert_eq!([count(Format::Bf16), count(Format::F32)], [110, 224]);
        let bytes: u64 = tensors.iter().map(|(_, shape, format)| format.tensor_bytes(shape)).sum();
        // The rest of that file is its header.
        assert!((907_543_008 - 32_768..907_543_008).contains(&bytes), "{bytes}");
    }
}
