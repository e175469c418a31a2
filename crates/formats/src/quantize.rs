//! Values to blocks, for the formats that an import writes.

use half::{bf16, f16};

use crate::Format;

/// Encodes `values` into `out`.
///
/// # Panics
/// Unless `format` is F32, F16, BF16 or Q8_0, and `out` holds exactly `values.len()` values.
pub fn quantize(format: Format, values: &[f32], out: &mut [u8]) {
    assert!(
        values.len().is_multiple_of(format.block_values()) && out.len() == format.row_bytes(values.len()),
        "{} bytes of {format} do not hold {} values",
        out.len(),
        values.len()
    );
    match format {
        Format::F32 => each(values, out, |[value]| value.to_le_bytes()),
        Format::F16 => each(values, out, |[value]| f16::from_f32(*value).to_le_bytes()),
        Format::Bf16 => each(values, out, |[value]| bf16::from_f32(*value).to_le_bytes()),
        Format::Q8_0 => each(values, out, q8_0),
        _ => panic!("there is no encoder for {format}"),
    }
}

fn each<const VALUES: usize, const BYTES: usize>(
    values: &[f32],
    out: &mut [u8],
    encode: impl Fn(&[f32; VALUES]) -> [u8; BYTES],
) {
    for (values, block) in values.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        *block = encode(values);
    }
}

fn q8_0(values: &[f32; 32]) -> [u8; 34] {
    let scale = values.iter().fold(0.0f32, |largest, value| largest.max(value.abs())) / 127.0;
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    let mut block = [0; 34];
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (code, value) in block[2..].iter_mut().zip(values) {
        // Rounds half away from zero like `f32::round`, which is a library call on baseline x86-64.
        let scaled = value * inverse;
        *code = (scaled + 0.5f32.next_down().copysign(scaled)) as i8 as u8;
    }
    block
}
