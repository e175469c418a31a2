//! The formats whose codes index a table of four or eight values. Lane `k` holds values `16k` to `16k + 15`.

use super::chunk::{Chunk, Codes, Found, Meaning, Order, Unpack, format_kernel};
use super::codebook_tables::{IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};
use super::vector::Vector;

/// `(2 * steps + 1) * factor * unit`, the form of every scale here.
#[inline(always)]
unsafe fn odd_multiples<V: Vector>(steps: V, factor: f32, unit: V) -> V {
    steps.to_float().mul_add(V::splat_float(2.0 * factor), V::splat_float(factor)).mul_floats(unit)
}

/// Lane `k` gets bits `4k` to `4k + 3` of the 8 bytes at `at`, with other bits above them.
#[inline(always)]
unsafe fn nibble_per_lane<V: Vector>(at: *const u8, part: usize) -> V {
    let words = if V::LANES == 8 {
        V::splat(at.add(4 * part).cast::<i32>().read_unaligned())
    } else {
        // Every block has 8 bytes before those asked for.
        V::repeat(at.sub(8)).shuffle(V::table(lanes!(|k| 0x0b0a_0908 + k / 8 * 0x0404_0404), part))
    };
    words.shift_right_each(V::table(lanes!(|k| k % 8 * 4), part))
}

/// Sets the top bit of each byte of seven sign bits so that their count is even.
#[inline(always)]
unsafe fn with_parity<V: Vector>(sevens: V) -> V {
    const ODD: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    let folded = sevens.xor(sevens.shift_right(4)).and(V::splat_byte(15));
    sevens.or(V::repeat(ODD.as_ptr()).shuffle(folded))
}

/// Each lane's 16 sign bits, from its group's word of four times seven.
#[inline(always)]
unsafe fn group_signs<V: Vector>(words: V) -> V {
    let fourteen = words.shift_right_each(V::table(lanes!(|k| k % 2 * 14), 0));
    with_parity(fourteen.and(V::splat(0x7f)).or(fourteen.shift_left(1).and(V::splat(0x7f00))))
}

// Each group has a word of indices, then a word of signs and scale.
format_kernel!(
    Iq2Xxs,
    Meaning::Signed { largest: 43 },
    |at| {
        let pairs = lanes!(|k| 0x8001_8000_u32.cast_signed() + (k % 4 / 2 * 8 + k % 2 * 2) * 0x0001_0001);
        V::find_eights(&IQ2_XXS, V::load(at.add(2 + PART * V::BYTES)).shuffle(V::table(pairs, 0)))
    },
    |at, found| {
        let seconds = V::table(lanes!(|k| 0x0706_0504 + k % 4 / 2 * 0x0808_0808), 0);
        let words = V::load(at.add(2 + PART * V::BYTES)).shuffle(seconds);
        let codes = V::with_signs(V::read_eights(&IQ2_XXS, found), group_signs(words));
        Chunk::new(codes, odd_multiples(words.shift_right(28), 0.125, V::half_at(at)))
    }
);

format_kernel!(
    Iq2Xs,
    Meaning::Signed { largest: 43 },
    |at| { V::find_eights(&IQ2_XS, V::load(at.add(2 + PART * V::BYTES)).and(V::splat(0x01ff_01ff))) },
    |at, found| {
        let entries = V::load(at.add(2 + PART * V::BYTES));
        let sevens = entries.shift_right(9).and(V::splat(0x7f)).or(entries.shift_right(17).and(V::splat(0x7f00)));
        let codes = V::with_signs(V::read_eights(&IQ2_XS, found), with_parity(sevens));
        let steps = nibble_per_lane::<V>(at.add(66), PART).and(V::splat(15));
        Chunk::new(codes, odd_multiples(steps, 0.125, V::half_at(at)))
    }
);

format_kernel!(
    Iq2S,
    Meaning::Signed { largest: 43 },
    |at| {
        let high = nibble_per_lane::<V>(at.add(66), PART);
        let high = high.shift_left(8).and(V::splat(0x0300)).or(high.shift_left(22).and(V::splat(0x0300_0000)));
        V::find_eights(&IQ2_S, V::load_byte_pairs(at.add(2 + 16 * PART)).or(high))
    },
    |at, found| {
        let codes = V::with_signs(V::read_eights(&IQ2_S, found), V::load_shorts(at.add(34 + 16 * PART)));
        let steps = nibble_per_lane::<V>(at.add(74), PART).and(V::splat(15));
        Chunk::new(codes, odd_multiples(steps, 0.125, V::half_at(at)))
    }
);

format_kernel!(
    Iq3Xxs,
    Meaning::Signed { largest: 62 },
    |at| { V::find_fours(&IQ3_XXS, at.add(2), std::ptr::null(), PART) },
    |at, found| {
        let words = V::word_per_group(at.add(66 + 16 * PART), 4);
        let codes = V::with_signs(V::read_fours(&IQ3_XXS, found), group_signs(words));
        Chunk::new(codes, odd_multiples(words.shift_right(28), 0.25, V::half_at(at)))
    }
);

format_kernel!(
    Iq3S,
    Meaning::Signed { largest: 15 },
    |at| { V::find_fours(&IQ3_S, at.add(2), at.add(66), PART) },
    |at, found| {
        let codes = V::with_signs(V::read_fours(&IQ3_S, found), V::load_shorts(at.add(74 + 16 * PART)));
        let word = V::splat(at.add(106).cast::<i32>().read_unaligned());
        let steps = word.shift_right_each(V::table(lanes!(|k| k / 2 * 4), PART)).and(V::splat(15));
        Chunk::new(codes, odd_multiples(steps, 1.0, V::half_at(at)))
    }
);

// A value is an entry of -1, 0 or 1, plus or minus an eighth; codes count in eighths from -9.
format_kernel!(
    Iq1M,
    Meaning::Offset { offset: 9, largest: 18 },
    |at| {
        let high = V::repeat(at.add(32)).field(lanes!(|k| 8 * k), PART, 8);
        let high = high.shift_left(8).or(high.shift_left(20)).and(V::splat(0x0700_0700));
        V::find_eights(&IQ1, V::load_byte_pairs(at.add(16 * PART)).or(high))
    },
    |at, found| {
        const FULL_IF_SET: [u8; 16] = [0, 0, 0, 0, 0, 0, 0, 0, 255, 255, 255, 255, 255, 255, 255, 255];
        let entries = V::read_eights(&IQ1, found);
        let high = V::repeat(at.add(32)).field(lanes!(|k| 8 * k), PART, 8);
        let minus = V::repeat(FULL_IF_SET.as_ptr()).shuffle(high.or(high.shift_left(4)).and(V::splat(0x0f0f)));
        let eighths = V::negate([V::splat_byte(1); 4], minus);
        let one = V::splat_byte(1);
        let codes = four!(|v| entries[v].add_bytes(one).shift_left(3).add_bytes(one).add_bytes(eighths[v]));

        // The block's scale is spread over the top nibbles of the four scale words.
        let words = at.add(48).cast::<u64>().read_unaligned();
        let unit = words >> 12 & 0xf | words >> 24 & 0xf0 | words >> 36 & 0xf00 | words >> 48 & 0xf000;
        let steps = V::repeat(at.add(40)).field(lanes!(|k| 64 + k / 4 * 16 + k % 4 * 3), PART, 3);
        Chunk::new(Codes::unsigned(codes), odd_multiples(steps, 0.125, V::splat_half(unit as u16)))
    }
);
