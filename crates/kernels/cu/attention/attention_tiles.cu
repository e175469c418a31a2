// Attention, and prefill's indexer scores, as f16 matmuls on matrix instructions.
#include "attention.cuh"
#include "gemm_float.cuh"

constexpr u32 ENTRIES = ATTENTION_ENTRIES, HEADS = ATTENTION_TILE_HEADS, STRIDE = MAX_HEAD * 2 + 16;
// A wave's share of a head, in steps of 16 values.
constexpr u32 STEPS = MAX_HEAD / 4 / 16;

struct Staged {
    u8 keys[ENTRIES][STRIDE], values[ENTRIES][STRIDE];
    // Each wave's part of the scores.
    f32 scores[4][HEADS][ENTRIES + 8];
    u16 weights[HEADS][ENTRIES + 8];
    f32 factors[HEADS];
};

// A wave stages the key or the value of eight KV entries as f16. Lane c has the address of the wave's KV entry c.
template <bool QUANTS>
DEVICE void stage_entries(u64 own_entry, u32 offset, u32 bits, u32 size, u8 (*to)[STRIDE]) {
    // Eight lanes share an entry, so a lane needs only two addresses.
    auto entry = [](u32 c) { return lane_id() / 8 + c / 4 * 4; };
    auto column = [](u32 c) { return lane_id() % 8 * 8 + c % 4 * 64; };
    auto address = [&](u32 c) {
        return (const u8 *)((u64)shuffle(own_entry >> 32, c) << 32 | shuffle((u32)own_entry, c));
    };
    u32 words[8][2];
    u16 scales[8];
    const u8 *head = nullptr;
#pragma unroll
    for (u32 c = 0; c < 8; c++) {
        if (c % 4 == 0) head = address(entry(c)) + offset;
        if (!QUANTS && column(c) < size) copy_async(&to[wave_id() * 8 + entry(c)][2 * column(c)], head + 2 * column(c));
        if (!QUANTS) continue;
        u32 at = min_u32(column(c), size - 8);
        const u8 *quants = head + at * bits / 8;
        words[c][0] = load<u32>(quants), words[c][1] = load<u32>(quants + bits / 8 * 4);
        scales[c] = load<u16>(head + scale_offset(size, bits, at));
    }
#pragma unroll
    for (u32 c = 0; QUANTS && c < 8; c++) {
        f32 values[8];
#pragma unroll
        for (u32 k = 0; k < 8; k++)
            values[k] = extract_quant(words[c][k / 4], bits, bits == 8 ? k % 4 : k) * from_half(scales[c]);
        if (column(c) < size) store(&to[wave_id() * 8 + entry(c)][2 * column(c)], pack_eight(values));
    }
}

// Flash attention, with query heads as the matmul's rows, since each token may select different KV entries. A block
// takes up to 16 query heads of one row and KV head, and walks every `splits`-th tile of 32 KV entries with an online
// softmax. Each wave has a quarter of every head. Bound by L2 bandwidth, as each row gathers its own KV entries.
// Grid: x rows from `first_row` on, y groups of query heads, z splits.
template <bool QUANTS> DEVICE void attend(const AttentionArgs &a) {
    SHARED Staged staged;
    await_previous(a.link);
    u32 row = a.indexer.first_row + block_x(), size = a.head_size, sharing = a.heads / a.kv_heads;
    u32 groups = div_ceil(sharing, HEADS), kv_head = block_y() / groups;
    u32 first_head = kv_head * sharing + block_y() % groups * HEADS;
    u32 heads = min_u32(HEADS, (kv_head + 1) * sharing - first_head), own_bytes = wave_id() * STEPS * 32;
    bool has_work = own_bytes < 2 * size;
    RowInfo info = a.rows[row];
    Entries entries = attended_entries(a, info.position);
    if (block_z() * ENTRIES >= entries.count) return;
    auto find_entry = [&](u32 first) {
        u32 entry = min_u32(first + wave_id() * 8 + lane_id() % 8, entries.count - 1);
        return (u64)entry_of(a, info.sequence, kv_head, entry_position(a.indexer, entries, row, entry));
    };
    u64 own_entry = find_entry(block_z() * ENTRIES);

    // The queries are staged in the keys' buffer. Its padding past the head's end stays zero.
#pragma unroll
    for (u32 h = wave_id(); h < HEADS; h += 4) {
        f32 query[8] = {};
        if (lane_id() * 8 < size)
            load_floats(query_head(a, row, first_head + min_u32(h, heads - 1)) + lane_id() * 8, query);
        store(&staged.keys[h][lane_id() * 16], pack_eight(query));
        store(&staged.keys[HEADS + h][lane_id() * 16], Words{});
    }
    barrier();
    Left queries[STEPS];
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) queries[step] = load_left(&staged.keys[0][own_bytes + step * 32], STRIDE);

    // For the softmax, eight threads share a head.
    u32 head = thread_id() / 8, own = thread_id() % 8 * 4;
    f32 highest = lowest_f32(), total = 0;
    Sums<f32> outputs[STEPS] = {};
#pragma unroll 1
    for (u32 first = block_z() * ENTRIES; first < entries.count; first += a.splits * ENTRIES) {
        barrier();
        stage_entries<QUANTS>(own_entry, a.key_offset, a.key_bits, size, staged.keys);
        stage_entries<QUANTS>(own_entry, a.value_offset, a.value_bits, size, staged.values);
        own_entry = find_entry(first + a.splits * ENTRIES);
        await_copies();
        barrier();

        Sums<f32> parts[2] = {};
#pragma unroll
        for (u32 iter = 0; iter < 2 * STEPS; iter++) {
            const u8 *keys = &staged.keys[iter % 2 * 16][own_bytes + iter / 2 * 32];
            if (has_work) multiply_halves(queries[iter / 2], load_right(keys, STRIDE), parts[iter % 2]);
        }
#pragma unroll
        for (u32 m = 0; m < 2; m++)
            each_pair([&](u32 i, u32 j) {
                store(&staged.scores[wave_id()][left_row(i)][m * 16 + right_row(j)],
                      Pack<f32, 2>{{parts[m].at[i][j], parts[m].at[i][j + 1]}});
            });
        barrier();

        f32 scores[4] = {}, top = highest;
#pragma unroll
        for (u32 wave = 0; wave < 4; wave++) {
            Floats part = load<Floats>(&staged.scores[wave][head][own]);
#pragma unroll
            for (u32 k = 0; k < 4; k++) scores[k] = mul_add(part.at[k], a.scale, scores[k]);
        }
        // Slots past the end repeat the last KV entry, so they do not change the maximum.
#pragma unroll
        for (u32 k = 0; k < 4; k++) top = max_f32(top, scores[k]);
#pragma unroll
        for (u32 mask = 1; mask < 8; mask *= 2) top = max_f32(top, exchange(top, mask));
        f32 factor = exp_f32(max_f32(highest - top, -100.0f));
        highest = top, total *= factor;
#pragma unroll
        for (u32 k = 0; k < 4; k++)
            total += scores[k] = first + own + k < entries.count ? exp_f32(scores[k] - top) : 0.0f;
        store(&staged.weights[head][own], pack_four(scores));
        if (own == 0) staged.factors[head] = factor;
        barrier();

        if (!has_work) continue;
#pragma unroll
        for (u32 step = 0; step < STEPS; step++)
            each_result([&](u32 i, u32 j) { outputs[step].at[i][j] *= staged.factors[left_row(i)]; });
#pragma unroll
        for (u32 m = 0; m < 2; m++) {
            Left weights = load_left((const u8 *)&staged.weights[0][m * 16], sizeof(staged.weights[0]));
#pragma unroll
            for (u32 step = 0; step < STEPS; step++)
                multiply_halves(weights, load_transposed(&staged.values[m * 16][own_bytes + step * 32], STRIDE),
                                outputs[step]);
        }
    }

    // The outputs are regrouped in the keys' buffer too, so that a wave writes whole heads.
    f32(*sums)[STRIDE / 2] = (f32(*)[STRIDE / 2])staged.keys;
    total = wave_sum<8>(total);
    barrier();
    if (own == 0) staged.factors[head] = 1.0f / total;
    if (own == 0 && head < heads && a.splits > 1)
        store(split_partials(a, row, first_head + head, block_z()) + size, Pack<f32, 2>{{highest, total}});
#pragma unroll
    for (u32 step = 0; step < STEPS; step++)
        each_result([&](u32 i, u32 j) {
            sums[left_row(i)][own_bytes / 2 + step * 16 + right_row(j)] = outputs[step].at[i][j];
        });
    barrier();
    for (u32 h = wave_id(); h < heads; h += 4) {
        if (a.splits > 1) {
            f32 *partials = split_partials(a, row, first_head + h, block_z());
            for (u32 i = lane_id() * 2; i < size; i += 64) store(partials + i, load<Pack<f32, 2>>(&sums[h][i]));
            continue;
        }
        u32 at = min_u32(lane_id() * 8, size - 8);
        f32 values[8], gates[8] = {};
        load_floats(&sums[h][at], values);
        if (a.gated) load_floats(query_head(a, row, first_head + h) + size + at, gates);
#pragma unroll
        for (u32 k = 0; k < 8; k++) values[k] *= staged.factors[h] * (a.gated ? sigmoid(gates[k]) : 1.0f);
        write_eight(a.out, row, (first_head + h) * size + at, values, lane_id() * 8 < size);
    }
}

RESIDENT_BLOCKS(attend_tiles_of_halves, 4, 4)
KERNEL(attend_tiles_of_halves, 128, AttentionArgs) { attend<false>(a); }
RESIDENT_BLOCKS(attend_tiles_of_quants, 4, 4)
KERNEL(attend_tiles_of_quants, 128, AttentionArgs) { attend<true>(a); }

// `indexer_scores` as a GEMM, for rows of one span with at most four heads. A tile multiplies 128 pooled keys by 4
// heads of 32 rows. Grid: x groups of 32 of the `rows` from `first_row` on, y tiles of pooled keys.
RESIDENT_BLOCKS(indexer_score_tiles, 2, 2)
KERNEL(indexer_score_tiles, 256, AttentionArgs) {
    SHARED Tile tile;
    await_previous(a.link);
    const IndexerArgs &indexer = a.indexer;
    u32 first = block_x() * 32, count = min_u32(32, indexer.rows - first), first_block = block_y() * TILE_ROWS;
    RowInfo info = a.rows[indexer.first_row + first];
    u32 max_blocks = (info.position + count) / indexer.block_tokens;
    if (max_blocks <= indexer.budget_blocks || first_block >= max_blocks) return;

    auto key = [&](u32 line) {
        return (const u8 *)block_key_of(a, info.sequence, min_u32(first_block + line, max_blocks - 1));
    };
    auto query = [&](u32 line) {
        u64 row = indexer.first_row + first + min_u32(line % 32, count - 1);
        u32 head = min_u32(line / 32, indexer.heads - 1);
        return (const u8 *)(indexer.query + (row * indexer.heads + head) * indexer.size);
    };
    Results results = {};
    multiply_staged(tile, Side<F32, false>(query, indexer.size), Side<F16>(key, indexer.size), 0, indexer.size,
                    indexer.heads * 32, results);

#pragma unroll
    for (u32 iter = 0; iter < 2 * LEFTS; iter++) {
        u32 m = iter / LEFTS, i = iter % LEFTS, token = wave_token(0) + left_row(i), run = first_block + wave_row(m);
        u32 blocks = (info.position + token + 1) / indexer.block_tokens;
        f32 scores[RIGHTS] = {};
#pragma unroll
        for (u32 at = 0; at < 4 * RIGHTS; at++)
            if (run + right_row(at % RIGHTS) < blocks)
                scores[at % RIGHTS] += max_f32(results[at / RIGHTS][m].at[i][at % RIGHTS], 0.0f);
        f32 block_max = row_max(scores);
        if (token >= count) continue;
#pragma unroll
        for (u32 j = 0; j < RIGHTS; j += 2)
            store(scores_of(indexer, first + token) + run + right_row(j), Pack<f32, 2>{{scores[j], scores[j + 1]}});
        if (right_row(0) == 0) block_maxes_of(indexer, first + token)[run / SCORE_RUN] = block_max;
    }
}
