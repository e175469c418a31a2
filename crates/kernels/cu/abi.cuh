// What the host and the kernels share. The build turns this file into Rust, so it holds only constants and plain
// structures, one field a line.
#pragma once

// Rows in a decode step, and rows that share one pass over the weights in any step.
constexpr u32 WINDOW = 8;
constexpr u32 MAX_SPANS = 16;
constexpr u32 MAX_OUTPUTS = 64;
constexpr u32 MAX_PRODUCTS = 6;
constexpr u32 MAX_SEGMENTS = 8;
constexpr u32 MAX_EXPERTS = 1024;
constexpr u32 MAX_USED = 32;
constexpr u32 MAX_CHOICES = WINDOW * MAX_USED;
constexpr u32 MAX_HEAD = 256;
constexpr u32 MAX_INDEX_VALUES = 4096;
constexpr u32 MAX_STREAMS = 8;
constexpr u32 MAX_RANK = 1024;
constexpr u32 MAX_TAPS = 8;

constexpr u32 PRODUCT_THREADS = 256;
constexpr u32 GATE_UP_THREADS = 512;
constexpr u32 HYPER_DOWN_THREADS = 320;
constexpr u32 HYPER_DOWN_COLUMNS = HYPER_DOWN_THREADS * 8;
constexpr u32 HYPER_DOWN_ROWS = 8;
constexpr u32 DELTA_HEAD = 128;
constexpr u32 DELTA_LOG_FLOATS = 260;
constexpr u32 ATTENTION_CELLS = 32;
constexpr u32 ATTENTION_HEADS = 12;
constexpr u32 PAGE_TOKENS = 256;

// Matrix formats are GGUF type ids, and these: the same values, moved so that every load is aligned.
constexpr u32 ALIGNED_Q8_0 = 108;
constexpr u32 ALIGNED_Q3_K = 111;
constexpr u32 ALIGNED_Q6_K = 114;

// Where a chosen expert is computed. It stands above the expert's id, from bit 16.
constexpr u32 PLACE_CACHE = 0;
constexpr u32 PLACE_FETCHED = 1;
constexpr u32 PLACE_HOST = 2;

struct SpanInfo {
    u32 sequence;
    u32 first_row;
    u32 rows;
    u32 position;
    // Tokens of the sequence's last window that were kept but are not yet in the recurrent state.
    u32 replay;
};

struct StepInfo {
    // Counts steps. A layer's hand-off to the host is numbered from it.
    u32 serial;
    // Of 256 missed experts, how many the card fetches itself.
    u32 fetch_share;
    // Set by a kernel that gave up waiting for the host.
    u32 timed_out;
    u32 unused;
    SpanInfo spans[MAX_SPANS];
    u32 output_rows[MAX_OUTPUTS];
};

struct RowInfo {
    u32 sequence;
    u32 position;
    // The position of the first row of this row's span.
    u32 span_position;
    // One past the position of that span's last row.
    u32 span_end;
};

// For 32 quantised activations: their scale, and the sums of the first and last 16 codes.
struct GroupScale {
    f32 scale;
    i16 low_sum;
    i16 high_sum;
};

// Rows of f32 values and, unless `codes` is null, their 8-bit twin. A row of codes holds the first 16 of each group of
// 32, then the last 16 of each, so that neighbouring lanes read neighbouring bytes.
struct Activations {
    f32 *values;
    i8 *codes;
    GroupScale *scales;
    u32 width;
};

struct Matrix {
    const u8 *data;
    u32 format;
    u32 rows;
    u32 columns;
    u32 row_bytes;
};

// Each sequence's last `length` rows of some buffer, by position modulo `length`.
struct History {
    f32 *rows;
    u32 length;
};

struct Segment {
    const u32 *from;
    u32 *to;
    u32 words;
};

struct CopyArgs {
    Segment segments[MAX_SEGMENTS];
};

struct SignalArgs {
    const StepInfo *step;
    u32 *finished;
};

struct StampArgs {
    u64 *time_ns;
};

struct GatherArgs {
    const StepInfo *step;
    const f32 *from;
    f32 *to;
    u32 width;
};

// `gains` is null, or holds a factor for each `update_width` values of a row.
struct AddArgs {
    f32 *residual;
    const f32 *update;
    const f32 *gains;
    f32 scale;
    u32 width;
    u32 update_width;
};

struct NormArgs {
    const f32 *input;
    const f32 *weight;
    Activations out;
    f32 epsilon;
};

struct QuantizeArgs {
    Activations buffer;
};

struct SaveHistoryArgs {
    const RowInfo *rows;
    const f32 *values;
    History history;
    u32 width;
};

struct Product {
    Matrix weights;
    f32 *out;
    f32 scale;
    // Threads that share a pair of rows: a power of two.
    u32 lanes;
    // One past this product's last block.
    u32 block_end;
};

struct ProjectArgs {
    Activations input;
    u32 tokens;
    Product products[MAX_PRODUCTS];
};

struct HyperArgs {
    f32 *streams;
    // A write that is still owed to the streams, or null.
    const f32 *update;
    const f32 *update_gains;
    const f32 *norm;
    Matrix down;
    Matrix inject;
    Matrix up;
    // For each token and part: the sum of squares, the update's gain, then the products with `down` and `inject`.
    f32 *partials;
    f32 *gains;
    Activations out;
    u32 stream_count;
    // Parts that each stream is cut into.
    u32 parts;
    u32 partial_floats;
    u32 tokens;
    f32 epsilon;
};

struct NgramArgs {
    const RowInfo *rows;
    f32 *streams;
    // Comes in as the key, and leaves the gate as the convolution's input.
    f32 *key;
    const f32 *value;
    const f32 *key_norm;
    const f32 *query_norm;
    const f32 *conv_norm;
    const f32 *conv;
    History history;
    u32 stream_width;
    u32 width;
    u32 taps;
    u32 dilation;
    f32 epsilon;
};

struct DeltaNetArgs {
    const StepInfo *step;
    const f32 *qkv;
    const f32 *gate;
    const f32 *alpha;
    const f32 *beta;
    const f32 *conv;
    const f32 *decay_rate;
    const f32 *step_bias;
    const f32 *norm;
    f32 *state;
    f32 *log;
    History history;
    Activations out;
    u32 key_heads;
    u32 value_heads;
    u32 key_size;
    u32 value_size;
    u32 taps;
    u32 silu_gate;
    // Whether the new tokens go to the log rather than into the state.
    u32 window;
    f32 epsilon;
};

struct IndexerArgs {
    f32 *query;
    const f32 *key;
    const f32 *query_norm;
    const f32 *key_norm;
    const f32 *block_rotation;
    History history;
    f32 *scores;
    u32 *selected;
    u32 heads;
    u32 size;
    // Zero for dense attention.
    u32 block_tokens;
    u32 budget_blocks;
    // Where a page holds the f16 keys of the blocks that begin in it.
    u32 page_offset;
    u32 score_stride;
    u32 first_row;
};

struct AttentionArgs {
    const RowInfo *rows;
    f32 *query;
    const f32 *key;
    const f32 *value;
    const f32 *query_norm;
    const f32 *key_norm;
    const f32 *rotation;
    // For each sequence, the addresses of its `sequence_pages` pages. A page holds all layers' part of some tokens.
    const u64 *pages;
    // For each row, head and split: the weighted values, the highest score and the sum of weights.
    f32 *partials;
    IndexerArgs indexer;
    Activations out;
    u32 heads;
    u32 kv_heads;
    u32 head_size;
    u32 gated;
    u32 rotated;
    u32 adjacent_pairs;
    u32 sequence_pages;
    // Where a page holds this layer's f16 keys and values, by head and token.
    u32 key_offset;
    u32 value_offset;
    u32 splits;
    f32 scale;
    f32 epsilon;
};

// One expert applied to up to a window of tokens. A use is `token * (used + 1) + rank`; the shared expert is last.
struct ExpertJob {
    u8 *weights;
    // Mapped host memory to copy the weights from first, or null.
    const u8 *source;
    u32 count;
    u32 uses[WINDOW];
    // Makes the size a multiple of 16 bytes, for the copy kernel.
    u32 unused[3];
};

// Each `data` is an offset from the start of an expert.
struct ExpertLayout {
    Matrix gate;
    Matrix up;
    Matrix down;
};

// In mapped host memory. Each direction's flag has a cache line of its own.
struct Mailbox {
    u32 request;
    u32 before_choices[31];
    u32 choices[MAX_CHOICES];
    u32 reply;
    u32 after_reply[31];
    // The step's serial once it has ended, and whether a wait timed out.
    u32 finished[2];
};

struct RouteArgs {
    const StepInfo *step;
    const f32 *logits;
    const f32 *input;
    // The cached copy of each of the layer's experts, or 0.
    const u64 *residence;
    // The layer's experts in mapped host memory, or null.
    const u8 *host_experts;
    u8 *staging;
    u32 *choices;
    f32 *shares;
    ExpertJob *jobs;
    Mailbox *mailbox;
    f32 *mailbox_input;
    u32 expert_bytes;
    u32 staging_slots;
    u32 experts;
    u32 used;
    u32 width;
    u32 tokens;
    u32 layer;
};

struct ExpertArgs {
    const ExpertJob *jobs;
    ExpertLayout routed;
    ExpertLayout shared;
    u8 *shared_weights;
    Activations input;
    Activations hidden;
    // A row for each use.
    f32 *outputs;
    // The first jobs are the shared expert's, a window of tokens each, and are not listed.
    u32 shared_jobs;
    u32 used;
    u32 tokens;
    u32 down_lanes;
};

struct CombineArgs {
    StepInfo *step;
    const u32 *choices;
    const f32 *shares;
    const f32 *outputs;
    // Null without a shared expert.
    const f32 *shared_logit;
    const Mailbox *mailbox;
    // The host's rows, one for each choice.
    const f32 *mailbox_outputs;
    f32 *out;
    u32 used;
    u32 width;
    u32 layer;
    u32 patience_us;
};
