//! Weights as they lie in a GGUF file.

use cuesta_formats::Format;

/// `rows` rows of `columns` values, one after another, at any alignment.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    /// How the values are stored.
    pub format: Format,
    /// Values in a row: the width of the input. A whole number of blocks.
    pub columns: usize,
    /// The width of the output.
    pub rows: usize,
    /// The rows; anything after them is ignored.
    pub bytes: &'a [u8],
}

impl Matrix<'_> {
    pub(crate) fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.columns)
    }

    pub(crate) fn size(&self) -> usize {
        self.rows * self.row_bytes()
    }

    /// Panics unless `bytes` holds the stated shape. The kernels' memory safety rests on this.
    pub(crate) fn check(&self) {
        let Matrix { format, columns, rows, bytes } = *self;
        assert!(
            columns > 0 && columns.is_multiple_of(format.block_values()),
            "a row of {columns} values is not a whole number of {format} blocks"
        );
        let needed = (columns / format.block_values()).saturating_mul(format.block_bytes()).saturating_mul(rows);
        assert!(bytes.len() >= needed, "{rows} x {columns} {format} takes {needed} bytes, not {}", bytes.len());
    }
}
