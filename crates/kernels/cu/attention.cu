// Attention over f16 keys and values: all earlier tokens, or the blocks that the indexer selected.
#include "pages.cuh"

// One wave normalises (if there is a weight) and rotates the head that it has put in shared memory.
template <class Write>
DEVICE void norm_and_rotate(const AttentionArgs &a, f32 *head, u32 size, const f32 *weight, const f32 *rotation,
                            Write write) {
    if (weight) {
        f32 squares = 0;
        for (u32 i = lane_id(); i < size; i += 32) squares = mul_add(head[i], head[i], squares);
        f32 factor = rms_factor(wave_sum(squares), size, a.epsilon);
#pragma unroll 8
        for (u32 i = lane_id(); i < size; i += 32) head[i] *= factor * weight[i];
    }
    wave_barrier();
    u32 half = a.rotated / 2;
    for (u32 i = lane_id(); i < size; i += 32) {
        f32 value = head[i];
        if (i < a.rotated) {
            bool second = a.adjacent_pairs ? i & 1 : i >= half;
            u32 frequency = a.adjacent_pairs ? i / 2 : i - second * half;
            f32 partner = head[a.adjacent_pairs ? i ^ 1 : second ? i - half : i + half];
            value = mul_add(second ? partner : -partner, rotation[half + frequency], value * rotation[frequency]);
        }
        write(i, value);
    }
}

DEVICE void stage_head(f32 *head, const f32 *from, u32 size) {
#pragma unroll 8
    for (u32 i = lane_id(); i < size; i += 32) head[i] = from[i];
}

DEVICE f32 *query_head(const AttentionArgs &a, u32 row, u32 head) {
    return a.query + ((u64)row * a.heads + head) * (a.head_size << a.gated);
}

// A wave for each head: queries are rotated in place; keys, values and a completed block's pooled key are stored.
// Grid: x fours of heads (query, key, value, indexer query, pooled key), y rows.
KERNEL(attention_prepare, 128, AttentionArgs) {
    SHARED f32 heads[4][MAX_HEAD];
    const IndexerArgs &indexer = a.indexer;
    u32 task = block_x() * 4 + wave_id(), row = block_y(), size = a.head_size;
    RowInfo info = a.rows[row];
    const f32 *rotation = a.rotation + (u64)row * a.rotated;
    f32 *head = heads[wave_id()];
    if (task < a.heads) {
        f32 *query = query_head(a, row, task);
        stage_head(head, query, size);
        norm_and_rotate(a, head, size, a.query_norm, rotation, [&](u32 i, f32 value) { query[i] = value; });
    } else if ((task -= a.heads) < a.kv_heads) {
        u16 *key = (u16 *)(cell_of(a, info.sequence, task, info.position) + a.key_offset);
        stage_head(head, a.key + ((u64)row * a.kv_heads + task) * size, size);
        norm_and_rotate(a, head, size, a.key_norm, rotation, [&](u32 i, f32 value) { key[i] = to_half(value); });
    } else if ((task -= a.kv_heads) < a.kv_heads) {
        u16 *value = (u16 *)(cell_of(a, info.sequence, task, info.position) + a.value_offset);
        stage_head(head, a.value + ((u64)row * a.kv_heads + task) * size, size);
        for (u32 i = lane_id(); i < size; i += 32) value[i] = to_half(head[i]);
    } else if ((task -= a.kv_heads) < indexer.heads) {
        f32 *query = indexer.query + ((u64)row * indexer.heads + task) * indexer.size;
        stage_head(head, query, indexer.size);
        norm_and_rotate(a, head, indexer.size, indexer.query_norm, rotation,
                        [&](u32 i, f32 value) { query[i] = value; });
    } else if (task == indexer.heads && indexer.block_tokens && (info.position + 1) % indexer.block_tokens == 0) {
        for (u32 i = lane_id(); i < indexer.size; i += 32) {
            f32 sum = 0;
#pragma unroll 4
            for (u32 back = 0; back < indexer.block_tokens; back++)
                sum += earlier(indexer.key, indexer.history, info, row, back, indexer.size, i);
            head[i] = sum / (f32)indexer.block_tokens;
        }
        u16 *key = block_key_of(a, info.sequence, info.position / indexer.block_tokens);
        norm_and_rotate(a, head, indexer.size, indexer.key_norm, indexer.block_rotation + (u64)row * a.rotated,
                        [&](u32 i, f32 value) { key[i] = to_half(value); });
    }
}

// The tokens that a row attends to: `chosen` from selected blocks, then a run up to its own position.
struct Cells {
    u32 chosen;
    u32 run_start;
    u32 count;
};

DEVICE Cells attended_cells(const IndexerArgs &indexer, u32 position) {
    u32 blocks = indexer.block_tokens ? (position + 1) / indexer.block_tokens : 0;
    if (blocks <= indexer.budget_blocks) return {0, 0, position + 1};
    u32 chosen = indexer.budget_blocks * indexer.block_tokens, run_start = blocks * indexer.block_tokens;
    return {chosen, run_start, chosen + position + 1 - run_start};
}

DEVICE u32 cell_position(const IndexerArgs &indexer, const Cells &cells, u32 row, u32 cell) {
    if (cell >= cells.chosen) return cells.run_start + cell - cells.chosen;
    u32 block = indexer.selected[(u64)row * indexer.budget_blocks + cell / indexer.block_tokens];
    return block * indexer.block_tokens + cell % indexer.block_tokens;
}

DEVICE f32 *split_partials(const AttentionArgs &a, u32 row, u32 head, u32 split) {
    return a.partials + (((u64)row * a.heads + head) * a.splits + split) * (a.head_size + 2);
}

DEVICE f32 output_gate(const AttentionArgs &a, u32 row, u32 head, u32 i) {
    return a.gated && i < a.head_size ? sigmoid(query_head(a, row, head)[a.head_size + i]) : 1.0f;
}

// A block takes up to 12 query heads that share keys, and every `splits`-th tile of 32 cells, with a running softmax.
// For the scores a wave takes four cells and a lane eight of their values; for the output a thread takes one value.
// Grid: x splits, y groups of query heads, z rows.
RESIDENT_BLOCKS(attend, 2)
KERNEL(attend, 256, AttentionArgs) {
    SHARED f32 queries[ATTENTION_HEADS][MAX_HEAD], weights[ATTENTION_HEADS][ATTENTION_CELLS];
    SHARED f32 highest[ATTENTION_HEADS], totals[ATTENTION_HEADS], rescale[ATTENTION_HEADS];
    u32 row = block_z(), size = a.head_size, sharing = a.heads / a.kv_heads, i = thread_id(), lane = lane_id();
    u32 groups = div_ceil(sharing, ATTENTION_HEADS), kv_head = block_y() / groups;
    u32 first_head = kv_head * sharing + block_y() % groups * ATTENTION_HEADS;
    u32 heads = min_u32(ATTENTION_HEADS, (kv_head + 1) * sharing - first_head);
    RowInfo info = a.rows[row];
    Cells cells = attended_cells(a.indexer, info.position);
    if (block_x() * ATTENTION_CELLS >= cells.count) return;

    f32 sums[ATTENTION_HEADS] = {};
#pragma unroll
    for (u32 h = 0; h < ATTENTION_HEADS; h++)
        queries[h][banked(i)] = h < heads && i < size ? query_head(a, row, first_head + h)[i] * a.scale : 0.0f;
    if (i < ATTENTION_HEADS) highest[i] = lowest_f32(), totals[i] = 0;

    for (u32 first = block_x() * ATTENTION_CELLS; first < cells.count; first += a.splits * ATTENTION_CELLS) {
        u32 position = cell_position(a.indexer, cells, row, min_u32(first + lane, cells.count - 1));
        u64 own_cell = (u64)cell_of(a, info.sequence, kv_head, position);
        auto cell = [&](u32 c) { return (const u8 *)((u64)shuffle(own_cell >> 32, c) << 32 | shuffle((u32)own_cell, c)); };
        Words packed_keys[4];
        u16 values[ATTENTION_CELLS];
#pragma unroll
        for (u32 c = 0; c < 4; c++)
            packed_keys[c] = load<Words>(cell(wave_id() * 4 + c) + a.key_offset + 2 * min_u32(lane * 8, size - 8));
#pragma unroll
        for (u32 c = 0; c < ATTENTION_CELLS; c++)
            values[c] = load<u16>(cell(c) + a.value_offset + 2 * min_u32(i, size - 1));
        barrier();

        f32 keys[4][8];
#pragma unroll
        for (u32 c = 0; c < 4; c++) unpack_halves(packed_keys[c], keys[c]);
#pragma unroll 2
        for (u32 h = 0; h < heads; h += 2) {
            f32 query[8], scores[8];
#pragma unroll
            for (u32 k = 0; k < 8; k++) {
                if (k % 4 == 0) load_floats(&queries[h + k / 4][banked(lane * 8)], query, 32);
                scores[k] = dot8(keys[k % 4], query, 0);
            }
            f32 score = wave_sum_eight(scores);
            if (lane % 4 == 0) weights[h + lane / 16][wave_id() * 4 + lane / 4 % 4] = score;
        }
        barrier();

        for (u32 h = wave_id(); h < heads; h += 8) {
            bool real = first + lane < cells.count;
            f32 score = real ? weights[h][lane] : lowest_f32(), before = highest[h];
            f32 top = max_f32(before, wave_max(score)), weight = real ? exp_f32(score - top) : 0.0f;
            f32 total = wave_sum(weight), factor = exp_f32(max_f32(before - top, -100.0f));
            weights[h][lane] = weight;
            if (lane == 0) highest[h] = top, rescale[h] = factor, totals[h] = mul_add(totals[h], factor, total);
        }
        barrier();

#pragma unroll
        for (u32 h = 0; h < ATTENTION_HEADS; h++) {
            if (h >= heads) break;
            sums[h] *= rescale[h];
#pragma unroll
            for (u32 c = 0; c < ATTENTION_CELLS; c += 4) {
                Floats four = load<Floats>(&weights[h][c]);
#pragma unroll
                for (u32 j = 0; j < 4; j++) sums[h] = mul_add(four.at[j], from_half(values[c + j]), sums[h]);
            }
        }
    }

    if (i - lane >= size) return;
#pragma unroll
    for (u32 h = 0; h < ATTENTION_HEADS; h++) {
        if (h >= heads) break;
        u32 head = first_head + h;
        if (a.splits == 1) {
            write_activation(a.out, row, head * size + i, sums[h] / totals[h] * output_gate(a, row, head, i), i < size);
        } else {
            f32 *partials = split_partials(a, row, head, block_x());
            if (i < size) partials[i] = sums[h];
            if (i == 0) partials[size] = highest[h], partials[size + 1] = totals[h];
        }
    }
}

// Joins the splits, each wave taking every eighth. Grid: x groups of 32 values, y heads, z rows.
KERNEL(attention_merge, 256, AttentionArgs) {
    SHARED f32 sums[8][32], tops[8], totals[8];
    u32 row = block_z(), head = block_y(), size = a.head_size, i = block_x() * 32 + lane_id();
    u32 splits = min_u32(a.splits, div_ceil(attended_cells(a.indexer, a.rows[row].position).count, ATTENTION_CELLS));
    f32 gate = output_gate(a, row, head, i), top = lowest_f32(), sum = 0, total = 0;
#pragma unroll 8
    for (u32 split = wave_id(); split < splits; split += 8) {
        const f32 *partials = split_partials(a, row, head, split);
        f32 own_top = partials[size], new_top = max_f32(top, own_top);
        f32 keep = exp_f32(max_f32(top - new_top, -100.0f)), factor = exp_f32(own_top - new_top);
        sum = mul_add(partials[min_u32(i, size - 1)], factor, sum * keep);
        total = mul_add(partials[size + 1], factor, total * keep);
        top = new_top;
    }
    sums[wave_id()][lane_id()] = sum;
    if (lane_id() == 0) tops[wave_id()] = top, totals[wave_id()] = total;
    barrier();

    if (wave_id()) return;
    sum = total = 0;
#pragma unroll
    for (u32 wave = 0; wave < 8; wave++) top = max_f32(top, tops[wave]);
#pragma unroll
    for (u32 wave = 0; wave < 8; wave++) {
        f32 factor = exp_f32(max_f32(tops[wave] - top, -100.0f));
        sum = mul_add(sums[wave][lane_id()], factor, sum);
        total = mul_add(totals[wave], factor, total);
    }
    write_activation(a.out, row, head * size + i, sum / total * gate, i < size);
}
