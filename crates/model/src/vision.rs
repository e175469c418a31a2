//! The vision encoder of the Qwen3-VL family, from an `mmproj` file.

mod inputs;
mod rules;

use std::sync::Arc;

use cuesta_formats::{Gguf, Header, quoted};

pub use self::rules::{ImageRules, ImageTokens, MAX_IMAGE_TOKENS, MIN_IMAGE_TOKENS};
use crate::keys::{Keys, MAX_LAYERS};
use crate::tensors::{Tensors, tensor_error};
use crate::{ModelError, ResizedImage, StepError, Weights};

const PROJECTOR: &str = "qwen3vl_merger";
const MAX_VISION_WIDTH: usize = 1 << 15;

/// A matrix with its bias, or a layer norm's gain with its bias.
#[derive(Clone, Debug)]
pub struct Affine {
    pub weights: Weights,
    pub bias: Weights,
}

/// `down · gelu(up · x)`, after `norm`.
#[derive(Clone, Debug)]
pub struct Perceptron {
    pub norm: Affine,
    pub up: Affine,
    pub down: Affine,
}

/// Attention of every patch to every other, then a perceptron with the tanh form of GELU. Each adds to the residual.
#[derive(Clone, Debug)]
pub struct VisionBlock {
    pub norm: Affine,
    /// All query heads, all key heads, then all value heads.
    pub qkv: Affine,
    pub out: Affine,
    pub perceptron: Perceptron,
}

/// Turns an image into one embedding for each token.
///
/// A token is a square of `merge` × `merge` patches. Patches are ordered by token, and within one row by row.
#[derive(Clone, derive_more::Debug)]
#[debug("a vision encoder of {} blocks of width {width}", blocks.len())]
pub struct VisionEncoder {
    pub file: Arc<Gguf>,
    pub rules: ImageRules,
    /// Pixels along a patch's side.
    pub patch: usize,
    pub merge: usize,
    pub width: usize,
    pub heads: usize,
    pub epsilon: f32,
    /// The learned square of positions, row by row.
    pub positions: Weights,
    pub patch_bias: Weights,
    pub blocks: Vec<VisionBlock>,
    /// Its norm is of each patch, and its matrices take a token's patches joined. Its GELU is the exact one.
    pub merger: Perceptron,
    /// One matrix for each frame of a video. A still image is in all of them.
    frames: Vec<Weights>,
    mean: [f32; 3],
    deviation: [f32; 3],
}

/// Whether the model's architecture can read images.
pub fn takes_images(model: &Header) -> bool {
    matches!(crate::sidecar::architecture(model), "qwen4exp" | "qwen35moe")
}

impl VisionEncoder {
    /// The vision encoder in `file`, after checking every key and tensor, and that it fits `model`. No tensor data is
    /// read.
    pub fn new(file: Arc<Gguf>, model: &Header, tokens: ImageTokens) -> Result<VisionEncoder, ModelError> {
        let name = crate::sidecar::architecture(model);
        if !takes_images(model) {
            return Err(ModelError::VisionEncoder(format!("the architecture {} takes no images", quoted(name))));
        }
        let vision = Self::alone(file, tokens)?;
        let (ours, theirs) =
            (Keys::new(model.metadata(), name).count("embedding_length", 1..=usize::MAX)?, vision.output_width());
        match ours == theirs {
            true => Ok(vision),
            false => Err(ModelError::VisionEncoder(format!("it was made for a model of width {theirs}, not {ours}"))),
        }
    }

    fn alone(file: Arc<Gguf>, tokens: ImageTokens) -> Result<VisionEncoder, ModelError> {
        let (header, metadata) = (file.header(), file.header().metadata());
        if crate::sidecar::architecture(header) != "clip" {
            return Err(ModelError::VisionEncoder("it is no vision projector".into()));
        }
        let projector = metadata.optional("clip.vision.projector_type")?.or(metadata.optional("clip.projector_type")?);
        if projector != Some(PROJECTOR) {
            let found = quoted(projector.unwrap_or_default());
            return Err(ModelError::VisionEncoder(format!(
                "its projector is {found}, and only {PROJECTOR} is supported"
            )));
        }
        let (keys, mut tensors) = (Keys::new(metadata, "clip.vision"), Tensors::new(header));
        let patch = keys.count("patch_size", 1..=64)?;
        let merge = keys.optional_count("spatial_merge_size", 1..=4)?.unwrap_or(2);
        let heads = keys.count("attention.head_count", 1..=256)?;
        // 2D RoPE: half of a head's pairs rotate by the patch's row, and half by its column.
        let width = keys.multiple("embedding_length", 4 * heads, MAX_VISION_WIDTH)?;
        let hidden = keys.count("feed_forward_length", 1..=MAX_VISION_WIDTH)?;

        let frame_names = ["v.patch_embd", "v.patch_embd.weight.1"];
        let frames = frame_names.map(|name| tensors.convolution(name, [patch, patch, 3, width]));
        let positions = crate::tensors::self_contained(tensors.table("v.position_embd", width)?)?;
        if positions.rows.isqrt().pow(2) != positions.rows {
            return Err(tensor_error(&positions.name, format!("has {} rows, which is no square", positions.rows)));
        }
        let patch_bias = tensors.vector("v.patch_embd.bias", width)?;
        let mut affine = |name: &str, columns, rows: Option<usize>| {
            let weights = rows.map(|rows| tensors.unscaled_matrix(name, columns, rows));
            let weights = weights.unwrap_or_else(|| tensors.vector(name, columns))?;
            Ok::<_, ModelError>(Affine {
                weights,
                bias: tensors.vector(&format!("{name}.bias"), rows.unwrap_or(columns))?,
            })
        };
        let mut blocks = Vec::new();
        for index in 0..keys.count("block_count", 1..=MAX_LAYERS)? {
            let mut part = |name, columns, rows| affine(&format!("v.blk.{index}.{name}"), columns, rows);
            blocks.push(VisionBlock {
                norm: part("ln1", width, None)?,
                qkv: part("attn_qkv", width, Some(3 * width))?,
                out: part("attn_out", width, Some(width))?,
                perceptron: Perceptron {
                    norm: part("ln2", width, None)?,
                    up: part("ffn_up", width, Some(hidden))?,
                    down: part("ffn_down", hidden, Some(width))?,
                },
            });
        }
        let joined = merge * merge * width;
        let merger = Perceptron {
            norm: affine("v.post_ln", width, None)?,
            up: affine("mm.0", joined, Some(joined))?,
            down: affine("mm.2", joined, Some(keys.count("projection_dim", 1..=MAX_VISION_WIDTH)?))?,
        };
        tensors.finish(|_| false)?;
        Ok(VisionEncoder {
            rules: ImageRules::new((patch * merge) as u32, tokens)?,
            epsilon: keys.fraction("attention.layer_norm_epsilon")?,
            mean: keys.channels("image_mean", -1e3..=1e3)?,
            deviation: keys.channels("image_std", 1e-3..=1e3)?,
            frames: frames.into_iter().collect::<Result<_, _>>()?,
            file: file.clone(),
            patch,
            merge,
            width,
            heads,
            positions,
            patch_bias,
            blocks,
            merger,
        })
    }

    /// Values in a token's embedding.
    pub fn output_width(&self) -> usize {
        self.merger.down.weights.rows
    }

    pub fn head_size(&self) -> usize {
        self.width / self.heads
    }

    /// Values in a patch: each colour's pixels, row by row.
    pub fn patch_values(&self) -> usize {
        3 * self.patch * self.patch
    }

    pub fn token_patches(&self) -> usize {
        self.merge * self.merge
    }

    /// Refuses an image that was not resized for this vision encoder.
    pub fn check(&self, image: &ResizedImage) -> Result<(), StepError> {
        let tokens = image.grid.rows.saturating_mul(image.grid.columns);
        let fits = (1..=self.rules.max_tokens).contains(&tokens)
            && image.ids.len() == tokens
            && image.rgb.len() == tokens * self.token_patches() * self.patch_values();
        if fits { Ok(()) } else { Err(StepError::Refused("the image was not resized for this vision encoder".into())) }
    }
}

impl StepError {
    pub fn no_vision_encoder() -> StepError {
        StepError::Refused("the model was loaded without a vision encoder; give its mmproj file with --mmproj".into())
    }
}
