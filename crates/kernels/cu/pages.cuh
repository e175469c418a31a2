// Finds a token's keys and values in its sequence's pages.
#pragma once
#include "common.cuh"

DEVICE u8 *page_of(const AttentionArgs &a, u32 sequence, u32 position) {
    return (u8 *)a.pages[sequence * a.sequence_pages + position / PAGE_TOKENS];
}

// Add `key_offset` or `value_offset`.
DEVICE u8 *cell_of(const AttentionArgs &a, u32 sequence, u32 kv_head, u32 position) {
    return page_of(a, sequence, position) + (kv_head * PAGE_TOKENS + position % PAGE_TOKENS) * a.head_size * 2;
}

DEVICE u16 *block_key_of(const AttentionArgs &a, u32 sequence, u32 block) {
    const IndexerArgs &indexer = a.indexer;
    // In the page of the block's last token, so that no page depends on later tokens.
    u32 position = (block + 1) * indexer.block_tokens - 1, slot = position % PAGE_TOKENS / indexer.block_tokens;
    return (u16 *)(page_of(a, sequence, position) + indexer.page_offset) + slot * indexer.size;
}
