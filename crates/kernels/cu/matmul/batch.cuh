// The core of a decode batch's matmuls: a wave multiplies a tile of 16 rows of weights by up to W tokens, and so
// unpacks each weight once.
//
// Lane l holds rows l / 4 and l / 4 + 8. The four lanes of a quad share a chunk of 256 columns if the weights are
// quantised, or else 32 columns. Several waves may share a tile, and then take turns along its rows. A token's
// summation order depends only on that number of waves, so its result has the same bits in any batch.
//
// That is the layout of an A operand of NVIDIA's mma, so weights reach the matrix units with no exchange between
// lanes. Other GPUs use dot products in the same layout.
#pragma once
#include "dots.cuh"

DEVICE u32 quad_lane() { return lane_id() % 4; }
DEVICE u32 tile_row(u32 r) { return lane_id() / 4 + 8 * r; }

constexpr u32 CHUNK_GROUPS = BATCH_CHUNK / 32;

// A token's quantised input for one chunk, in shared memory. The padding puts the next token in other banks.
struct TokenChunk {
    Words halves[2][CHUNK_GROUPS];
    Pack<u32, 2> scales[CHUNK_GROUPS];
    Words padding;
};
static_assert(sizeof(TokenChunk) == BATCH_TOKEN_BYTES, "the host sizes shared memory by this");

// Adds each lane's group of its two rows, times that group of each token, unless it is past the rows' end (not `real`).
// Past the last token, whatever lies in shared memory may give sums that nobody reads.
template <class F, u32 W>
DEVICE void add_group(const Group (&weights)[2], const TokenChunk *input, u32 tokens, u32 group, bool real,
                      f32 (&sums)[W][2]) {
#ifdef HAS_BYTE_MMA
    constexpr u32 PARTS = F::TWO_SCALES ? 2 : 1;
    // An mma sums over a quad's lanes, but their groups have different scales. So B is block-diagonal: columns 2q and
    // 2q + 1 hold two tokens' quants for lane q of each quad, and zeros for the other three. Those are also the columns
    // whose results that lane gets.
#pragma unroll
    for (u32 t = 0; t < W; t += 2) {
        // The branch also keeps the compiler from holding all eight tokens in registers.
        if (W > 4 && t && t >= tokens) break;
        TokenScale<F> own[2] = {{input[t].scales[group]}, {input[t + 1].scales[group]}};
        const TokenChunk &column = input[t + lane_id() / 4 % 2];
        Words quants[2] = {};
        if (lane_id() / 8 == quad_lane()) quants[0] = column.halves[0][group], quants[1] = column.halves[1][group];
#pragma unroll
        for (u32 part = 0; part < PARTS; part++) {
            i32 dots[4];
#pragma unroll
            for (u32 i = 0; i < 4; i++) dots[i] = own[i % 2].start(part);
#pragma unroll
            for (u32 i = part * 4; i < part * 4 + 8 / PARTS; i += 2) {
                const u32 *upper = weights[0].quants + i, *lower = weights[1].quants + i, *x = quants[i / 4].at + i % 4;
                mma_bytes({upper[0], lower[0], upper[1], lower[1]}, x[0], x[1], dots);
            }
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                f32 &total = sums[t + i % 2][i / 2];
                if (real) total = own[i % 2].added(weights[i / 2], part, dots[i], total);
            }
        }
    }
#else
#pragma unroll
    for (u32 t = 0; t < W; t++) {
        if (!real || (t && t >= tokens)) break;
        TokenScale<F> own = {input[t].scales[group]};
        Words quants[2] = {input[t].halves[0][group], input[t].halves[1][group]};
#pragma unroll
        for (u32 r = 0; r < 2; r++) sums[t][r] = add_dot(weights[r], quants, own, sums[t][r]);
    }
#endif
}

// Q2_0 takes half the instructions to unpack if its input is reordered instead: one mask leaves every fourth weight at
// the top of a byte, where flipping a bit makes it -64 times its value. So each 16 values of that input are transposed
// as a 4 by 4 matrix.
struct Q2_0Transposed : BlockFormat<false, false, 0> {
    static constexpr bool TRANSPOSED = true;
    static DEVICE void unpack(const u8 *row, u32, u32 g, Group &group) {
        const u8 *block = row + g / 2 * 18;
        u32 skew = (u32)(u64)block & 2;
        const u32 *raw = (const u32 *)(block - skew);
        group.scale[0] = from_half((u16)(raw[0] >> skew * 8)) * (-1.0f / 64);
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            u32 at = g % 2 * 2 + i / 4;
            u32 word = pick_bytes(raw[at] ^ 0x55555555, raw[at + 1] ^ 0x55555555, 0x5432 + 0x1111 * skew);
            group.quants[i] = word << (6 - i % 4 * 2) & 192 * ONES;
        }
    }
};

DEVICE u32 transposed_column(u32 column) { return (column & ~15u) | column % 4 * 4 | column / 4 % 4; }

template <class F> DEVICE auto batch_reader(F format) { return decode_reader(format); }
DEVICE Q2_0Transposed batch_reader(Q2_0) { return {}; }

// One wave copies `count` groups of a token, from `first` on, to every W-th of `chunks`, in the order that the reader
// F needs. They are there after `await_copies`.
template <u32 W, class F>
DEVICE void stage_token(F, const Activations &input, u32 token, u32 first, u32 count, TokenChunk *chunks) {
    constexpr u32 BATCH = 3, STEP = 32 / CHUNK_GROUPS * W;
    u32 groups = input.width / 32, own = lane_id() % CHUNK_GROUPS;
    const Words *quants = (const Words *)input.quants + (2 * token * groups + first + lane_id());
    const Pack<u32, 2> *scales = (const Pack<u32, 2> *)input.scales + (token * groups + first + lane_id());
    chunks += lane_id() / CHUNK_GROUPS * W;
    TokenChunk *to = chunks;
#pragma unroll 1
    for (i32 left = count - lane_id(); left > 0; left -= BATCH * 32) {
        Copy<Words, Reuse::Nearby> halves[BATCH][2];
        Copy<Pack<u32, 2>, Reuse::Nearby> own_scales[BATCH];
        auto each_copy = [&](auto visit) {
#pragma unroll
            for (i32 i = 0; i < (i32)BATCH; i++) {
                visit(halves[i][0], &to[i * STEP].halves[0][own], quants + i * 32, i * 32 < left);
                visit(halves[i][1], &to[i * STEP].halves[1][own], quants + groups + i * 32, i * 32 < left);
                visit(own_scales[i], &to[i * STEP].scales[own], scales + i * 32, i * 32 < left);
            }
        };
        each_copy([](auto &copy, auto to, auto from, bool real) { copy.start(to, from, real); });
        each_copy([](auto &copy, auto to, auto, bool real) { copy.finish(to, real); });
        quants += BATCH * 32, scales += BATCH * 32, to += BATCH * STEP;
    }
    if (!F::TRANSPOSED) return;
    await_copies();
#pragma unroll 1
    for (u32 group = lane_id(); group < count; group += 32, chunks += STEP) {
#pragma unroll
        for (auto &half : chunks->halves) half[own] = transposed_bytes(half[own]);
    }
}

// Adds a chunk, of which `groups` or more are real, to each lane's sums by token and row. `unpack(r, group, out)` gives
// a group of the chunk. Where two groups share bytes a lane takes both, so the compiler loads those once. Otherwise a
// quad takes half a chunk at a time, and can skip the half that a row lacks.
template <class F, u32 W, class Unpack>
DEVICE void add_chunk(F, Unpack unpack, const TokenChunk *input, u32 tokens, u32 groups, f32 (&sums)[W][2]) {
#pragma unroll
    for (u32 i = 0; i < 2; i++) {
        constexpr bool SHARE = F::SUPER_BLOCKS || F::TRANSPOSED;
        if (!SHARE && i && groups <= CHUNK_GROUPS / 2) break;
        u32 group = SHARE ? quad_lane() << 1 | i : i << 2 | quad_lane();
        Group weights[2];
        unpack(0, group, weights[0]);
        unpack(1, group, weights[1]);
        add_group<F>(weights, input, tokens, group, F::SUPER_BLOCKS || group < groups, sums);
    }
}

// Sums over each quad, and calls `visit(token, row, sum)` in one lane for each of the wave's results.
template <u32 W, class Visit> DEVICE void each_quad_sum(const f32 (&sums)[W][2], u32 tokens, Visit visit) {
    bool odd = lane_id() & 1, upper = lane_id() & 2;
#pragma unroll
    for (u32 t = 0; t < W; t += 2) {
        if (t && t >= tokens) break;
        f32 own[2];
#pragma unroll
        for (u32 i = 0; i < 2; i++)
            own[i] = (odd ? sums[t + i][1] : sums[t + i][0]) + exchange(odd ? sums[t + i][0] : sums[t + i][1], 1);
        f32 sum = (upper ? own[1] : own[0]) + exchange(upper ? own[0] : own[1], 2);
        if (t + upper < tokens) visit(t + upper, tile_row(odd), sum);
    }
}

// Eight values of a token, in the form that FloatTile::encode gives.
struct Encoded {
    Words fours[2];
};

#ifndef HAS_BF16_MMA
constexpr bool FLOATS_ON_MMA = false;

// The sums of a tile of float weights, on multiply-adds.
template <class F, u32 W> struct FloatTile {
    f32 sums[W][2] = {};

    static DEVICE Words encode(const Floats &x) {
        return {{as_u32(x.at[0]), as_u32(x.at[1]), as_u32(x.at[2]), as_u32(x.at[3])}};
    }

    // Adds eight columns a lane to each of N tiles. `input(t)` gives token t's values in those columns.
    template <u32 N, class Input>
    static DEVICE void add(FloatTile (&tiles)[N], const typename F::Raw (&raw)[2 * N], u32 tokens, Input input) {
        f32 weights[2 * N][8];
#pragma unroll
        for (u32 r = 0; r < 2 * N; r++) F::unpack(raw[r], weights[r]);
#pragma unroll
        for (u32 t = 0; t < W; t++) {
            if (t && t >= tokens) break;
            Encoded own = input(t);
            f32 values[8];
#pragma unroll
            for (u32 i = 0; i < 8; i++) values[i] = as_f32(own.fours[i / 4].at[i % 4]);
#pragma unroll
            for (u32 r = 0; r < 2 * N; r++)
                tiles[r / 2].sums[t][r % 2] = dot8(weights[r], values, tiles[r / 2].sums[t][r % 2]);
        }
    }

    template <class Visit> DEVICE void each_sum(u32 tokens, Visit visit) const { each_quad_sum(sums, tokens, visit); }
};
#else
constexpr bool FLOATS_ON_MMA = true;

// The same on the matrix units. A value is split into two BF16 parts, which keep 16 bits of it between them; BF16
// weights need no second, nor do the quants of Q8_0, whose scale is applied to a quad's sums. A column of B holds one
// part of one token. For up to four tokens, one mma has both parts.
template <class F, u32 W> struct FloatTile {
    static constexpr u32 SETS = W > 4 ? 2 : 1;
    // Of columns 2q and 2q + 1 in lane q of a quad, for each of its rows.
    f32 sums[SETS][4] = {};

    static DEVICE Words encode(const Floats &x) {
        Words split;
#pragma unroll
        for (u32 i = 0; i < 2; i++) {
            auto rest = [](f32 value) { return as_u32(value - as_f32(as_u32(value) & 0xffff0000)); };
            split.at[i] = pick_bytes(as_u32(x.at[2 * i]), as_u32(x.at[2 * i + 1]), 0x7632);
            split.at[i + 2] = pick_bytes(rest(x.at[2 * i]), rest(x.at[2 * i + 1]), 0x7632);
        }
        return split;
    }

    static DEVICE Encoded encode_weights(const typename F::Raw &raw) {
        if constexpr (F::IS_BF16) {
            return {{{{raw.at[0], raw.at[1]}}, {{raw.at[2], raw.at[3]}}}};
        } else if constexpr (F::IS_Q8_0) {
            // A biased byte at the bottom of 2^23 is a float.
            auto quant = [&](u32 i) {
                u32 bits = pick_bytes(raw.quants.at[i / 4] ^ 128 * ONES, 0x4b000000, 0x7440 + i % 4);
                return as_u32(as_f32(bits) - 8388736.0f);
            };
            auto pair = [&](u32 i) { return pick_bytes(quant(2 * i), quant(2 * i + 1), 0x7632); };
            return {{{{pair(0), pair(1)}}, {{pair(2), pair(3)}}}};
        } else {
            f32 x[8];
            F::unpack(raw, x);
            return {{encode({{x[0], x[1], x[2], x[3]}}), encode({{x[4], x[5], x[6], x[7]}})}};
        }
    }

    template <u32 N, class Input>
    static DEVICE void add(FloatTile (&tiles)[N], const typename F::Raw (&raw)[2 * N], u32 tokens, Input input) {
        Encoded own = input(min_u32(lane_id() / 4 % (4 * SETS), tokens - 1));
        FloatTile unscaled[N];
#pragma unroll
        for (u32 at = 0; at < 2 * N; at++) {
            u32 n = at % N, four = at / N;
            Words upper = encode_weights(raw[2 * n]).fours[four], lower = encode_weights(raw[2 * n + 1]).fours[four];
#pragma unroll
            for (u32 term = 0; term < (F::IS_BF16 || F::IS_Q8_0 ? SETS : 2 * SETS); term++) {
                u32 w = term / SETS * 2, set = term % SETS, *x = own.fours[four].at;
                bool second = SETS == 2 ? set : lane_id() >= 16;
                mma_bf16({upper.at[w], lower.at[w], upper.at[w + 1], lower.at[w + 1]}, second ? x[2] : x[0],
                         second ? x[3] : x[1], (F::IS_Q8_0 ? unscaled : tiles)[n].sums[set]);
            }
        }
        if constexpr (F::IS_Q8_0) {
#pragma unroll
            for (u32 at = 0; at < N * SETS * 4; at++) {
                u32 n = at / 4 / SETS, set = at / 4 % SETS, i = at % 4;
                f32 &sum = tiles[n].sums[set][i];
                sum = mul_add(unscaled[n].sums[set][i], from_half(raw[2 * n + i / 2].scale), sum);
            }
        }
    }

    template <class Visit> DEVICE void each_sum(u32 tokens, Visit visit) const {
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            f32 sum = sums[0][i] + (SETS == 2 ? sums[SETS - 1][i] : exchange(sums[0][i], 2));
            if (2 * quad_lane() + i % 2 < tokens) visit(2 * quad_lane() + i % 2, tile_row(i / 2), sum);
        }
    }
};
#endif

// A lane's eight weights from `column` on, or zeros past the end of the `count` columns that start at `first`.
template <class F> DEVICE typename F::Raw fetch_or_zeros(const u8 *row, u32 columns, u32 first, u32 column, u32 count) {
    typename F::Raw raw = {};
    if constexpr (F::HALVES || F::IS_BF16) {
        if (column < count) raw = load_once<Words>(row + 2 * (first + column));
    } else {
        if (column < count) raw = F::fetch(row, columns, first + column);
    }
    return raw;
}

// Multiplies a tile of float weights, as wave number `wave` of its `waves`. `input(token, column)` gives four values,
// and `visit` is as in `each_quad_sum`.
template <u32 W, u32 MAX_STEPS, class F, class Input, class Visit>
DEVICE void multiply_floats(F, const u8 *const (&rows)[2], u32 columns, u32 wave, u32 waves, Input input, u32 tokens,
                            Visit visit) {
    typedef FloatTile<F, W> Tile;
    constexpr u32 STEPS = sizeof(typename F::Raw) > 16 ? (MAX_STEPS + 1) / 2 : MAX_STEPS;
    Tile own[1];
#pragma unroll 1
    for (u32 first = wave * STEPS * 32; first < columns; first += waves * STEPS * 32) {
        auto column = [&](u32 step) { return first + step * 32 + quad_lane() * 8; };
        typename F::Raw raw[STEPS][2];
#pragma unroll
        for (u32 i = 0; i < 2 * STEPS; i++)
            raw[i / 2][i % 2] = fetch_or_zeros<F>(rows[i % 2], columns, 0, column(i / 2), columns);
#pragma unroll
        for (u32 step = 0; step < STEPS; step++) {
            u32 at = min_u32(column(step), columns - 8);
            Tile::add(own, raw[step], tokens,
                      [&](u32 t) { return Encoded{{Tile::encode(input(t, at)), Tile::encode(input(t, at + 4))}}; });
        }
    }
    own[0].each_sum(tokens, visit);
}
