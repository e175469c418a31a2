// A hyper-connection's read, and the write before it, in two launches that are bound by reading `down` and `up`.
//
// A stream's RMS factor is a scalar, so it can be applied after the product with `down`: the first launch needs no
// norm, and gives partial products and sums of squares for each part of each stream. It leaves the streams as they
// were; the second launch, in which one thread owns each value, applies the write.
#include "formats.cuh"

// Floats before the products in a part's partials.
constexpr u32 SQUARES = 0, UPDATE_GAIN = 1, PRODUCTS = 2;

// Eight values of a stream, with the write that it is owed.
DEVICE void load_written(const HyperArgs &a, u32 token, u32 stream, u32 column, f32 (&values)[8]) {
    load_floats(a.streams + ((u64)token * a.stream_count + stream) * a.out.width + column, values);
    if (!a.update) return;
    f32 update[8], gain = a.update_gains[token * a.stream_count + stream];
    load_floats(a.update + (u64)token * a.out.width + column, update);
#pragma unroll
    for (u32 i = 0; i < 8; i++) values[i] = mul_add(gain, update[i], values[i]);
}

// A thread keeps eight columns of eight rows in registers for all its tokens.
// Grid: x tiles of `down` and then of `inject`, y parts of all streams, z windows of tokens.
RESIDENT_BLOCKS(hyper_down, 2)
KERNEL(hyper_down, HYPER_DOWN_THREADS, HyperArgs) {
    constexpr u32 WAVES = HYPER_DOWN_THREADS / 32, ROWS = HYPER_DOWN_ROWS;
    SHARED f32 waves[WINDOW][ROWS + 1][WAVES];
    u32 width = a.out.width, stream = block_y() / a.parts, down_tiles = a.down.rows / ROWS;
    u32 column = block_y() % a.parts * HYPER_DOWN_COLUMNS + thread_id() * 8;
    bool active = column < width;
    if (!active) column = 0;
    const Matrix &matrix = block_x() < down_tiles ? a.down : a.inject;
    u32 first_row = (block_x() < down_tiles ? block_x() : block_x() - down_tiles) * ROWS;
    u32 first_token = block_z() * WINDOW, count = min_u32(WINDOW, a.tokens - first_token);

    f32 norm[8], weights[ROWS][8];
    load_floats(a.norm + stream * width + column, norm);
    with_float_format(matrix.format, [&](auto format) {
#pragma unroll
        for (u32 r = 0; r < ROWS; r++) {
            const u8 *row = matrix.data + (u64)min_u32(first_row + r, matrix.rows - 1) * matrix.row_bytes;
            format.read(row, matrix.columns, stream * width + column, weights[r]);
        }
    });
#pragma unroll
    for (u32 i = 0; i < ROWS * 8; i++) weights[i / 8][i % 8] *= active ? norm[i % 8] : 0.0f;

#pragma unroll 1
    for (u32 t = 0; t < count; t++) {
        f32 values[8];
        load_written(a, first_token + t, stream, column, values);
        f32 sums[ROWS], squares = block_x() == 0 ? wave_sum(active ? dot8(values, values, 0) : 0.0f) : 0.0f;
#pragma unroll
        for (u32 r = 0; r < ROWS; r++) sums[r] = dot8(weights[r], values, 0);
        f32 sum = wave_sum_eight(sums);
        if (lane_id() % 4 == 0) waves[t][lane_id() / 4][wave_id()] = sum;
        if (lane_id() == 0) waves[t][ROWS][wave_id()] = squares;
    }
    barrier();

    u32 t = thread_id() / 16, r = thread_id() % 16, token = first_token + t;
    if (t >= count || r > ROWS) return;
    f32 *partials = a.partials + ((u64)token * a.stream_count * a.parts + block_y()) * a.partial_floats, sum = 0;
#pragma unroll
    for (u32 wave = 0; wave < WAVES; wave++) sum += waves[t][r][wave];
    if (r < ROWS) {
        partials[PRODUCTS + block_x() * ROWS + r] = sum;
    } else if (block_x() == 0) {
        partials[SQUARES] = sum;
        // The next launch may overwrite the gains while it still needs them.
        partials[UPDATE_GAIN] = a.update ? a.update_gains[token * a.stream_count + stream] : 0.0f;
    }
}

DEVICE const f32 *stream_partials(const HyperArgs &a, u32 token, u32 stream) {
    return a.partials + ((u64)token * a.stream_count + stream) * a.parts * a.partial_floats;
}

DEVICE f32 sum_parts(const HyperArgs &a, const f32 *partials, u32 at) {
    f32 sum = partials[at];
#pragma unroll 1
    for (u32 part = 1; part < a.parts; part++) sum += partials[part * a.partial_floats + at];
    return sum;
}

// Row `row` of `down` and `inject`, times the normalised streams, over the number of streams.
DEVICE f32 finished_product(const HyperArgs &a, u32 token, u32 row) {
    f32 sum = 0;
    if (a.parts == 1 && a.stream_count == 4) {
        // The usual shape, spelt out so that all its loads are in flight together.
#pragma unroll
        for (u32 stream = 0; stream < 4; stream++) {
            const f32 *partials = stream_partials(a, token, stream);
            sum = mul_add(rms_factor(partials[SQUARES], a.out.width, a.epsilon), partials[PRODUCTS + row], sum);
        }
        return sum * 0.25f;
    }
    for (u32 stream = 0; stream < a.stream_count; stream++) {
        const f32 *partials = stream_partials(a, token, stream);
        f32 factor = rms_factor(sum_parts(a, partials, SQUARES), a.out.width, a.epsilon);
        sum = mul_add(factor, sum_parts(a, partials, PRODUCTS + row), sum);
    }
    return sum / (f32)a.stream_count;
}

// A block makes 32 values of the output. Eight lanes share a row of `up`, for two streams at once; afterwards lane t of
// the eight finishes token t. Grid: x groups of 32 columns, y windows of tokens.
template <u32 W> DEVICE void hyper_up(const HyperArgs &a) {
    SHARED f32 low_rank[W][MAX_RANK], mixed[MAX_STREAMS][W][32];
    u32 width = a.out.width, rank = a.up.columns, lane = thread_id() % 8, slot = thread_id() % 256 / 8;
    u32 column = min_u32(block_x() * 32 + slot, width - 1);
    u32 first_token = block_y() * W, count = min_u32(W, a.tokens - first_token);
    u32 own_token = first_token + min_u32(lane, count - 1);
    for (u32 stream = thread_id() / 256 * 2; stream < a.stream_count; stream += 4)
        for (u32 s = stream; s < min_u32(stream + 2, a.stream_count); s++)
            prefetch_range(a.up.data + (u64)(s * width + column) * a.up.row_bytes, a.up.row_bytes, lane, 8);

    for (u32 r = thread_id(); r < rank + a.inject.rows; r += 512) {
#pragma unroll
        for (u32 t = 0; t < W; t++) {
            f32 value = finished_product(a, first_token + min_u32(t, count - 1), r);
            if (r < rank) low_rank[t][banked(r)] = silu(value);
            else if (block_x() == 0 && t < count)
                a.gains[(first_token + t) * a.stream_count + r - rank] = 2.0f * sigmoid(value);
        }
    }
    barrier();

    for (u32 first = thread_id() / 256 * 2; first < a.stream_count; first += 4) {
        const u8 *rows[2];
        f32 written[2], normalised[2], sums[2][W] = {};
        f32 update = a.update ? a.update[(u64)own_token * width + column] : 0.0f;
#pragma unroll
        for (u32 s = 0; s < 2; s++) {
            u32 stream = min_u32(first + s, a.stream_count - 1);
            const f32 *partials = stream_partials(a, own_token, stream);
            rows[s] = a.up.data + (u64)(stream * width + column) * a.up.row_bytes;
            f32 old = a.streams[((u64)own_token * a.stream_count + stream) * width + column];
            written[s] = mul_add(partials[UPDATE_GAIN], update, old);
            f32 factor = rms_factor(sum_parts(a, partials, SQUARES), width, a.epsilon);
            normalised[s] = written[s] * factor * a.norm[stream * width + column];
        }
        with_float_format(a.up.format, [&](auto format) {
#pragma unroll 5
            for (u32 at = lane * 8; at < rank; at += 64) {
                f32 weights[2][8], values[8];
                format.read(rows[0], rank, at, weights[0]);
                format.read(rows[1], rank, at, weights[1]);
#pragma unroll
                for (u32 t = 0; t < W; t++) {
                    if (t && t >= count) break;
                    load_floats(&low_rank[t][banked(at)], values, 32);
                    sums[0][t] = dot8(weights[0], values, sums[0][t]);
                    sums[1][t] = dot8(weights[1], values, sums[1][t]);
                }
            }
        });
#pragma unroll
        for (u32 s = 0; s < 2; s++) {
            f32 own = 0;
#pragma unroll
            for (u32 t = 0; t < W; t++) {
                if (t && t >= count) break;
                f32 sum = wave_sum<8>(sums[s][t]);
                if (t == lane) own = sum;
            }
            if (lane >= count || first + s >= a.stream_count) continue;
            mixed[first + s][lane][slot] = sigmoid(own) * normalised[s];
            if (a.update && block_x() * 32 + slot < width)
                a.streams[((u64)own_token * a.stream_count + first + s) * width + column] = written[s];
        }
    }
    barrier();

    if (wave_id() >= count) return;
    f32 sum = 0;
    for (u32 stream = 0; stream < a.stream_count; stream++) sum += mixed[stream][wave_id()][lane_id()];
    u32 out_column = block_x() * 32 + lane_id();
    write_activation(a.out, first_token + wave_id(), out_column, sum / (f32)a.stream_count, out_column < width);
}

KERNEL(hyper_up_one, 512, HyperArgs) { hyper_up<1>(a); }
KERNEL(hyper_up_window, 512, HyperArgs) { hyper_up<WINDOW>(a); }
