//! The one table of the weight formats that kernels read, written out for the kernels and for the host.

// By path, for the reason given in `codebooks.rs`.
#[allow(dead_code)]
#[path = "../../formats/src/format.rs"]
mod format;

use self::format::Format;
use crate::codebooks::staged_bytes;

/// How a format's values are scaled, which decides its GEMM kernel. `formats.cuh` describes each, and asserts that a
/// format's reader agrees with this table.
#[derive(Clone, Copy, Debug)]
enum Scaling {
    Floats,
    InPairs,
    OneScale,
    WithOffset,
    TwoScales,
    ShortBlocks,
}

const SCALINGS: [Scaling; 6] = [
    Scaling::Floats,
    Scaling::InPairs,
    Scaling::OneScale,
    Scaling::WithOffset,
    Scaling::TwoScales,
    Scaling::ShortBlocks,
];

/// Formats whose dense matrices are realigned at the upload, and then have the id `ALIGNED_<name>` of `abi.cuh`.
const ALIGNED: [Format; 3] = [Format::Q8_0, Format::Q3K, Format::Q6K];

/// `None` for a format that is converted before it reaches the GPU.
fn scaling(format: Format) -> Option<Scaling> {
    use Format::*;
    match format {
        Fp8 => None,
        F32 | F16 | Bf16 => Some(Scaling::Floats),
        Q2_0 | Q3K => Some(Scaling::InPairs),
        Q4_0 | Q5_0 | Q8_0 | Iq4Nl | Iq4Xs | Iq2Xxs | Iq3Xxs | Iq3S | Iq1S | Mxfp4 => Some(Scaling::OneScale),
        Q4_1 | Q5_1 | Q4K | Q5K => Some(Scaling::WithOffset),
        Q2K | Q6K | Iq2Xs | Iq2S | Iq1M => Some(Scaling::TwoScales),
        Nvfp4 => Some(Scaling::ShortBlocks),
    }
}

fn rows() -> impl Iterator<Item = (Format, Scaling)> {
    Format::ALL.iter().filter_map(|&format| Some((format, scaling(format)?)))
}

/// `format_table.cuh`. `EACH_FORMAT(X)` calls `X(reader, id, scaling)`, where the reader has the format's name, and
/// `EACH_BLOCK_SIZE(X)` calls `X(reader, values, bytes)`.
pub fn header() -> String {
    let id = |(format, _)| format!("constexpr u32 FORMAT_{format} = {};\n", Format::id(format));
    let entry = |(format, scaling)| match ALIGNED.contains(&format) {
        true => format!(" X({format}<ALIGNED>, ALIGNED ? ALIGNED_{format} : FORMAT_{format}, {scaling:?})"),
        false => format!(" X({format}, FORMAT_{format}, {scaling:?})"),
    };
    let aligned = ALIGNED.map(|format| format!(" X({format}<true>, ALIGNED_{format})")).concat();
    let size = |(format, _): (Format, Scaling)| {
        let stored = if ALIGNED.contains(&format) { "<false>" } else { "" };
        format!(" X({format}{stored}, {}, {})", format.block_values(), format.block_bytes())
    };
    format!(
        "#pragma once\n#include \"prelude.cuh\"\nenum class Scaling {{ {} }};\n{}\
         #define EACH_FORMAT(X){}\n#define EACH_ALIGNED_FORMAT(X){aligned}\n#define EACH_BLOCK_SIZE(X){}\n",
        variants(),
        rows().map(id).collect::<String>(),
        rows().map(entry).collect::<String>(),
        rows().map(size).collect::<String>(),
    )
}

/// The host's `Scaling` and `codebook_bytes`, for the generated `abi` module.
pub fn rust() -> String {
    let codebooks = rows().map(|(format, _)| (format.id(), staged_bytes(&format.to_string())));
    let codebooks: String = codebooks.filter(|own| own.1 > 0).map(|(id, bytes)| format!("{id} => {bytes}, ")).collect();
    let arm = |(format, scaling): (Format, Scaling)| {
        let aligned = if ALIGNED.contains(&format) { format!(" | ALIGNED_{format}") } else { String::new() };
        format!("{}{aligned} => Some(Scaling::{scaling:?}),\n", format.id())
    };
    format!(
        "#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]\npub enum Scaling {{ {} }}\n\
         impl Scaling {{\n/// `None` if no kernel reads the format with this id.\n\
         pub fn of(format: u32) -> Option<Scaling> {{ match format {{\n{}_ => None }} }}\n}}\n\
         pub fn codebook_bytes(format: u32) -> u32 {{ match format {{ {codebooks}_ => 0 }} }}\n",
        variants(),
        rows().map(arm).collect::<String>(),
    )
}

fn variants() -> String {
    SCALINGS.map(|scaling| format!("{scaling:?}")).join(", ")
}
