//! The vision tower's kernels.

use std::sync::Arc;

use cuesta_formats::Format;
use cuesta_gpu::GpuOptions;
use cuesta_model::{Backend, Grid, KvType, PictureTokens, ResizedPicture, Tower};
use cuesta_synthetic::{Layer, Miniature, TowerRecipe};

use crate::{Case, Failure, Tester};

/// Its patches are a tile and a part of one.
const GRID: Grid = Grid { rows: 5, columns: 7 };
/// A miniature's.
const WIDTH: u32 = 256;

fn embeddings(backend: &mut dyn Backend, picture: &ResizedPicture) -> Result<Vec<f32>, Failure> {
    while !backend.encode(0, picture)? {}
    let rows = picture.ids.iter().enumerate().flat_map(|(index, &id)| backend.pictures(0)?.embedding(index, id));
    Ok(rows.flatten().copied().collect())
}

pub fn tower(tester: &mut Tester<'_>) -> Result<(), Failure> {
    let parts = [("published heads", 72, true), ("wide heads", 96, true), ("plain products", 72, false)];
    parts.into_iter().try_for_each(|(name, head_size, matrix_instructions)| {
        compare_towers(tester, name, head_size, GpuOptions { matrix_instructions, ..Case::options() })
    })
}

/// Encodes a picture on both devices, with a tower of one block whose heads have this size.
pub fn compare_towers(
    tester: &mut Tester<'_>,
    name: &'static str,
    head_size: u32,
    options: GpuOptions,
) -> Result<(), Failure> {
    let case = Case::new(Miniature::FlashNext(&[Layer::Attention], Format::Bf16), KvType::Fp16)?;
    let file = TowerRecipe { blocks: 1, heads: 2, head_size, hidden: 104, positions: 6, output: WIDTH }.build()?;
    let tokens = PictureTokens { least: None, most: Some(GRID.tokens()) };
    let tower = Arc::new(Tower::new(Arc::new(file), case.file.header(), tokens)?);
    let bytes = 0..(GRID.tokens() * tower.token_patches() * tower.patch_values()) as u32;
    let rgb = bytes.map(|index| (index.wrapping_mul(index).wrapping_mul(0x9E37_79B1) >> 24) as u8).collect();
    let picture = ResizedPicture { start: 0, ids: GRID.ids([0; 32]).collect(), grid: GRID, rgb };

    let options = GpuOptions { tower: Some(tower.clone()), ..options };
    let (mut card, mut processor) = (case.on_card(tester.card, options)?, case.on_processor()?);
    processor.set_tower(Some(tower));
    tester.compare(name, &embeddings(&mut card, &picture)?, &embeddings(&mut processor, &picture)?, WIDTH as usize);
    Ok(())
}
