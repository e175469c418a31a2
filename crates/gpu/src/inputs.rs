//! Stages what the host knows about a step, and the program's inputs, in pinned memory.

use cuesta_driver::{Device, Event};
use cuesta_formats::Gguf;
use cuesta_kernels::abi::{self, RowInfo, SpanInfo, Split, StepInfo};
use cuesta_model::{Input, MAX_WINDOW, Pictures, Program, Source};
use cuesta_simd::Pool;

use crate::card::Card;
use crate::command::Launch;
use crate::error::Result;
use crate::lower::Shape;
use crate::options::DEADLINE;
use crate::parallel::in_parallel;
use crate::pinned::Pinned;
use crate::scratch::Scratch;

/// Room for a prompt's inputs on their way to the card.
pub const STAGED_ROWS: usize = 512;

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
    /// The program's inputs without their copies, which the card makes for a prompt.
    single: Vec<Input>,
    halves_read: [Event; 2],
}

fn without_copies(input: &Input) -> Input {
    let mut single = input.clone();
    if let Source::Embedding { copies, .. } = &mut single.source {
        single.out.width /= std::mem::replace(copies, 1);
    }
    single
}

impl Inputs {
    pub fn new(device: &Device, program: &Program, most_rows: usize) -> Result<Inputs> {
        let values = program.inputs.iter().map(|input| Pinned::new(device, STAGED_ROWS * input.out.width));
        Ok(Inputs {
            step: Pinned::new(device, 1)?,
            rows: Pinned::new(device, most_rows.max(MAX_WINDOW))?,
            values: values.collect::<Result<_>>()?,
            single: program.inputs.iter().map(without_copies).collect(),
            halves_read: [device.untimed_event()?, device.untimed_event()?],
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

    /// Sends a prompt's rows of all inputs. The pool computes them, since the n-gram rows may have to come from the
    /// disk, into one half of the staging memory while the card reads the other.
    pub fn send(
        &mut self,
        (program, file): (&Program, &Gguf),
        pieces: &[Piece<'_>],
        scratch: &Scratch,
        card: &Card,
        pool: &mut Pool,
    ) -> Result<()> {
        const HALF: usize = STAGED_ROWS / 2;
        const ROWS: usize = 4;
        let turns =
            pieces.iter().flat_map(|piece| (piece.start..piece.tokens.len()).step_by(HALF).map(move |at| (piece, at)));
        let mut row = 0;
        for (turn, (piece, first)) in turns.enumerate() {
            let (end, staged) = (piece.tokens.len().min(first + HALF), turn % 2 * HALF);
            self.halves_read[turn % 2].finish(DEADLINE)?;
            let parts = self.single.iter().zip(&mut self.values).flat_map(|(input, values)| {
                let parts = values.items_mut()[staged * input.out.width..].chunks_mut(ROWS * input.out.width);
                (first..end).step_by(ROWS).zip(parts).map(move |(first, part)| (input, first, part))
            });
            in_parallel(pool, parts, |(input, first, part)| {
                Ok(input.fill(file, &piece.tokens[..end.min(first + ROWS)], piece.pictures, first, part)?)
            })?;
            for ((values, to, row_bytes), single) in self.staged(program, scratch).zip(&self.single) {
                let args = abi::RepeatArgs {
                    link: Default::default(),
                    from: values.address(staged * single.out.width),
                    to: to + (row * row_bytes) as u64,
                    width: single.out.width as u32,
                    copies: (row_bytes / size_of::<f32>() / single.out.width) as u32,
                };
                card.launch(&Launch::new(abi::REPEAT_ROWS, [single.out.width.div_ceil(256), end - first, 1], args))?;
            }
            card.stream.record(&self.halves_read[turn % 2])?;
            row += end - first;
        }
        Ok(())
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
