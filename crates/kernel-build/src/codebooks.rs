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
        table("u32", "IQ3_XXS_GRID", &tables::IQ3_XXS),
        table("u32", "IQ3_S_GRID", &tables::IQ3_S),
    ]
    .concat()
}

fn table(element: &str, name: &str, values: &[impl LowerHex]) -> String {
    let row = |row: &[_]| row.iter().map(|value| format!(" {value:#x},")).collect::<String>() + "\n";
    format!("TABLE {element} {name}[{}] = {{\n{}}};\n", values.len(), values.chunks(8).map(row).collect::<String>())
}
