//! The block formats, against PyPI's `gguf` (see make_blocks.py) and against values worked out from their definitions.

use std::path::Path;

use cuesta_formats::{Format, Gguf, codebooks, dequantize, quantize};
use sha2::{Digest, Sha256};

fn fixture() -> Gguf {
    Gguf::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/blocks.gguf")).unwrap()
}

fn decode(format: Format, blocks: &[u8]) -> Vec<f32> {
    let mut values = vec![f32::NAN; blocks.len() / format.block_bytes() * format.block_values()];
    dequantize(format, blocks, &mut values);
    values
}

fn bytes<'a>(file: &'a Gguf, name: &str) -> &'a [u8] {
    file.tensor_bytes(file.header().tensor(name).unwrap_or_else(|| panic!("the fixture lacks {name}")))
}

#[test]
fn random_blocks_decode_to_the_same_values_as_in_gguf_py() {
    let file = fixture();
    for &format in Format::ALL.iter().filter(|format| !matches!(format, Format::F32 | Format::Fp8 | Format::Q2_0)) {
        assert_eq!(file.header().tensor(format.name()).unwrap().format, format);
        let expected = decode(Format::F32, bytes(&file, &format!("{format}.values")));
        assert_eq!(decode(format, bytes(&file, format.name())), expected, "{format}");
    }
}

#[test]
fn values_encode_to_the_same_bytes_as_in_gguf_py() {
    let file = fixture();
    let values = decode(Format::F32, bytes(&file, "plain"));
    for format in [Format::F32, Format::F16, Format::Bf16, Format::Q8_0] {
        let mut encoded = vec![0xff; format.row_bytes(values.len())];
        quantize(format, &values, &mut encoded);
        assert_eq!(encoded, bytes(&file, &format!("plain.{format}")), "{format}");
    }
}

#[test]
fn q2_0_holds_consecutive_values_from_the_lowest_bits() {
    let mut block = [0b01_01_01_01; 18];
    block[..3].copy_from_slice(&[0x00, 0xb8, 0b11_10_01_00]); // A scale of -0.5.
    block[17] = 0b00_01_01_11;
    let mut expected = [0.0; 64];
    expected[..4].copy_from_slice(&[0.5, 0.0, -0.5, -1.0]);
    expected[60..].copy_from_slice(&[-1.0, 0.0, 0.0, 0.5]);
    assert_eq!(decode(Format::Q2_0, &block), expected);
}

#[test]
fn fp8_is_e4m3_without_infinities() {
    let values = decode(Format::Fp8, &[0x00, 0x01, 0x07, 0x08, 0x38, 0xbc, 0x78, 0x7e, 0x7f, 0xff]);
    assert_eq!(values[..8], [0.0, 1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 1.0, -1.5, 256.0, 448.0]);
    assert!(values[8].is_nan() && values[9].is_nan());
}

#[test]
fn the_codebooks_have_their_published_hashes() {
    let wide = |table: &[u64]| table.iter().flat_map(|entry| entry.to_le_bytes()).collect::<Vec<_>>();
    let narrow = |table: &[u32]| table.iter().flat_map(|entry| entry.to_le_bytes()).collect::<Vec<_>>();
    for (table, start) in [
        (wide(&codebooks::IQ2_XXS), "05826b5d3e472a3a"),
        (wide(&codebooks::IQ2_XS), "06e47aaca60b4dc1"),
        (wide(&codebooks::IQ2_S), "e1aa1473412b0552"),
        (narrow(&codebooks::IQ3_XXS), "46e35f5a997efdee"),
        (narrow(&codebooks::IQ3_S), "bd1af4945a1717c6"),
        (wide(&codebooks::IQ1), "07540ffc1aeaf6ad"),
    ] {
        assert_eq!(&format!("{:x}", Sha256::digest(table))[..16], start);
    }
}

#[test]
fn fp4_scales_have_their_edge_cases() {
    // Every quant is 1.
    let nvfp4 = decode(Format::Nvfp4, &[&[0x01, 0x7e, 0x7f, 0xb8][..], &[0x22; 32]].concat());
    assert_eq!([nvfp4[0], nvfp4[16], nvfp4[32], nvfp4[48]], [1.0 / 512.0, 448.0, 0.0, 1.0]);
    let mxfp4 = |exponent: u8| decode(Format::Mxfp4, &[&[exponent][..], &[0x22; 16]].concat())[0];
    assert_eq!([0, 1, 127, 130].map(mxfp4), [f32::MIN_POSITIVE / 2.0, f32::MIN_POSITIVE, 1.0, 8.0]);
}
