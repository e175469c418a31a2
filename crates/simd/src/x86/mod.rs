//! The kernels for AVX2 and AVX-512.
//!
//! A format says only how to unpack its bytes into a [`chunk::Chunk`]: four vectors of codes in which each 32-bit
//! lane, across the four, holds 16 values with one scale. Four byte dot products, one conversion and one multiply-add
//! then serve a token for 128 or 256 values. The order of the values within a group of 32 is whichever the format
//! unpacks fastest, and the activations are packed to match. Formats and loops are written once, over
//! [`vector::Vector`].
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

mod avx2;
mod avx512;
mod chunk;
mod codebook_formats;
mod codebook_tables;
mod float_dot;
mod integer_dot;
mod k_formats;
mod lookup;
mod quantize;
mod small_formats;
mod tile;
mod vector;

use cuesta_formats::Format;
pub(crate) use quantize::Layout;

use crate::InstructionSet;
use crate::activations::Packing;
use crate::kernel::{Kernel, Rows, Token};
use avx2::Avx2;
use avx512::Avx512;
use chunk::Unpack;
use float_dot::Widen;
use tile::Step;
use vector::Vector;

/// The kernel that reads `format` in place, if `instructions`, which this CPU must run, has one.
pub(crate) fn kernel(instructions: InstructionSet, format: Format) -> Option<Kernel> {
    match instructions {
        InstructionSet::Plain => None,
        InstructionSet::AvxVnni if !format.is_float() => kernel_for::<Avx2<true>>(format),
        InstructionSet::Avx2 | InstructionSet::AvxVnni => kernel_for::<Avx2<false>>(format),
        // Its 2,048 entries are too many to search with permutes.
        InstructionSet::Avx512 if format == Format::Iq1M => kernel_for::<Avx2<false>>(format),
        InstructionSet::Avx512 => kernel_for::<Avx512>(format),
    }
}

fn kernel_for<V: Entry>(format: Format) -> Option<Kernel> {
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
        Format::Q2K => integer::<V, k_formats::Q2K>(),
        Format::Q3K => integer::<V, k_formats::Q3K>(),
        Format::Q4K => integer::<V, k_formats::Q4K>(),
        Format::Q5K => integer::<V, k_formats::Q5K>(),
        Format::Q6K => integer::<V, k_formats::Q6K>(),
        Format::Iq4Xs => integer::<V, k_formats::Iq4Xs>(),
        Format::Iq2Xxs => integer::<V, codebook_formats::Iq2Xxs>(),
        Format::Iq2Xs => integer::<V, codebook_formats::Iq2Xs>(),
        Format::Iq2S => integer::<V, codebook_formats::Iq2S>(),
        Format::Iq3Xxs => integer::<V, codebook_formats::Iq3Xxs>(),
        Format::Iq3S => integer::<V, codebook_formats::Iq3S>(),
        Format::Iq1M => integer::<V, codebook_formats::Iq1M>(),
    })
}

fn float<V: Entry, W: Widen>() -> Kernel {
    Kernel { packing: Packing::Floats, dot: V::float_dot::<W>, dequantizes: false, step_bytes: V::LANES * W::BYTES }
}

fn integer<V: Entry, U: Unpack>() -> Kernel {
    let layout = Layout { lanes: V::LANES, order: U::order::<V>(), bias: U::CODES.bias::<V>() };
    let step_bytes = <integer_dot::Integers<U> as Step<V>>::WEIGHT_BYTES;
    Kernel { packing: Packing::Bytes(layout), dot: V::integer_dot::<U>, dequantizes: false, step_bytes }
}

/// The functions that enable a vector type's instructions.
trait Entry: Vector {
    unsafe fn integer_dot<U: Unpack>(rows: &Rows, tokens: &[Token]);
    unsafe fn float_dot<W: Widen>(rows: &Rows, tokens: &[Token]);
}

macro_rules! entry {
    ($vector:ty, $features:literal) => {
        impl Entry for $vector {
            #[target_feature(enable = $features)]
            unsafe fn integer_dot<U: Unpack>(rows: &Rows, tokens: &[Token]) {
                integer_dot::dot::<Self, U>(rows, tokens);
            }

            #[target_feature(enable = $features)]
            unsafe fn float_dot<W: Widen>(rows: &Rows, tokens: &[Token]) {
                float_dot::dot::<Self, W>(rows, tokens);
            }
        }
    };
}

// These lists must agree with `InstructionSet::is_supported`.
entry!(Avx2<false>, "avx2,fma,f16c");
entry!(Avx2<true>, "avx2,fma,f16c,avxvnni");
entry!(Avx512, "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,gfni");
