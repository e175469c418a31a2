//! Stages what the host knows about a step, and the program's inputs, in pinned memory.

use cuesta_driver::Device;
use cuesta_formats::Gguf;
use cuesta_kernels::abi::{RowInfo, SpanInfo, Split, StepInfo};
use cuesta_model::{MAX_WINDOW, Pictures, Program};
use cuesta_simd::Pool;

use crate::error::Result;
use crate::lower::Shape;
use crate::parallel::in_parallel;
use crate::pinned::Pinned;
use crate::scratch::Scratch;

/// A prompt's inputs go to the card this many rows at a time.
pub const STAGED_ROWS: usize = 256;

/// A span, with the sequence so far.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub sequence: usize,
    /// The whole sequence, this step's tokens included.
    pub tokens: &'a [u32],
    pub pictures: &'a Pictures,
    /// The position of the step's first token.
    pub start: usize,
    pub outputs: usize,
    pub replay: usize,
}

impl Piece<'_> {
    pub fn rows(&self) -> usize {
        self.tokens.len() - self.start
    }
}

pub fn shape_of(pieces: &[Piece<'_>]) -> Shape {
    Shape {
        rows: pieces.iter().map(Piece::rows).sum(),
        spans: pieces.len(),
        outputs: pieces.iter().map(|piece| piece.outputs).sum(),
        depth: pieces.iter().map(|piece| piece.tokens.len()).max().unwrap_or(0),
        draft_tokens: 0,
    }
}

pub struct Inputs {
    step: Pinned<StepInfo>,
    rows: Pinned<RowInfo>,
    values: Vec<Pinned<f32>>,
}

impl Inputs {
    pub fn new(device: &Device, program: &Program, most_rows: usize) -> Result<Inputs> {
        let values = program.inputs.iter().map(|input| Pinned::new(device, STAGED_ROWS * input.out.width));
        Ok(Inputs {
            step: Pinned::new(device, 1)?,
            rows: Pinned::new(device, most_rows.max(MAX_WINDOW))?,
            values: values.collect::<Result<_>>()?,
        })
    }

    pub fn describe(&mut self, pieces: &[Piece<'_>], serial: u32, splits: impl Iterator<Item = Split>) {
        let step = &mut self.step.items_mut()[0];
        step.serial = serial;
        step.splits.iter_mut().zip(splits).for_each(|(slot, split)| *slot = split);
        let (mut row, mut output) = (0, 0);
        for (span, piece) in step.spans.iter_mut().zip(pieces) {
            let (sequence, start, end) = (piece.sequence as u32, piece.start as u32, piece.tokens.len() as u32);
            let replay = piece.replay as u32;
            *span = SpanInfo { sequence, first_row: row as u32, rows: end - start, position: start, replay };
            for position in start..end {
                self.rows.items_mut()[row] = RowInfo { sequence, position, span_position: start, span_end: end };
                if (end - position) as usize <= piece.outputs {
                    step.output_rows[output] = row as u32;
                    output += 1;
                }
                row += 1;
            }
        }
    }

    /// The copies that take the description of a step of `rows` to the card.
    pub fn description_copies(&self, scratch: &Scratch, rows: usize) -> [(u64, u64, usize); 2] {
        [
            (self.step.address(0), scratch.step, size_of::<StepInfo>()),
            (self.rows.address(0), scratch.rows, rows * size_of::<RowInfo>()),
        ]
    }

    /// Stages a piece's rows of each input that its step needs, from staged row `row` on.
    pub fn fill(&mut self, program: &Program, file: &Gguf, piece: &Piece<'_>, row: usize, shape: Shape) -> Result<()> {
        for (index, (input, values)) in program.inputs.iter().zip(&mut self.values).enumerate() {
            if shape.draft_tokens == 0 || program.draft.as_ref().is_some_and(|draft| draft.inputs.contains(&index)) {
                input.fill(
                    file,
                    piece.tokens,
                    piece.pictures,
                    piece.start,
                    &mut values.items_mut()[row * input.out.width..],
                )?;
            }
        }
        Ok(())
    }

    /// Stages all inputs for `tokens[first..]`, on all threads: the n-gram rows may have to come from the disk.
    pub fn fill_many(
        &mut self,
        program: &Program,
        file: &Gguf,
        tokens: &[u32],
        pictures: &Pictures,
        first: usize,
        pool: &mut Pool,
    ) -> Result<()> {
        const ROWS: usize = 4;
        let parts = program.inputs.iter().zip(&mut self.values).flat_map(|(input, values)| {
            let parts = values.items_mut().chunks_mut(ROWS * input.out.width);
            (first..tokens.len()).step_by(ROWS).zip(parts).map(move |(first, part)| (input, first, part))
        });
        in_parallel(pool, parts, |(input, first, part)| {
            Ok(input.fill(file, &tokens[..tokens.len().min(first + ROWS)], pictures, first, part)?)
        })
    }

    /// For each input: its staged values, the card's buffer, and the bytes of a row.
    pub fn staged<'a>(
        &'a self,
        program: &'a Program,
        scratch: &'a Scratch,
    ) -> impl Iterator<Item = (&'a Pinned<f32>, u64, usize)> {
        let inputs = program.inputs.iter().zip(&self.values);
        inputs.map(|(input, values)| {
            (values, scratch.buffers[input.out.index].values, input.out.width * size_of::<f32>())
        })
    }
}
