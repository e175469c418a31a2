//! `codebooks.cuh`: the block formats' tables, from the same source as the CPU's.

use std::fmt::LowerHex;

// By path, as a dependency would have cargo build the formats crate and all that it uses a second time.
#[allow(dead_code)]
#[path = "../../formats/src/codebooks.rs"]
mod tables;

pub fn header() -> String {
    [
        "#pragma once\n#include \"prelude.cuh\"\n".into(),
        table("u64", "IQ2_XXS_GRID", &tables::IQ2_XXS),
        table("u64", "IQ2_XS_GRID", &tables::IQ2_XS),
        table("u64", "IQ2_S_GRID", &tables::IQ2_S),
        table("u64", "IQ1_GRID", &tables::IQ1),
        table("u32", "IQ1_S_GRID", &packed_iq1()),
        table("u32", "IQ3_XXS_GRID", &tables::IQ3_XXS),
        table("u32", "IQ3_S_GRID", &tables::IQ3_S),
    ]
    .concat()
}

/// The size of a format's codebook, if a kernel copies it to shared memory.
pub fn staged_bytes(format: &str) -> usize {
    match format {
        "IQ2_XXS" => size_of_val(&tables::IQ2_XXS),
        "IQ2_XS" => size_of_val(&tables::IQ2_XS),
        "IQ2_S" => size_of_val(&tables::IQ2_S),
        "IQ3_XXS" => size_of_val(&tables::IQ3_XXS),
        "IQ3_S" => size_of_val(&tables::IQ3_S),
        "IQ1_S" => size_of_val(&packed_iq1()),
        _ => 0,
    }
}

/// The IQ1 codebook at half its size. Byte `i` has value `i` plus one in bits 3 and 4, and value `i + 4` plus one in
/// bits 0 and 1.
fn packed_iq1() -> [u32; 2048] {
    tables::IQ1.map(|entry| {
        let levels = entry.to_le_bytes().map(|value| value.wrapping_add(1));
        u32::from_le_bytes(std::array::from_fn(|i| levels[i] << 3 | levels[i + 4]))
    })
}

fn table(element: &str, name: &str, values: &[impl LowerHex]) -> String {
    let row = |row: &[_]| row.iter().map(|value| format!(" {value:#x},")).collect::<String>() + "\n";
    format!("TABLE {element} {name}[{}] = {{\n{}}};\n", values.len(), values.chunks(8).map(row).collect::<String>())
}
