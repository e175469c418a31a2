//! Computes a program's inputs on the host.

use cuesta_formats::{Gguf, dequantize};

use crate::{Input, Pictures, Source, StepError};

impl Input {
    /// Writes the rows for `tokens[first..]` at the start of `out`. `tokens` is the whole sequence.
    pub fn fill(
        &self,
        file: &Gguf,
        tokens: &[u32],
        pictures: &Pictures,
        first: usize,
        out: &mut [f32],
    ) -> Result<(), StepError> {
        let width = self.out.width;
        let out = &mut out[..(tokens.len() - first) * width];
        match &self.source {
            Source::Embedding { table, scale, copies } => {
                for ((index, &token), row) in (first..).zip(&tokens[first..]).zip(out.chunks_exact_mut(width)) {
                    if (token as usize) < table.rows {
                        let bytes = &table.bytes(file)[token as usize * table.row_bytes()..][..table.row_bytes()];
                        dequantize(table.format, bytes, &mut row[..table.columns]);
                        row[..table.columns].iter_mut().for_each(|value| *value *= scale);
                    } else {
                        let unknown = || StepError::unknown_token(token, table.rows);
                        row[..table.columns].copy_from_slice(pictures.embedding(index, token).ok_or_else(unknown)?);
                    }
                    for copy in 1..*copies {
                        row.copy_within(..table.columns, copy * table.columns);
                    }
                }
            }
            // A step that fails here never reaches its own check, and would leave a mapped page's fault to the next.
            Source::Ngrams(ngrams) => {
                ngrams.fill(file, tokens, first, out).inspect_err(|_| drop(file.check_intact()))?
            }
            Source::Rotation { frequencies, axes, magnitude, block } => {
                for (index, row) in (first..).zip(out.chunks_exact_mut(width)) {
                    let position = pictures.position(index - index % block);
                    let (cosines, sines) = row.split_at_mut(frequencies.len());
                    for (((frequency, &axis), cosine), sine) in frequencies.iter().zip(axes).zip(cosines).zip(sines) {
                        // The angle is rounded to f32, as it was in training.
                        let (sin, cos) = (position[axis] as f32 * frequency).sin_cos();
                        (*cosine, *sine) = (cos * magnitude, sin * magnitude);
                    }
                }
            }
        }
        Ok(())
    }
}
