//! The operations that the kernels need from a vector of 32-bit lanes.

/// A value for each of the 16 lanes that hold 256 values.
pub(super) type LaneTable = [i32; 16];

/// A register of integers or floats. A *quarter* is 128 bits of it.
///
/// Vectors of 8 lanes take 256 values in two parts, and `part` says which; with 16 lanes it is 0.
pub(super) trait Vector: Copy {
    const LANES: usize;
    const BYTES: usize = 4 * Self::LANES;
    /// Whether byte dot products are summed in 32 bits, so that any unsigned code is safe.
    const VNNI: bool;

    unsafe fn load(at: *const u8) -> Self;
    unsafe fn splat(value: i32) -> Self;
    /// The 8 bytes at `at`, in every pair of lanes.
    unsafe fn long_at(at: *const u8) -> Self;
    /// The 16 bytes at `at`, in every quarter.
    unsafe fn repeat(at: *const u8) -> Self;
    /// Quarter `j` is the 16 bytes at `at + j * stride`.
    unsafe fn quarters(at: *const u8, stride: usize) -> Self;
    /// Lane `k` of vector `v` is word `v` of a run of 16 bytes. The `bytes` bytes at `at` are one, two or four rows of
    /// two runs; `k % 4` goes evenly through the rows, and `k / 4 % 2` chooses the run.
    unsafe fn runs(at: *const u8, bytes: usize) -> [Self; 4];
    /// Lane `k` is the 32 bits at `at + k / 2 * stride`.
    unsafe fn word_per_group(at: *const u8, stride: usize) -> Self;
    /// Lane `k` is the f16 at `at + k / lanes_per_block * stride`, as f32. Reads nothing past the last block,
    /// provided that `at` is no more than 2 bytes into the first.
    unsafe fn half_per_block(at: *const u8, stride: usize, lanes_per_block: usize) -> Self;
    /// Lane `k` of the two vectors has the two f16 at `at + k / 2 * stride`, as f32.
    unsafe fn two_halves_per_group(at: *const u8, stride: usize) -> [Self; 2];
    /// Lane `k` is the scale of MXFP4 block `k / 2`. The least, 2^-127, is read as 0.
    unsafe fn mxfp4_scales(at: *const u8) -> Self;
    /// Lane `k` is scale `k % 4` of NVFP4 block `k / 4`, over 256: its bits are read as the top of an f16.
    unsafe fn nvfp4_scales(at: *const u8) -> Self;
    unsafe fn splat_half(bits: u16) -> Self;
    unsafe fn load_halves(at: *const u8) -> Self;
    /// Zero-extends a 16-bit integer into each lane.
    unsafe fn load_shorts(at: *const u8) -> Self;

    unsafe fn and(self, other: Self) -> Self;
    unsafe fn or(self, other: Self) -> Self;
    unsafe fn xor(self, other: Self) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn add_shorts(self, other: Self) -> Self;
    unsafe fn add_bytes(self, other: Self) -> Self;
    unsafe fn abs_bytes(self) -> Self;
    unsafe fn min_bytes(self, other: Self) -> Self;
    unsafe fn shift_left_each(self, counts: Self) -> Self;
    unsafe fn shift_right_each(self, counts: Self) -> Self;
    /// Picks bytes from the same quarter; an index with its top bit set gives zero.
    unsafe fn shuffle(self, indices: Self) -> Self;
    /// Lane `k` becomes the lane that lane `k` of `indices` names.
    unsafe fn permute(self, indices: Self) -> Self;
    /// In each quarter, the low 64 bits of both vectors; and the high 64 bits of both.
    unsafe fn interleave(self, other: Self) -> [Self; 2];
    /// In each quarter, the even lanes of both vectors; and the odd lanes of both.
    unsafe fn unzip(self, other: Self) -> [Self; 2];

    unsafe fn to_float(self) -> Self;
    unsafe fn mul_floats(self, other: Self) -> Self;
    /// `self * factor + sum`, as floats.
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self;
    /// The sum of each vector's lanes, added in the same order for all four.
    unsafe fn sum_floats(vectors: [Self; 4]) -> [f32; 4];

    /// Each lane plus the dot product of its four unsigned bytes with its four signed ones. Only with VNNI.
    unsafe fn add_dot(self, unsigned: Self, signed: Self) -> Self;
    /// The sums of neighbouring products of these unsigned bytes with signed ones, in 16 bits.
    unsafe fn byte_pairs(self, signed: Self) -> Self;
    /// The sums of neighbouring products of 16-bit integers, in 32 bits.
    unsafe fn short_pairs(self, other: Self) -> Self;
    /// Negates the bytes for which `signs` is negative. Where `signs` is 0, the result may be 0.
    unsafe fn apply_signs(self, signs: Self) -> Self;

    /// The same value, of which the compiler knows nothing. With 16 registers it would otherwise broadcast constants
    /// again in every step, and replace one shuffle by several.
    #[inline(always)]
    unsafe fn opaque(self) -> Self {
        self
    }

    /// [`Vector::shuffle`] by constant indices.
    #[inline(always)]
    unsafe fn pick(self, indices: &LaneTable, part: usize) -> Self {
        self.shuffle(Self::table(indices, part).opaque())
    }

    /// Vector `v` has bits `2v` and `2v + 1` of each byte.
    #[inline(always)]
    unsafe fn crumbs(self) -> [Self; 4] {
        four!(|v| self.shift_right(2 * v as i32).and(Self::splat_byte(3)))
    }

    #[inline(always)]
    unsafe fn table(table: &LaneTable, part: usize) -> Self {
        Self::load(table[part * Self::LANES..][..Self::LANES].as_ptr().cast())
    }

    #[inline(always)]
    unsafe fn splat_byte(byte: u8) -> Self {
        Self::splat(i32::from_ne_bytes([byte; 4])).opaque()
    }

    #[inline(always)]
    unsafe fn splat_float(value: f32) -> Self {
        Self::splat(value.to_bits().cast_signed())
    }

    /// The 32 bits at `at`, in every lane.
    #[inline(always)]
    unsafe fn word_at(at: *const u8) -> Self {
        Self::splat(at.cast::<i32>().read_unaligned())
    }

    /// The f16 at `at`, as f32 in every lane.
    #[inline(always)]
    unsafe fn half_at(at: *const u8) -> Self {
        Self::splat_half(at.cast::<u16>().read_unaligned())
    }

    #[inline(always)]
    unsafe fn shift_left(self, count: i32) -> Self {
        self.shift_left_each(Self::splat(count))
    }

    #[inline(always)]
    unsafe fn shift_right(self, count: i32) -> Self {
        self.shift_right_each(Self::splat(count))
    }
}

/// Defines methods that are each one intrinsic on two integer vectors.
macro_rules! binary_operations {
    ($($name:ident = $intrinsic:ident;)*) => {
        $(#[inline(always)]
        unsafe fn $name(self, other: Self) -> Self {
            Self($intrinsic(self.0, other.0))
        })*
    };
}
pub(super) use binary_operations;
