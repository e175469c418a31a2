//! Reads weights where they lie.

use cuesta_formats::{Error, Gguf, Read, dequantize};

use crate::{ExpertWeights, Weights};

impl Weights {
    /// The stored rows, mapped from the file whose header built the program.
    pub fn bytes<'a>(&self, file: &'a Gguf) -> &'a [u8] {
        file.bytes(self.shard, self.offset, self.byte_len())
    }

    /// A copy of the stored rows, made without mapping the file.
    pub fn read(&self, file: &Gguf) -> Result<Vec<u8>, Error> {
        let mut out = vec![0; self.byte_len()];
        file.read_for_load(Read { shard: self.shard, offset: self.offset, out: &mut out }, &mut Vec::new())?;
        Ok(out)
    }

    /// The values of the mapped rows.
    pub fn to_f32(&self, file: &Gguf) -> Vec<f32> {
        self.values(self.bytes(file))
    }

    pub(crate) fn values(&self, stored: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        dequantize(self.format, stored, &mut values);
        values
    }
}

impl ExpertWeights {
    /// One expert's stored matrix, without its factor.
    pub fn expert(&self, id: usize) -> Weights {
        Weights { offset: self.offset(id), scale: None, ..self.first.clone() }
    }

    /// Where an expert's matrix starts in its shard.
    pub fn offset(&self, id: usize) -> u64 {
        self.first.offset + id as u64 * self.stride
    }
}
