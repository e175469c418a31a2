//! The tensor types that cuesta reads, and the size of their blocks.

use std::fmt;

macro_rules! formats {
    ($($variant:ident = $id:literal, $name:literal, $values:literal, $bytes:literal;)*) => {
        /// How a tensor's values are stored.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Format {
            $($variant,)*
        }

        impl Format {
            /// Every format.
            pub const ALL: &[Format] = &[$(Format::$variant,)*];

            /// The type id in a GGUF file.
            pub const fn id(self) -> u32 {
                match self { $(Format::$variant => $id,)* }
            }

            /// The name that GGUF tools print.
            pub const fn name(self) -> &'static str {
                match self { $(Format::$variant => $name,)* }
            }

            /// Values in one block; 1 for floats.
            pub const fn block_values(self) -> usize {
                match self { $(Format::$variant => $values,)* }
            }

            /// Bytes in one block.
            pub const fn block_bytes(self) -> usize {
                match self { $(Format::$variant => $bytes,)* }
            }
        }
    };
}

formats! {
    F32 = 0, "F32", 1, 4;
    F16 = 1, "F16", 1, 2;
    Bf16 = 30, "BF16", 1, 2;
    Fp8 = 43, "FP8", 1, 1;
    Q2_0 = 42, "Q2_0", 64, 18;
    Q4_0 = 2, "Q4_0", 32, 18;
    Q4_1 = 3, "Q4_1", 32, 20;
    Q5_0 = 6, "Q5_0", 32, 22;
    Q5_1 = 7, "Q5_1", 32, 24;
    Q8_0 = 8, "Q8_0", 32, 34;
    Q2K = 10, "Q2_K", 256, 84;
    Q3K = 11, "Q3_K", 256, 110;
    Q4K = 12, "Q4_K", 256, 144;
    Q5K = 13, "Q5_K", 256, 176;
    Q6K = 14, "Q6_K", 256, 210;
    Iq4Nl = 20, "IQ4_NL", 32, 18;
    Iq4Xs = 23, "IQ4_XS", 256, 136;
    Iq2Xxs = 16, "IQ2_XXS", 256, 66;
    Iq2Xs = 17, "IQ2_XS", 256, 74;
    Iq2S = 22, "IQ2_S", 256, 82;
    Iq3Xxs = 18, "IQ3_XXS", 256, 98;
    Iq3S = 21, "IQ3_S", 256, 110;
    Iq1M = 29, "IQ1_M", 256, 56;
    Iq1S = 19, "IQ1_S", 256, 50;
    Mxfp4 = 39, "MXFP4", 32, 17;
    Nvfp4 = 40, "NVFP4", 64, 36;
}

impl Format {
    /// The format with this GGUF type id.
    pub fn from_id(id: u32) -> Option<Format> {
        Self::ALL.iter().copied().find(|format| format.id() == id)
    }

    /// The format with this name, in any letter case.
    pub fn from_name(name: &str) -> Option<Format> {
        Self::ALL.iter().copied().find(|format| format.name().eq_ignore_ascii_case(name))
    }

    /// Whether values stand alone, with no block scale.
    pub const fn is_float(self) -> bool {
        self.block_values() == 1
    }

    /// Bytes that hold `values` values, a whole number of blocks.
    pub const fn row_bytes(self, values: usize) -> usize {
        values / self.block_values() * self.block_bytes()
    }

    /// Bytes that hold a tensor whose shape is known to be valid.
    pub fn tensor_bytes(self, shape: &[u64]) -> u64 {
        self.row_bytes(shape[0] as usize) as u64 * shape[1..].iter().product::<u64>()
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
