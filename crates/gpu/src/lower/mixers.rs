//! Launches for the operations with a convolution over earlier tokens: the n-gram layer and the delta net.

use cuesta_kernels::abi;
use cuesta_model::{Activation, Buffer, DeltaNet, HeadOrder, NgramMix};

use super::Lowering;
use crate::sharing::Work;
use crate::state::OpState;

impl Lowering<'_> {
    pub(super) fn save_history(&mut self, buffer: Buffer, history: abi::History) {
        let (rows, values) = (self.scratch.rows, self.values(buffer));
        let args = abi::SaveHistoryArgs { link: Default::default(), rows, values, history, width: buffer.width as u32 };
        let blocks = if self.decode { buffer.width.div_ceil(256) } else { 1 };
        self.launch(abi::SAVE_HISTORY, [blocks, self.rows, 1], args);
    }

    pub(super) fn ngram_mix(&mut self, mix: &NgramMix, state: &OpState) {
        let dense = &self.target.layout.dense;
        let args = abi::NgramArgs {
            link: Default::default(),
            rows: self.scratch.rows,
            streams: self.overwrite(mix.streams),
            key: self.overwrite(mix.key),
            value: self.values(mix.value),
            key_norm: dense.address(&mix.key_norm),
            query_norm: dense.address(&mix.query_norm),
            conv_norm: dense.address(&mix.conv_norm),
            conv: dense.address(&mix.conv),
            history: state.history,
            stream_width: mix.value.width as u32,
            width: mix.streams.width as u32,
            taps: mix.conv.columns as u32,
            dilation: mix.dilation as u32,
            epsilon: self.target.program.epsilon,
        };
        self.launch(abi::NGRAM_GATE, [mix.streams.width / mix.value.width, self.rows, 1], args);
        self.launch(abi::NGRAM_CONVOLVE, self.row_grid(mix.streams.width), args);
        self.save_history(mix.key, state.history);
    }

    pub(super) fn delta_net(&mut self, net: &DeltaNet, state: &OpState) {
        let dense = &self.target.layout.dense;
        let (mut work, heads) = (self.scratch.work(Work::DeltaNet), 2 * net.key_heads + net.value_heads);
        let args = abi::DeltaNetArgs {
            link: Default::default(),
            step: self.scratch.step,
            qkv: self.values(net.qkv),
            gate: self.values(net.gate),
            alpha: self.values(net.alpha),
            beta: self.values(net.beta),
            conv: dense.address(&net.conv),
            decay_rate: dense.address(&net.decay_rate),
            step_bias: dense.address(&net.step_bias),
            norm: dense.address(&net.norm),
            rows: self.scratch.rows,
            mixed: work.array::<u16>(self.rows * heads * abi::DELTA_HEAD as usize),
            solved: work.bytes(self.rows * net.value_heads * abi::DELTA_SOLVED_BYTES as usize),
            state: state.recurrent,
            log: state.log,
            history: state.history,
            out: self.produce(net.out, net.value_size.is_multiple_of(32)),
            key_heads: net.key_heads as u32,
            value_heads: net.value_heads as u32,
            head_group: if net.head_order == HeadOrder::Grouped { (net.value_heads / net.key_heads) as u32 } else { 0 },
            key_size: net.key_size as u32,
            value_size: net.value_size as u32,
            taps: net.conv.columns as u32,
            tokens: self.rows as u32,
            silu_gate: u32::from(net.gate_activation == Activation::Silu),
            epsilon: self.target.program.epsilon,
        };
        if self.decode {
            return self.launch(abi::DELTA_NET, [net.value_heads, self.shape.spans, 1], args);
        }
        let (rows, spans) = (self.rows, self.shape.spans);
        let grid = [heads.div_ceil(4), rows.div_ceil(abi::DELTA_CONVOLVED_ROWS as usize), 1];
        self.launch(abi::DELTA_NET_CONVOLVE, grid, args);
        self.launch(abi::DELTA_NET_SETTLE, [4 * net.value_heads, spans, 1], args);
        let grid = [net.key_heads.div_ceil(4), rows.div_ceil(abi::DELTA_CHUNK as usize), spans];
        self.launch(self.tuned_or_plain(abi::DELTA_NET_SOLVE, abi::DELTA_NET_SOLVE_PLAIN), grid, args);
        let grid = [2 * net.value_heads, spans, 1];
        self.launch(self.tuned_or_plain(abi::DELTA_NET_RECUR, abi::DELTA_NET_RECUR_PLAIN), grid, args);
        self.launch(abi::DELTA_NET_FINISH, [net.value_heads.div_ceil(16), rows, 1], args);
        self.save_history(net.qkv, state.history);
    }
}
