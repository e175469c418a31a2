//! Computes a program's inputs on the host.

use cuesta_formats::{Gguf, dequantize};

use crate::{Input, Source, StepError};

impl Input {
    /// Writes the rows for `tokens[first..]` at the start of `out`. `tokens` is the whole sequence.
    pub fn fill(&self, file: &Gguf, tokens: &[u32], first: usize, out: &mut [f32]) -> Result<(), StepError> {
        let width = self.out.width;
        let out = &mut out[..(tokens.len() - first) * width];
        match &self.source {
            Source::Embedding { table, scale, copies } => {
                for (&token, row) in tokens[first..].iter().zip(out.chunks_exact_mut(width)) {
                    if token as usize >= table.rows {
                        return Err(StepError::unknown_token(token, table.rows));
                    }
                    let bytes = &table.bytes(file)[token as usize * table.row_bytes()..][..table.row_bytes()];
                    dequantize(table.format, bytes, &mut row[..table.columns]);
                    row[..table.columns].iter_mut().for_each(|value| *value *= scale);
                    for copy in 1..*copies {
                        row.copy_within(..table.columns, copy * table.columns);
                    }
                }
            }
            // A step that fails here never reaches its own check, and would leave a mapped page's fault to the next.
            Source::Ngrams(ngrams) => {
                ngrams.fill(file, tokens, first, out).inspect_err(|_| drop(file.check_intact()))?
            }
            Source::Rotation { frequencies, magnitude, block } => {
                for (position, row) in (first..).zip(out.chunks_exact_mut(width)) {
                    let (cosines, sines) = row.split_at_mut(frequencies.len());
                    for ((frequency, cosine), sine) in frequencies.iter().zip(cosines).zip(sines) {
                        // The angle is rounded to f32, as it was in training.
                        let (sin, cos) = ((position - position % block) as f32 * frequency).sin_cos();
                        (*cosine, *sine) = (cos * magnitude, sin * magnitude);
                    }
                }
            }
        }
        Ok(())
    }
}
