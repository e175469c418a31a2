//! Measures the kernels beside the memory bandwidth of the same threads.
//!
//! `cargo run --release -p cuesta-simd --example kernel_speed -- --threads 6 --formats Q2_0,IQ3_S --sets avx2`

use std::hint::black_box;
use std::time::{Duration, Instant};

use clap::Parser;
use cuesta_formats::{Format, dequantize};
use cuesta_simd::{ExpertJob, InstructionSet, Matrix, Multiplier, Pool, Precision, Use};
use memmap2::MmapMut;

/// The shape of an expert of the full-size model.
const WIDTH: usize = 2560;
const HIDDEN: usize = 640;
/// Weights for each thread in a call: from RAM, and within the L2 cache.
const RAM_BYTES: usize = 4 << 20;
const CACHED_BYTES: usize = 256 << 10;
/// The pause between two calls for experts, as while a GPU runs the rest of a layer.
const GAP: Duration = Duration::from_micros(40);

#[derive(Parser)]
struct Args {
    /// Threads, the caller included
    #[arg(long, default_value_t = Pool::default_threads())]
    threads: usize,
    /// Formats to multiply [default: all]
    #[arg(long, value_delimiter = ',', value_parser = |name: &str| Format::from_name(name).ok_or("unknown format"))]
    formats: Vec<Format>,
    /// Instruction sets [default: all that this CPU runs but plain]
    #[arg(long, value_delimiter = ',', value_parser = supported_set)]
    sets: Vec<InstructionSet>,
    /// Tokens in each product, and uses of each expert
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=4096))]
    tokens: u32,
    /// Values in a row of the products, rounded up to whole blocks
    #[arg(long, default_value_t = 2560, value_parser = clap::value_parser!(u32).range(1..=65536))]
    columns: u32,
    /// MiB of weights to cycle through; make it several times the last cache
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u32).range(16..))]
    memory_mib: u32,
    /// Milliseconds for each figure
    #[arg(long, default_value_t = 40)]
    millis: u64,
}

fn supported_set(name: &str) -> Result<InstructionSet, &'static str> {
    InstructionSet::from_name(name).filter(|set| set.is_supported()).ok_or("not a set that this CPU runs")
}

struct Bench {
    args: Args,
    pool: Pool,
    memory: MmapMut,
    /// Where the bytes that were read longest ago begin.
    cursor: usize,
}

/// Seconds for each call, sorted.
fn time(millis: u64, mut call: impl FnMut()) -> Vec<f64> {
    let (mut seconds, end) = (Vec::new(), Instant::now() + Duration::from_millis(millis));
    while seconds.len() < 5 || Instant::now() < end {
        let start = Instant::now();
        call();
        let done = Instant::now();
        seconds.push((done - start).as_secs_f64());
        while done.elapsed() < GAP {}
    }
    seconds.sort_by(f64::total_cmp);
    seconds
}

/// The next `bytes` bytes, starting again when they would pass the end.
fn advance<'a>(memory: &'a [u8], cursor: &mut usize, bytes: usize) -> &'a [u8] {
    *cursor = if *cursor + bytes > memory.len() { bytes } else { *cursor + bytes };
    &memory[*cursor - bytes..*cursor]
}

fn activations(count: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..count).map(|_| rng.f32() - 0.5).collect()
}

/// Touches every cache line, with the kernels' prefetch.
fn read(bytes: &[u8]) -> u8 {
    bytes.iter().step_by(64).fold(0, |sum, byte| {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(byte).wrapping_add(4096).cast());
        }
        sum ^ byte
    })
}

impl Bench {
    /// Fills the memory with random blocks of ordinary magnitude, since denormal numbers would slow the kernels.
    fn fill(&mut self, format: Format) {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut pattern = vec![0; format.row_bytes(256 * 1024)];
        for block in pattern.chunks_mut(format.block_bytes()) {
            let mut values = vec![0.0_f32; format.block_values()];
            while !(0.01..8.0).contains(&values.iter().map(|value| value.abs()).sum::<f32>().sqrt()) {
                rng.fill(block);
                dequantize(format, block, &mut values);
            }
        }
        self.memory.chunks_mut(pattern.len()).for_each(|chunk| chunk.copy_from_slice(&pattern[..chunk.len()]));
        self.cursor = 0;
    }

    fn ram_bytes(&self) -> usize {
        (RAM_BYTES * self.pool.threads()).min(self.memory.len() / 4)
    }

    /// Median GB/s of reading alone.
    fn read_speed(&mut self) -> f64 {
        let (bytes, threads) = (self.ram_bytes(), self.pool.threads());
        let seconds = time(4 * self.args.millis, || {
            let bytes = advance(&self.memory, &mut self.cursor, bytes);
            self.pool.run(&|thread| _ = black_box(bytes.chunks(bytes.len() / threads).nth(thread).map(read)));
        });
        bytes as f64 / seconds[seconds.len() / 2] / 1e9
    }

    /// GB/s of weights: the best call in cache, the median one from RAM.
    fn product_speed(&mut self, multiplier: &mut Multiplier, format: Format, cached: bool) -> f64 {
        let (tokens, columns) = (self.args.tokens as usize, self.args.columns as usize);
        let columns = columns.next_multiple_of(format.block_values());
        let target = if cached { self.ram_bytes().min(CACHED_BYTES * self.pool.threads()) } else { self.ram_bytes() };
        let rows = target / format.row_bytes(columns);
        let size = rows * format.row_bytes(columns);
        let (input, mut out) = (activations(tokens * columns), vec![0.0; tokens * rows]);
        let seconds = time(self.args.millis, || {
            let bytes = if cached { &self.memory } else { advance(&self.memory, &mut self.cursor, size) };
            multiplier.project(&mut self.pool, &input, &mut [(Matrix { format, columns, rows, bytes }, &mut out)]);
        });
        size as f64 / seconds[if cached { 0 } else { seconds.len() / 2 }] / 1e9
    }

    fn report_experts(&mut self, multiplier: &mut Multiplier, count: usize, read_speed: f64) {
        let (format, tokens) = (Format::Q2_0, self.args.tokens);
        let size = format.row_bytes(WIDTH * HIDDEN);
        let (input, mut out) = (activations(tokens as usize * WIDTH), vec![0.0; count * tokens as usize * WIDTH]);
        let uses: Vec<_> =
            (0..count as u32 * tokens).map(|row| Use { input_row: row % tokens, output_row: row }).collect();
        let mut jobs = Vec::new();
        let seconds = time(2 * self.args.millis, || {
            let mut matrix =
                |rows, columns| Matrix { format, columns, rows, bytes: advance(&self.memory, &mut self.cursor, size) };
            jobs.clear();
            jobs.extend(uses.chunks(tokens as usize).map(|uses| ExpertJob {
                gate: matrix(HIDDEN, WIDTH),
                up: matrix(HIDDEN, WIDTH),
                down: matrix(WIDTH, HIDDEN),
                uses,
            }));
            multiplier.experts(&mut self.pool, &input, &jobs, &mut out);
        });
        let [best, median, slow] = [0, 50, 90].map(|percent| seconds[seconds.len() * percent / 100] * 1e6);
        let reading = (3 * count * size) as f64 / read_speed / 1e3;
        println!("{:8} {count:7} {best:8.1} {median:8.1} {slow:8.1} {reading:8.1}", multiplier.name());
    }
}

fn main() -> std::io::Result<()> {
    let mut args = Args::parse();
    if args.formats.is_empty() {
        args.formats = Format::ALL.iter().copied().filter(|&format| format != Format::Fp8).collect();
    }
    if args.sets.is_empty() {
        args.sets = InstructionSet::supported().filter(|&set| set != InstructionSet::Plain).collect();
    }
    let mut multipliers: Vec<_> =
        args.sets.iter().filter_map(|&set| Multiplier::with_instructions(Precision::Tuned, set)).collect();
    let memory = MmapMut::map_anon((args.memory_mib as usize) << 20)?;
    #[cfg(target_os = "linux")]
    if let Err(error) = memory.advise(memmap2::Advice::HugePage) {
        eprintln!("measuring without huge pages: {error}");
    }
    let mut bench = Bench { pool: Pool::new(args.threads), args, memory, cursor: 0 };

    bench.fill(Format::Q2_0);
    let read_speed = bench.read_speed();
    let dispatch = time(bench.args.millis, || bench.pool.run(&|_| ()));
    println!("threads: {}, tokens: {}", bench.pool.threads(), bench.args.tokens);
    println!("RAM read: {read_speed:.1} GB/s; empty job: {:.2} µs", dispatch[dispatch.len() / 2] * 1e6);

    println!("\nCold Q2_0 experts, µs a call\nset      experts     best   median      p90  reading");
    for multiplier in &mut multipliers {
        [1, 2, 4, 8].into_iter().for_each(|count| bench.report_experts(multiplier, count, read_speed));
    }

    println!("\nProducts, GB/s of weights\nformat   set       cached      RAM");
    for format in bench.args.formats.clone() {
        bench.fill(format);
        for multiplier in &mut multipliers {
            let [cached, ram] = [true, false].map(|cached| bench.product_speed(multiplier, format, cached));
            println!("{format:8} {:8} {cached:7.2} {ram:8.2}", multiplier.name());
        }
    }
    Ok(())
}
