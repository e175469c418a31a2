//! The kernels for AVX2 and AVX-512.
//!
//! A format says only how to unpack its bytes into a [`chunk::Unpacked`]: four vectors of quants in which each 32-bit
//! lane, across the four, holds 16 values with one scale. Four byte dot products, one conversion and one multiply-add
//! then serve a token for 128 or 256 values. The order of the lanes, and of the values within a group of 32, is
//! whichever the format unpacks fastest, and the activations are packed to match. The loops and most formats are
//! written once, over [`vector::Vector`]; only codebooks are looked up in a different way by each instruction set.
//!
//! # Safety
//! Every `unsafe fn` here needs a CPU that runs its vector type's instruction set, and pointers that are valid for
//! the bytes it is documented to touch. All are inlined into the entry points below, which enable the instructions.
//! Intrinsics stay out of closures, which would not inherit them.

#![allow(unsafe_op_in_unsafe_fn)]

/// An array of the expression's values for indices 0 to 3.
macro_rules! four {
    (|$index:ident| $value:expr) => {
        four!($index, $value, 0 1 2 3)
    };
    ($index:ident, $value:expr, $($number:literal)*) => {
        [$({ let $index: usize = $number; $value }),*]
    };
}

/// The same for indices 0 and 1.
macro_rules! two {
    (|$index:ident| $value:expr) => {
        four!($index, $value, 0 1)
    };
}

/// A constant table of the expression's values for the 16 lanes that hold 256 values.
macro_rules! lanes {
    (|$lane:ident| $value:expr) => {
        &const {
            let mut table = [0_i32; 16];
            let mut $lane = 0_i32;
            while $lane < 16 {
                table[$lane as usize] = $value;
                $lane += 1;
            }
            table
        }
    };
}

mod autotune;
mod avx2;
mod avx2_codebooks;
mod avx2_lookup;
mod avx2_q2_0;
mod avx2_tables;
mod avx512;
mod avx512_codebooks;
mod avx512_lookup;
mod avx512_tables;
mod chunk;
mod float_dot;
mod integer_dot;
mod k_formats;
mod quantize;
mod small_formats;
mod tile;
mod vector;

use avx2::Avx2;
use avx512::Avx512;
use chunk::Unpack;
use cuesta_formats::Format;
use float_dot::Widen;
pub(crate) use quantize::QuantLayout;
use tile::Step;
use vector::Vector;

use crate::InstructionSet;
use crate::activations::Packing;
use crate::kernel::{RowKernel, Rows, TokenActivations};

/// The kernel that reads `format` in place, if `instructions`, which this CPU must run, has one.
pub(crate) fn kernel(instructions: InstructionSet, format: Format) -> Option<RowKernel> {
    match (instructions, codebook_kernels(instructions, format)) {
        (InstructionSet::Plain, _) => None,
        (_, Some((plain, None))) => Some(plain),
        (_, Some((plain, Some(gathering)))) => Some(autotune::winner(instructions, format, [plain, gathering])),
        (InstructionSet::AvxVnni, _) if !format.is_float() => kernel_for::<Avx2<true>>(format),
        (InstructionSet::Avx2, _) if format == Format::Q2_0 => Some(avx2_q2_0::KERNEL),
        (InstructionSet::Avx2 | InstructionSet::AvxVnni, _) => kernel_for::<Avx2<false>>(format),
        (InstructionSet::Avx512, _) => kernel_for::<Avx512>(format),
    }
}

/// A codebook format's kernel without gathers, and the one with them if there is one. Both give the same bits.
fn codebook_kernels(instructions: InstructionSet, format: Format) -> Option<(RowKernel, Option<RowKernel>)> {
    use {avx2_codebooks as narrow, avx512_codebooks as wide};
    macro_rules! both {
        ($vector:ty, $module:ident::$name:ident $(, $vnni:literal)?) => {(
            integer::<$vector, $module::$name<false $(, $vnni)?>>(),
            Some(integer::<$vector, $module::$name<true $(, $vnni)?>>()),
        )};
    }
    Some(match (format, instructions) {
        (Format::Iq2Xxs, InstructionSet::Avx512) => both!(Avx512, wide::Iq2Xxs),
        (Format::Iq2Xs, InstructionSet::Avx512) => both!(Avx512, wide::Iq2Xs),
        (Format::Iq2S, InstructionSet::Avx512) => both!(Avx512, wide::Iq2S),
        (Format::Iq3Xxs, InstructionSet::Avx512) => (integer::<Avx512, wide::Iq3Xxs>(), None),
        (Format::Iq3S, InstructionSet::Avx512) => (integer::<Avx512, wide::Iq3S>(), None),
        (Format::Iq3Xxs, InstructionSet::AvxVnni) => both!(Avx2<true>, narrow::Iq3Xxs, true),
        (Format::Iq3S, InstructionSet::AvxVnni) => both!(Avx2<true>, narrow::Iq3S, true),
        (Format::Iq2Xxs, _) => (integer::<Avx2<false>, narrow::Iq2Xxs>(), None),
        (Format::Iq2Xs, _) => (integer::<Avx2<false>, narrow::Iq2Xs>(), None),
        (Format::Iq2S, _) => (integer::<Avx2<false>, narrow::Iq2S>(), None),
        (Format::Iq3Xxs, _) => both!(Avx2<false>, narrow::Iq3Xxs, false),
        (Format::Iq3S, _) => both!(Avx2<false>, narrow::Iq3S, false),
        // Their 2,048 entries are too many to search with permutes.
        (Format::Iq1M, _) => both!(Avx2<false>, narrow::Iq1M),
        (Format::Iq1S, _) => both!(Avx2<false>, narrow::Iq1S),
        _ => return None,
    })
}

fn kernel_for<V: KernelEntry>(format: Format) -> Option<RowKernel> {
    Some(match format {
        Format::F32 => float::<V, float_dot::F32>(),
        Format::F16 => float::<V, float_dot::F16>(),
        Format::Bf16 => float::<V, float_dot::Bf16>(),
        // Only lookup tables are stored in FP8.
        Format::Fp8 => return None,
        Format::Q2_0 => integer::<V, small_formats::Q2_0>(),
        Format::Q4_0 => integer::<V, small_formats::Q4_0>(),
        Format::Q4_1 => integer::<V, small_formats::Q4_1>(),
        Format::Q5_0 => integer::<V, small_formats::Q5_0>(),
        Format::Q5_1 => integer::<V, small_formats::Q5_1>(),
        Format::Q8_0 => integer::<V, small_formats::Q8_0>(),
        Format::Iq4Nl => integer::<V, small_formats::Iq4Nl>(),
        Format::Mxfp4 => integer::<V, small_formats::Mxfp4>(),
        Format::Nvfp4 => integer::<V, small_formats::Nvfp4>(),
        Format::Q2K => integer::<V, k_formats::Q2K>(),
        Format::Q3K => integer::<V, k_formats::Q3K>(),
        Format::Q4K => integer::<V, k_formats::Q4K>(),
        Format::Q5K => integer::<V, k_formats::Q5K>(),
        Format::Q6K => integer::<V, k_formats::Q6K>(),
        Format::Iq4Xs => integer::<V, k_formats::Iq4Xs>(),
        // Each instruction set has its own kernels for these.
        Format::Iq2Xxs | Format::Iq2Xs | Format::Iq2S | Format::Iq3Xxs | Format::Iq3S | Format::Iq1M | Format::Iq1S => {
            return None;
        }
    })
}

fn float<V: KernelEntry, W: Widen>() -> RowKernel {
    RowKernel { packing: Packing::Floats, dot: V::float_dot::<W>, dequantizes: false, step_bytes: V::LANES * W::BYTES }
}

fn integer<V: KernelEntry, U: Unpack<V>>() -> RowKernel {
    let layout = QuantLayout { lanes: V::LANES, order: U::ORDER, bias: U::QUANTS.bias::<V>() };
    let step_bytes = <integer_dot::Integers<U> as Step<V>>::WEIGHT_BYTES;
    RowKernel { packing: Packing::Bytes(layout), dot: V::integer_dot::<U>, dequantizes: false, step_bytes }
}

/// The functions that enable a vector type's instructions.
trait KernelEntry: Vector {
    unsafe fn integer_dot<U: Unpack<Self>>(rows: &Rows, tokens: &[TokenActivations]);
    unsafe fn float_dot<W: Widen>(rows: &Rows, tokens: &[TokenActivations]);
}

macro_rules! entry {
    ($vector:ty, $features:literal) => {
        impl KernelEntry for $vector {
            #[target_feature(enable = $features)]
            unsafe fn integer_dot<U: Unpack<Self>>(rows: &Rows, tokens: &[TokenActivations]) {
                integer_dot::dot::<Self, U>(rows, tokens);
            }

            #[target_feature(enable = $features)]
            unsafe fn float_dot<W: Widen>(rows: &Rows, tokens: &[TokenActivations]) {
                float_dot::dot::<Self, W>(rows, tokens);
            }
        }
    };
}

// These lists must agree with `InstructionSet::is_supported`.
entry!(Avx2<false>, "avx2,fma,f16c");
entry!(Avx2<true>, "avx2,fma,f16c,avxvnni");
entry!(Avx512, "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,gfni");
