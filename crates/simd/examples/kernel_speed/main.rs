//! Measures the kernels beside the memory bandwidth of the same threads, and beside llama.cpp's kernels.
//!
//! `cargo run --release -p cuesta-simd --example kernel_speed -- --threads 6 --sets avx2 --peer libggml-cpu.so`

mod peer;
mod weights;

use std::hint::black_box;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;
use cuesta_formats::Format;
use cuesta_simd::{ExpertJob, InstructionSet, Matrix, Multiplier, Pool, Precision, Use};
use peer::Peer;
use weights::Weights;

/// The shape of an expert of the full-size model.
const WIDTH: usize = 2560;
const HIDDEN: usize = 640;
/// The formats of gate and up, and of down, in the Q2_0 release and in the commonest layers of the IQ3_S release.
const EXPERT_FORMATS: [[Format; 2]; 3] =
    [[Format::Q2_0; 2], [Format::Iq2S, Format::Iq4Nl], [Format::Iq3S, Format::Iq4Nl]];
/// Experts missed in a layer, and tokens in the step.
const MISSES: [[usize; 2]; 5] = [[1, 1], [2, 1], [3, 1], [4, 4], [10, 4]];
/// Weights for each thread in a call: from RAM, and within the L2 cache.
const RAM_BYTES: usize = 2 << 20;
const CACHED_BYTES: usize = 256 << 10;
const READ_BYTES: usize = 64 << 10;
/// Inputs and outputs are used in turn, so that they are as cold as when a GPU has just had them.
const BUFFERS: usize = 64;
/// The pause between two calls, as while a GPU runs the rest of a layer.
const GAP: Duration = Duration::from_micros(40);
/// How far the peer's results may lie from ours, as a share of their size. It rounds activations more coarsely.
const AGREEMENT: f32 = 0.02;

#[derive(Parser)]
struct Args {
    /// Threads, the caller included
    #[arg(long, default_value_t = Pool::default_threads())]
    threads: usize,
    /// Formats to multiply [default: all]
    #[arg(long, value_delimiter = ',', value_parser = |name: &str| Format::from_name(name).ok_or("unknown format"))]
    formats: Vec<Format>,
    /// Instruction sets [default: the one that the engine would use]
    #[arg(long, value_delimiter = ',', value_parser = supported_set)]
    sets: Vec<InstructionSet>,
    /// llama.cpp's libggml-cpu, to run its kernels on the same threads and weights
    #[arg(long)]
    peer: Option<PathBuf>,
    /// Print only this table
    #[arg(long, value_parser = ["experts", "products"])]
    only: Option<String>,
    /// Tokens in each product
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=4096))]
    tokens: u32,
    /// Values in a row of the products, rounded up to whole blocks
    #[arg(long, default_value_t = 2560, value_parser = clap::value_parser!(u32).range(1..=65536))]
    columns: u32,
    /// MiB of weights to cycle through; make it several times the last cache
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u32).range(64..))]
    memory_mib: u32,
    /// Milliseconds for each figure
    #[arg(long, default_value_t = 40)]
    millis: u64,
}

fn supported_set(name: &str) -> Result<InstructionSet, &'static str> {
    InstructionSet::from_name(name).filter(|set| set.is_supported()).ok_or("not a set that this CPU runs")
}

/// Seconds for each call, sorted.
struct Times(Vec<f64>);

impl Times {
    /// Times `call(0)` to `call(N - 1)` in turn, so that all meet the same noise.
    fn of<const N: usize>(millis: u64, mut call: impl FnMut(usize)) -> [Times; N] {
        let (mut all, end) = ([const { Vec::new() }; N], Instant::now() + Duration::from_millis(millis * N as u64));
        while all[0].len() < 5 || Instant::now() < end {
            for (index, seconds) in all.iter_mut().enumerate() {
                let start = Instant::now();
                call(index);
                let done = Instant::now();
                seconds.push((done - start).as_secs_f64());
                while done.elapsed() < GAP {}
            }
        }
        all.map(Times::new)
    }

    fn new(mut seconds: Vec<f64>) -> Times {
        seconds.sort_by(f64::total_cmp);
        Times(seconds)
    }

    fn micros(&self, percentile: usize) -> f64 {
        self.0[self.0.len() * percentile / 100] * 1e6
    }

    /// In GB/s.
    fn speed(&self, bytes: usize, percentile: usize) -> f64 {
        bytes as f64 / self.micros(percentile) / 1e3
    }
}

fn activations(count: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..count).map(|_| rng.f32() - 0.5).collect()
}

struct Bench {
    args: Args,
    pool: Pool,
    weights: Weights,
    multipliers: Vec<Multiplier>,
    peer: Option<Peer>,
}

impl Bench {
    fn ram_bytes(&self) -> usize {
        (RAM_BYTES * self.pool.threads()).min(self.weights.bytes() / 4)
    }

    /// Median GB/s of reading alone.
    fn read_speed(&mut self) -> f64 {
        self.weights.fill(&mut self.pool, &[1; 1 << 20]);
        let bytes = self.ram_bytes();
        let [times] = Times::of(4 * self.args.millis, |_| {
            let bytes = self.weights.next(bytes);
            let read = |task: usize| _ = black_box(weights::read(&bytes[task * READ_BYTES..][..READ_BYTES]));
            self.pool.for_each(bytes.len() / READ_BYTES, &read);
        });
        times.speed(bytes, 50)
    }

    /// In a step of several tokens, every fourth expert serves two of them.
    fn report_experts(&mut self, [inner, outer]: [Format; 2], read_speed: f64) {
        let expert = [weights::random(inner, 2 * WIDTH * HIDDEN), weights::random(outer, WIDTH * HIDDEN)].concat();
        self.weights.fill(&mut self.pool, &expert);
        for multiplier in &mut self.multipliers {
            for [count, tokens] in MISSES {
                let mut buffers = vec![(activations(tokens * WIDTH), vec![1.0; 2 * count * WIDTH]); BUFFERS];
                let visit =
                    |row: usize| Use { input_row: ((row / 2 + row % 2) % tokens) as u32, output_row: row as u32 };
                let uses: Vec<_> = (0..2 * count).map(visit).collect();
                let (mut jobs, mut times) = (Vec::new(), [Vec::new(), Vec::new()]);
                let end = Instant::now() + Duration::from_millis(2 * self.args.millis);
                for call in (0..).take_while(|&call| call < 10 || Instant::now() < end) {
                    jobs.clear();
                    jobs.extend(uses.chunks(2).enumerate().map(|(index, uses)| ExpertJob {
                        gate: self.weights.matrix(inner, HIDDEN, WIDTH),
                        up: self.weights.matrix(inner, HIDDEN, WIDTH),
                        down: self.weights.matrix(outer, WIDTH, HIDDEN),
                        scales: [1.0; 3],
                        uses: if tokens > 1 && index % 4 == 0 { uses } else { &uses[..1] },
                    }));
                    if call % 2 == 1 {
                        self.pool.read_ahead(jobs.iter().flat_map(|job| [job.gate, job.up, job.down]));
                    }
                    let idle = Instant::now();
                    while idle.elapsed() < GAP {
                        self.pool.keep_reading();
                    }
                    let ((input, out), start) = (&mut buffers[call % BUFFERS], Instant::now());
                    multiplier.experts(&mut self.pool, input, &jobs, out);
                    times[call % 2].push(start.elapsed().as_secs_f64());
                }
                let [cold, foreseen] = times.map(Times::new);
                let [best, median, slow] = [0, 50, 90].map(|percentile| cold.micros(percentile));
                let (set, reading) = (multiplier.name(), (count * expert.len()) as f64 / read_speed / 1e3);
                print!("{inner:8} {outer:8} {set:8} {count:7} {tokens:6}");
                println!(" {best:8.1} {median:8.1} {slow:8.1} {reading:8.1} {:11.1}", foreseen.micros(50));
            }
        }
    }

    /// In cache the best call counts, from RAM the median one.
    fn report_products(&mut self, format: Format, read_speed: f64) -> Result<(), String> {
        let (tokens, columns) = (self.args.tokens as usize, self.args.columns as usize);
        let columns = columns.next_multiple_of(format.block_values());
        let (input, stride) = (activations(tokens * columns), format.row_bytes(columns));
        let ram_bytes = self.ram_bytes();
        self.weights.fill(&mut self.pool, &weights::random(format, 1 << 20));
        for multiplier in &mut self.multipliers {
            print!("{format:8} {:8}", multiplier.name());
            for (bytes, cached) in [(ram_bytes.min(CACHED_BYTES * self.pool.threads()), true), (ram_bytes, false)] {
                let rows = bytes / stride;
                let first = self.weights.matrix(format, rows, columns);
                let product = self.peer.as_ref().and_then(|peer| peer.prepare(&first, &input));
                let mut outs = [(); 2].map(|()| vec![0.0; tokens * rows]);
                let mut run = |side: usize, matrix: Matrix<'_>| match &product {
                    Some(product) if side == 1 => product.multiply(&mut self.pool, &matrix, &mut outs[1]),
                    _ => multiplier.matmul(&mut self.pool, &input, &mut [(matrix, &mut outs[side])]),
                };
                let times = Times::of::<2>(self.args.millis, |side| {
                    run(side, if cached { first } else { self.weights.matrix(format, rows, columns) });
                });
                let [ours, theirs] = times.map(|times| times.speed(rows * stride, if cached { 0 } else { 50 }));
                if product.is_some() {
                    (0..2).for_each(|side| run(side, first));
                    agree(&outs, tokens).then_some(()).ok_or(format!("the peer's {format} results differ"))?;
                    print!(" {ours:8.2} {theirs:8.2} {:5.2}", ours / theirs);
                } else {
                    print!(" {ours:8.2} {:>8} {:>5}", "-", "-");
                }
                if !cached {
                    println!(" {:7.0}%", 100.0 * ours / read_speed);
                }
            }
        }
        Ok(())
    }
}

/// Our results are tokens x rows, and the peer's rows x tokens.
fn agree([ours, theirs]: &[Vec<f32>; 2], tokens: usize) -> bool {
    let rows = ours.len() / tokens;
    let errors = ours.iter().enumerate().map(|(at, ours)| (ours - theirs[at % rows * tokens + at / rows]).powi(2));
    errors.sum::<f32>() <= AGREEMENT.powi(2) * ours.iter().map(|ours| ours.powi(2)).sum::<f32>()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = Args::parse();
    if args.formats.is_empty() {
        args.formats = Format::ALL.iter().copied().filter(|&format| format != Format::Fp8).collect();
    }
    if args.sets.is_empty() {
        args.sets.push(InstructionSet::chosen());
    }
    let mut bench = Bench {
        pool: Pool::new(args.threads),
        weights: Weights::new((args.memory_mib as usize) << 20)?,
        multipliers: args.sets.iter().filter_map(|&set| Multiplier::with_instructions(Precision::Tuned, set)).collect(),
        peer: args.peer.as_deref().map(Peer::load).transpose()?,
        args,
    };
    let read_speed = bench.read_speed();
    let [dispatch] = Times::of(bench.args.millis, |_| bench.pool.run(&|_| ()));
    let threads = bench.pool.threads();
    println!(
        "{threads} threads read RAM at {read_speed:.1} GB/s, and run an empty job in {:.2} µs",
        dispatch.micros(50)
    );

    if bench.args.only.as_deref() != Some("products") {
        println!("\nCold experts, µs a call");
        println!("gate, up down     set      experts tokens     best   median      p90  reading  read ahead");
        EXPERT_FORMATS.into_iter().for_each(|formats| bench.report_experts(formats, read_speed));
    }
    if bench.args.only.as_deref() != Some("experts") {
        println!("\nProducts with {} token(s), GB/s of weights", bench.args.tokens);
        println!("format   set        cached     peer ratio      RAM     peer ratio  of read");
        bench.args.formats.clone().into_iter().try_for_each(|format| bench.report_products(format, read_speed))?;
    }
    Ok(())
}
