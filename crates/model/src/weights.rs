//! Reads weights where they lie.

use cuesta_formats::{Gguf, dequantize};

use crate::{ExpertWeights, Weights};

impl Weights {
    /// The stored rows, mapped from the file whose header built the program.
    pub fn bytes<'a>(&self, file: &'a Gguf) -> &'a [u8] {
        file.bytes(self.shard, self.offset, self.byte_len())
    }

    pub fn to_f32(&self, file: &Gguf) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        dequantize(self.format, self.bytes(file), &mut values);
        values
    }
}

impl ExpertWeights {
    pub fn expert(&self, id: usize) -> Weights {
        Weights { offset: self.offset(id), ..self.first.clone() }
    }

    /// Where an expert's matrix starts in its shard.
    pub fn offset(&self, id: usize) -> u64 {
        self.first.offset + id as u64 * self.stride
    }

    pub fn bytes<'a>(&self, file: &'a Gguf, id: usize) -> &'a [u8] {
        file.bytes(self.first.shard, self.offset(id), self.first.byte_len())
    }
}
