//! The constant tables of the codebook formats. They are ggml's; see `NOTICE`.
//!
//! An entry's little-endian bytes are its values.

/// IQ2_XXS: eight magnitudes an entry, each 8, 25 or 43.
pub static IQ2_XXS: [u64; 256] = include!("codebooks/iq2_xxs.in");
/// IQ2_XS: eight magnitudes an entry, each 8, 25 or 43.
pub static IQ2_XS: [u64; 512] = include!("codebooks/iq2_xs.in");
/// IQ2_S: eight magnitudes an entry, each 8, 25 or 43.
pub static IQ2_S: [u64; 1024] = include!("codebooks/iq2_s.in");
/// IQ3_XXS: four magnitudes an entry, from 4 to 62.
pub static IQ3_XXS: [u32; 256] = include!("codebooks/iq3_xxs.in");
/// IQ3_S: four odd magnitudes an entry, from 1 to 15.
pub static IQ3_S: [u32; 512] = include!("codebooks/iq3_s.in");
/// IQ1_S and IQ1_M: eight signed bytes an entry, each -1, 0 or 1.
pub static IQ1: [u64; 2048] = include!("codebooks/iq1.in");
/// IQ4_NL and IQ4_XS: the value of each 4-bit code.
pub static IQ4_NL: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// MXFP4 and NVFP4: twice the value of each 4-bit float (E2M1).
pub static FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
