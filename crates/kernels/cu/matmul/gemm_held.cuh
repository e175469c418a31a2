// The arithmetic of the quantised GEMM. A wave holds one run of 32 rows of weights in registers, as signed bytes, and
// multiplies it by 16 tokens at a time. The input has one scale for the whole run, so a result takes one multiply-add
// for each scale of the weights, and one more.
#pragma once
#include "formats.cuh"
#include "fragments.cuh"

constexpr u32 RUN_GROUPS = RUN_VALUES / 32;
// A run in shared memory: its bytes, then 16 of scales, which also put eight runs in different banks.
constexpr u32 RUN_BYTES = RUN_VALUES + sizeof(RunScale);

// Line l is left row l % 16 of fragment l / 16. A wave's rows are dealt to the lines so that a lane's results are of
// OWN_ROWS adjacent rows, which it writes at once.
constexpr u32 OWN_ROWS = 2 * LEFTS;
DEVICE u32 row_of_line(u32 line) { return line % (32 / OWN_ROWS) * OWN_ROWS + line / (32 / OWN_ROWS); }
DEVICE u32 line_of_row(u32 row) { return row % OWN_ROWS * (32 / OWN_ROWS) + row / OWN_ROWS; }

// An integer accumulator that starts from these bits equals MAGIC + its sum when read as a float, so one multiply-add
// converts, scales and adds it. It runs on through the groups, and each partial sum is weighed by its group's scale
// less the next one's (summation by parts). Removing MAGIC rounds by about one unit, far less than the input's quants.
constexpr i32 MAGIC_BITS = 0x4b400000;
constexpr f32 MAGIC = 12582912.0f;

// Where fragments take many registers, a wave holds only some of a run's groups at a time.
constexpr u32 HELD = HELD_PAIRS;
typedef Pack<f32, HELD> HeldScales;

// `SHARING` groups have one scale, and so one multiply-add.
template <Scaling OWN, u32 SHARING> struct Held {
    static constexpr bool BY_HALVES = OWN >= Scaling::TwoScales, HAS_SECONDS = OWN == Scaling::WithOffset || BY_HALVES;
    static constexpr u32 TOGETHER = SHARING < HELD ? SHARING : HELD;
    Left lefts[HELD][2];
    // For each of a lane's rows and each group: what its partial sum is weighed by, or those of its halves.
    HeldScales firsts[OWN_ROWS], seconds[OWN_ROWS];
    Thin<HELD> offsets[2];
    f32 starts[OWN_ROWS];

    DEVICE void load_lefts(u32 at, const u8 *lines, u32 stride) {
#pragma unroll
        for (u32 m = 0; m < 2; m++) lefts[at][m] = load_left(lines + m * 16 * stride, stride);
    }

    DEVICE void load_scales(const u8 *first, u32 first_stride, const u8 *second, u32 second_stride) {
#pragma unroll
        for (u32 row = 0; row < OWN_ROWS; row++) {
            u32 line = row / LEFTS * 16 + left_row(row % LEFTS);
            firsts[row] = load<HeldScales>(first + line * first_stride);
            if (BY_HALVES) seconds[row] = load<HeldScales>(second + line * second_stride);
            starts[row] = -MAGIC * firsts[row].at[0];
#pragma unroll
            for (u32 at = 0; at < HELD; at += TOGETHER) {
                f32 &last = (BY_HALVES ? seconds : firsts)[row].at[at];
                if (BY_HALVES) firsts[row].at[at] -= last;
                if (at + TOGETHER < HELD) last -= firsts[row].at[at + TOGETHER];
            }
        }
#pragma unroll
        for (u32 m = 0; m < 2; m++)
            if (OWN == Scaling::WithOffset) offsets[m].read(second + m * 16 * second_stride, second_stride);
    }

    // `runs` are those of 16 tokens, and the held groups are their numbers `group` on.
    DEVICE void multiply(const u8 *runs, u32 group, Sums<f32> (&results)[2]) const {
        Sums<f32> totals[2] = {};
        Sums<i32> sums[2] = {};
        auto end = [&](u32 m, const HeldScales (&scales)[OWN_ROWS], u32 at) {
            each_result([&](u32 i, u32 j) {
                f32 &total = totals[m].at[i][j];
                total = mul_add(as_f32(sums[m].at[i][j]), scales[m * LEFTS + i].at[at], total);
            });
            finish_multiply(totals[m]);
        };
#pragma unroll
        for (u32 m = 0; m < 2; m++)
            each_result([&](u32 i, u32 j) {
                sums[m].at[i][j] = MAGIC_BITS;
                totals[m].at[i][j] = starts[m * LEFTS + i];
            });
#pragma unroll
        for (u32 at = 0; at < HELD; at++) {
            Right right = load_right(runs + (group + at) * 32, RUN_BYTES);
            if (at && TOGETHER == 1) keep_order();
#pragma unroll
            for (u32 m = 0; m < 2; m++) {
                if (BY_HALVES) {
                    add_half_bytes(lefts[at][m], right, 0, sums[m]), end(m, firsts, at);
                    add_half_bytes(lefts[at][m], right, 1, sums[m]), end(m, seconds, at);
                } else {
                    add_bytes(lefts[at][m], right, sums[m]);
                    if ((at + 1) % TOGETHER == 0) end(m, firsts, at + 1 - TOGETHER);
                }
            }
        }
        const RunScale *scales = (const RunScale *)(runs + RUN_VALUES);
#pragma unroll
        for (u32 m = 0; m < 2; m++) {
            if (OWN == Scaling::WithOffset) offsets[m].multiply((const u8 *)&scales->sums[group], RUN_BYTES, totals[m]);
            each_result([&](u32 i, u32 j) {
                f32 scale = load<f32>((const u8 *)&scales->scale + right_row(j) * RUN_BYTES);
                results[m].at[i][j] = mul_add(totals[m].at[i][j], scale, results[m].at[i][j]);
            });
        }
        finish_multiply(results[0]), finish_multiply(results[1]);
    }
};
