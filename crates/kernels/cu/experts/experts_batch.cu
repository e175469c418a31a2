// The experts of a decode batch, in two launches: gate x and up x, then down (silu(gate x) * up x).
//
// A block takes some rows of one matrix of one expert. It copies them to shared memory in whole lines, which also suits
// an expert that is read over PCIe, and then multiplies them by the expert's tokens, two at a time (batch.cuh): most
// experts have only one or two. Bound by reading the weights or, for the codebook formats, by unpacking them.
// Grid: x a routed expert's blocks, y its job. The shared expert's blocks fill the first `shared_jobs` values of y.
#include "batch.cuh"
#include "expert_jobs.cuh"

// The block starts to copy `count` aligned pieces to shared memory.
template <Reuse REUSE> DEVICE void stage_pieces(Words *to, const Words *from, u32 count) {
    constexpr u32 BATCH = REUSE == Reuse::Never ? 12 : 4;
    to += thread_id(), from += thread_id();
#pragma unroll 1
    for (i32 left = count - thread_id(); left > 0; left -= BATCH * EXPERT_THREADS) {
        Copy<Words, REUSE> copies[BATCH];
#pragma unroll
        for (u32 i = 0; i < BATCH; i++)
            copies[i].start(to + i * EXPERT_THREADS, from + i * EXPERT_THREADS, (i32)(i * EXPERT_THREADS) < left);
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) copies[i].finish(to + i * EXPERT_THREADS, (i32)(i * EXPERT_THREADS) < left);
        to += BATCH * EXPERT_THREADS, from += BATCH * EXPERT_THREADS;
    }
}

DEVICE Floats activated(const ExpertArgs &a, u32 use, u32 column) {
    const f32 *own = a.hidden + (2 * use * a.hidden_width + column);
    Floats gate = load<Floats>(own), up = load<Floats>(own + a.hidden_width);
#pragma unroll
    for (u32 i = 0; i < 4; i++) up.at[i] = expert_activation(gate.at[i], up.at[i]);
    return up;
}

// Quantises a use's hidden values to every second of `chunks`. Four lanes take a group.
DEVICE void quantise_hidden(const ExpertArgs &a, u32 use, u32 columns, TokenChunk *chunks) {
#pragma unroll 1
    for (u32 column = thread_id() * 8; column - lane_id() * 8 < columns; column += EXPERT_THREADS * 8) {
        u32 at = min_u32(column, columns - 8);
        Floats halves[2] = {activated(a, use, at), activated(a, use, at + 4)};
        f32 values[8];
#pragma unroll
        for (u32 i = 0; i < 8; i++) values[i] = halves[i / 4].at[i % 4];
        TokenChunk &to = chunks[at / BATCH_CHUNK * 2];
        write_eight_quants({nullptr, (i8 *)to.halves, (GroupScale *)to.scales, BATCH_CHUNK}, 0, at % BATCH_CHUNK,
                           values, column < columns);
    }
}

// A block's rows of one matrix of a job's expert.
struct BlockRows {
    const ExpertMatmul &matmul;
    u32 which;
    const u8 *weights;
    u32 first, count;
    // Whether the results go to a reader that takes them transposed.
    bool transposed;
    // The factor on gate's or up's results.
    f32 scale;
};

// Up to two of a job's uses, 16 bits each: with a register for each, the code for sm_86 spills.
struct Pass {
    u32 uses, tokens;
    DEVICE u32 use(u32 t) const { return uses >> 16 * t & 0xffff; }
};

// Multiplies the tile that starts at the block's row `tile`, as wave number `wave` of its `waves`. `keep` is as in
// `each_quad_sum`.
template <bool IS_DOWN, class F, class Keep>
DEVICE void multiply_tile(F reader, const ExpertArgs &a, const BlockRows &rows, const Pass &pass, u32 tile, u32 wave,
                          u32 waves, Keep keep) {
    u32 columns = rows.matmul.weights.columns;
    auto offset = [&](u32 r) { return min_u32(tile + tile_row(r), rows.count - 1) * rows.matmul.weights.row_bytes; };
    if constexpr (F::FLOAT) {
        auto values = [&](u32 t, u32 column) {
            if (IS_DOWN) return activated(a, pass.use(t), column);
            return load<Floats>(a.input.values + (token_of_use(a, pass.use(t)) * a.input.width + column));
        };
        multiply_floats<2, 1>(reader, {rows.weights + offset(0), rows.weights + offset(1)}, columns, wave, waves,
                              values, pass.tokens, keep);
    } else {
        u32 skew = (u32)(u64)rows.weights & 15, starts[2] = {skew + offset(0), skew + offset(1)};
        f32 sums[2][2] = {};
#pragma unroll 1
        for (u32 chunk = wave; chunk * BATCH_CHUNK < columns; chunk += waves) {
            auto unpack = [&](u32 r, u32 group, Group &out) {
                const u8 *row = sized_shared() + starts[r], *codebook = sized_shared() + a.codebook_offset;
                u32 index = chunk * CHUNK_GROUPS | group;
                if constexpr (F::CODEBOOK) F::unpack(row, columns, index, out, (decltype(+F::codebook()))codebook);
                else F::unpack(row, columns, index, out);
            };
            auto input = (const TokenChunk *)(sized_shared() + a.second_offset) + 2 * chunk;
            add_chunk(reader, unpack, input, pass.tokens, columns / 32 - chunk * CHUNK_GROUPS, sums);
        }
        each_quad_sum(sums, pass.tokens, keep);
    }
}

// Quantised rows must be on their way to shared memory.
template <bool IS_DOWN, class F>
DEVICE void multiply_job(F reader, const ExpertArgs &a, BlockJob job, const BlockRows &rows) {
    const Matrix &matrix = rows.matmul.weights;
    u32 shift = rows.matmul.shift, wave = wave_id() & ((1 << shift) - 1);
    u32 first_tile = (wave_id() >> shift) * BATCH_TILE_ROWS;
    f32 *partials = (f32 *)(sized_shared() + a.sums_offset) + wave_id() * 32;
    if constexpr (!F::FLOAT) {
        // Scattered lookups are faster in shared memory than in the cache.
        if constexpr (F::CODEBOOK)
            stage_pieces<Reuse::Nearby>((Words *)(sized_shared() + a.codebook_offset), (const Words *)F::codebook(),
                                        sizeof(F::codebook()) / 16);
    }
#pragma unroll 1
    for (u32 first = 0; first < job.count; first += 2, job.fetched = false) {
        u32 tokens = min_u32(2, job.count - first);
        Pass pass = {shuffle(job.own_use, first) | shuffle(job.own_use, first + tokens - 1) << 16, tokens};
        if constexpr (!F::FLOAT) {
            TokenChunk *input = (TokenChunk *)(sized_shared() + a.second_offset);
#pragma unroll 1
            for (u32 t = 0; IS_DOWN && t < tokens; t++) quantise_hidden(a, pass.use(t), matrix.columns, input + t);
            if (!IS_DOWN && wave_id() < tokens)
                stage_token<2>(reader, a.input, token_of_use(a, pass.use(wave_id())), 0, matrix.columns / 32,
                               input + wave_id());
        }
        await_expert(a, job);

        auto write = [&](u32 t, u32 row, f32 sum) {
            u32 column = rows.transposed ? transposed_column(rows.first + row) : rows.first + row;
            u32 start = IS_DOWN ? pass.use(t) * matrix.rows : (2 * pass.use(t) + rows.which) * a.hidden_width;
            if (row < rows.count) (IS_DOWN ? a.outputs : a.hidden)[start + column] = IS_DOWN ? sum : sum * rows.scale;
        };
#pragma unroll 1
        for (u32 tile = first_tile; tile < rows.count; tile += EXPERT_THREADS / 32 * BATCH_TILE_ROWS)
            multiply_tile<IS_DOWN>(reader, a, rows, pass, tile, wave, 1 << shift, [&](u32 t, u32 row, f32 sum) {
                if (shift) partials[t * BATCH_TILE_ROWS + row] = sum;
                else write(t, tile + row, sum);
            });
        if (!shift && first + 2 >= job.count) return;
        barrier();

        // Waves that share a tile have no other. The first of them adds up their sums.
        if (!shift || wave || lane_id() / BATCH_TILE_ROWS >= tokens) continue;
        f32 sum = partials[lane_id()] + partials[lane_id() + 32];
        if (shift > 1) sum += partials[lane_id() + 64] + partials[lane_id() + 96];
        write(lane_id() / BATCH_TILE_ROWS, first_tile + lane_id() % BATCH_TILE_ROWS, sum);
    }
}

template <bool IS_DOWN> DEVICE void multiply_experts(const ExpertArgs &a) {
    u32 block = is_shared(a) ? block_y() * grid_x() + block_x() : block_x(), gate_blocks = job_matmul(a, GATE).blocks;
    u32 which = IS_DOWN ? DOWN : block < gate_blocks ? GATE : UP;
    if (which == UP) block -= gate_blocks;
    const ExpertMatmul &matmul = job_matmul(a, which);
    const Matrix &matrix = matmul.weights;

    // The jobs come from the launch before gate and up. All other weights can start loading while the last launch runs.
    bool early = IS_DOWN || is_shared(a);
    if (!early) await_previous(a.link);
    BlockJob job = block_job(a, IS_DOWN);
    if (job.count == 0 || block >= matmul.blocks) return early ? await_previous(a.link) : void();
    u32 first = block * matmul.block_rows;
    BlockRows rows = {matmul, which, job.weights + (u64)matrix.data + (u64)first * matrix.row_bytes, first,
                      min_u32(matmul.block_rows, matrix.rows - first),
                      !IS_DOWN && job_matmul(a, DOWN).weights.format == FORMAT_Q2_0, 1.0f};
    if (u32 skew = (u32)(u64)rows.weights & 15; !is_float(matrix.format))
        stage_pieces<Reuse::Never>((Words *)sized_shared(), (const Words *)(rows.weights - skew),
                                   div_ceil(skew + rows.count * matrix.row_bytes, 16));
    if (early) await_previous(a.link);
    if (!IS_DOWN) {
        Pack<f32, 2> scales = expert_scales(a.scales, shuffle(job.own_use, 0));
        rows.scale = which == GATE ? scales.at[0] : scales.at[1];
    }
    with_format<false>(matrix.format, [&](auto format) { multiply_job<IS_DOWN>(batch_reader(format), a, job, rows); });
}

RESIDENT_BLOCKS(expert_gate_up_batch, 5, 4)
KERNEL(expert_gate_up_batch, EXPERT_THREADS, ExpertArgs) { multiply_experts<false>(a); }
// With five blocks, the code for sm_80 to sm_89 would spill. Gaming GPUs have shared memory for four.
RESIDENT_BLOCKS(expert_down_batch, (__CUDA_ARCH__ / 100 == 8 ? 4 : 5), 4)
KERNEL(expert_down_batch, EXPERT_THREADS, ExpertArgs) { multiply_experts<true>(a); }
