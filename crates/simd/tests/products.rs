//! Every kernel against arithmetic in f64 on the dequantised weights.

use cuesta_formats::{Format, dequantize};
use cuesta_simd::{ExpertJob, InstructionSet, Matrix, Multiplier, Pool, Precision, Use};
use fastrand::Rng;

/// Error allowed, as a share of the sum of the products' magnitudes.
const TOLERANCE: f64 = 2e-6;

struct Weights {
    format: Format,
    columns: usize,
    rows: usize,
    /// Two bytes of padding, so that the weights have only the alignment that a file promises.
    padded: Vec<u8>,
    values: Vec<f32>,
}

impl Weights {
    /// Random bytes, but for blocks whose scales are not finite or would drown the others.
    fn random(rng: &mut Rng, format: Format, rows: usize, columns: usize) -> Weights {
        let (mut padded, mut values) = (vec![0; 2 + rows * format.row_bytes(columns)], vec![0.0_f32; rows * columns]);
        let blocks = padded[2..].chunks_mut(format.block_bytes());
        for (block, values) in blocks.zip(values.chunks_mut(format.block_values())) {
            while !(0.25..4.0).contains(&values.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap()) {
                rng.fill(block);
                dequantize(format, block, values);
            }
        }
        Weights { format, columns, rows, padded, values }
    }

    fn matrix(&self) -> Matrix<'_> {
        Matrix { format: self.format, columns: self.columns, rows: self.rows, bytes: &self.padded[2..] }
    }

    fn check(&self, input: &[f32], precision: Precision, out: &[f32], context: &str) {
        let input =
            if precision == Precision::Tuned && !self.format.is_float() { rounded(input) } else { input.to_vec() };
        for (token, (input, out)) in input.chunks(self.columns).zip(out.chunks(self.rows)).enumerate() {
            for (row, (weights, &got)) in self.values.chunks(self.columns).zip(out).enumerate() {
                let products = weights.iter().zip(input).map(|(&weight, &value)| f64::from(weight) * f64::from(value));
                let (expected, size) = (products.clone().sum::<f64>(), products.map(f64::abs).sum::<f64>());
                assert!(
                    (f64::from(got) - expected).abs() <= TOLERANCE * size,
                    "{context} {precision:?} {} x{}, token {token}, row {row}: {got} is not {expected}",
                    self.format,
                    self.columns
                );
            }
        }
    }
}

fn rounded(values: &[f32]) -> Vec<f32> {
    let round_group = |group: &[f32]| {
        let largest = group.iter().fold(f32::MIN_POSITIVE * 256.0, |largest, value| largest.max(value.abs()));
        group.iter().map(|value| (value * (127.0 / largest)).round_ties_even() * (largest / 127.0)).collect::<Vec<_>>()
    };
    values.chunks(32).flat_map(round_group).collect()
}

fn activations(rng: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|index| (rng.f32() - 0.5) * (1 + index / 32 % 5) as f32).collect()
}

fn multipliers() -> impl Iterator<Item = (Multiplier, Precision)> {
    InstructionSet::supported().flat_map(|set| {
        [Precision::Tuned, Precision::F32]
            .map(|precision| (Multiplier::with_instructions(precision, set).unwrap(), precision))
    })
}

fn matmul(multiplier: &mut Multiplier, pool: &mut Pool, matrix: Matrix<'_>, input: &[f32]) -> Vec<f32> {
    let mut out = vec![f32::NAN; input.len() / matrix.columns * matrix.rows];
    multiplier.matmul(pool, input, &mut [(matrix, &mut out)]);
    out
}

fn widths(format: Format) -> impl Iterator<Item = usize> {
    [1, 7, 32, 37, 64, 96, 256, 320, 640, 768, 2560, 4352]
        .into_iter()
        .filter(move |width| width % format.block_values() == 0)
}

#[test]
fn every_format_matches_its_dequantised_weights() {
    let (mut rng, mut pool) = (Rng::with_seed(1), Pool::new(1));
    for &format in Format::ALL {
        for columns in widths(format) {
            let (weights, input) = (Weights::random(&mut rng, format, 13, columns), activations(&mut rng, 3 * columns));
            for (mut multiplier, precision) in multipliers() {
                let out = matmul(&mut multiplier, &mut pool, weights.matrix(), &input);
                weights.check(&input, precision, &out, multiplier.name());
            }
        }
    }
}

#[test]
fn the_largest_quants_and_activations_do_not_overflow() {
    let mut pool = Pool::new(1);
    for &format in Format::ALL.iter().filter(|format| !format.is_float()) {
        // The last pair gives Q6_K, whose scales follow 192 bytes of quants, the lowest of both.
        for fills in [[0x00; 2], [0x7f; 2], [0x80; 2], [0xff; 2], [0x00, 0x80]] {
            // Bytes of 0x3c stand in for whichever ones keep the scales from being ordinary numbers.
            let mut block = vec![0x3c; format.block_bytes()];
            let mut values = vec![0.0_f32; format.block_values()];
            for index in 0..block.len() {
                block[index] = fills[usize::from(index >= 192)];
                dequantize(format, &block, &mut values);
                if !values.iter().all(|value| value.is_finite()) || values.iter().all(|value| value.abs() < 1e-30) {
                    block[index] = 0x3c;
                }
            }
            dequantize(format, &block, &mut values);
            let blocks = 256 / values.len();
            let padded = [vec![0; 2], block.repeat(blocks)].concat();
            let weights = Weights { format, columns: 256, rows: 1, padded, values: values.repeat(blocks) };
            let input = [[1.0; 256], [-1.0; 256]].concat();
            for (mut multiplier, precision) in multipliers() {
                let out = matmul(&mut multiplier, &mut pool, weights.matrix(), &input);
                weights.check(&input, precision, &out, multiplier.name());
            }
        }
    }
}

#[test]
fn every_nvfp4_scale_is_read_as_in_the_plain_decoder() {
    // One scale to a row, so that no large one hides a small one's error.
    let (format, mut rng) = (Format::Nvfp4, Rng::with_seed(8));
    let mut padded = vec![0; 2 + 256 * format.block_bytes()];
    rng.fill(&mut padded);
    padded[2..].chunks_mut(format.block_bytes()).zip(0..=255).for_each(|(block, scale)| block[..4].fill(scale));
    let mut values = vec![0.0; 256 * 64];
    dequantize(format, &padded[2..], &mut values);
    let (weights, input) = (Weights { format, columns: 64, rows: 256, padded, values }, activations(&mut rng, 64));
    for (mut multiplier, precision) in multipliers() {
        let out = matmul(&mut multiplier, &mut Pool::new(1), weights.matrix(), &input);
        weights.check(&input, precision, &out, multiplier.name());
    }
}

#[test]
fn a_result_does_not_depend_on_the_batch_or_the_threads() {
    let (mut rng, mut one, mut three) = (Rng::with_seed(2), Pool::new(1), Pool::new(3));
    for &format in Format::ALL {
        let columns = if format.block_values() == 256 { 768 } else { 640 };
        let (weights, input) = (Weights::random(&mut rng, format, 70, columns), activations(&mut rng, 57 * columns));
        for (mut multiplier, _) in multipliers() {
            let together = matmul(&mut multiplier, &mut three, weights.matrix(), &input);
            let mut first = 0;
            for tokens in 1..=9 {
                let batch = &input[first * columns..][..tokens * columns];
                let apart = matmul(&mut multiplier, &mut one, weights.matrix(), batch);
                assert_eq!(apart, together[first * 70..][..tokens * 70], "{} {format} {tokens}", multiplier.name());
                first += tokens;
            }
        }
    }
}

#[test]
fn matrices_of_different_formats_share_an_input() {
    let (mut rng, mut pool) = (Rng::with_seed(3), Pool::new(2));
    let all: Vec<_> =
        Format::ALL.iter().zip(1..).map(|(&format, rows)| Weights::random(&mut rng, format, rows, 512)).collect();
    let input = activations(&mut rng, 2 * 512);
    for (mut multiplier, precision) in multipliers() {
        let mut outs: Vec<_> = all.iter().map(|weights| vec![f32::NAN; 2 * weights.rows]).collect();
        let mut products: Vec<_> =
            all.iter().zip(&mut outs).map(|(weights, out)| (weights.matrix(), &mut out[..])).collect();
        multiplier.matmul(&mut pool, &input, &mut products);
        all.iter().zip(&outs).for_each(|(weights, out)| weights.check(&input, precision, out, multiplier.name()));
    }
}

#[test]
fn zero_tiny_and_broken_activations_stay_what_they_are() {
    let (weights, mut pool) = (Weights::random(&mut Rng::with_seed(4), Format::Q8_0, 1, 64), Pool::new(1));
    let mut input = [[0.0; 64], [1e-42; 64], [1.0; 64], [1.0; 64]];
    (input[2][40], input[3][9]) = (f32::NAN, f32::INFINITY);
    for (mut multiplier, _) in multipliers() {
        let out = matmul(&mut multiplier, &mut pool, weights.matrix(), input.as_flattened());
        assert!(out[0] == 0.0 && out[1].abs() < 1e-30 && out[2].is_nan() && !out[3].is_finite(), "{out:?}");
    }
}

/// Puts the weights against a page that cannot be read, on each side in turn.
#[cfg(unix)]
#[test]
fn kernels_read_nothing_outside_the_matrix() {
    const ROOM: usize = 128 * 1024;
    // SAFETY: a fresh private mapping, of which the middle third is made usable. It is never unmapped.
    let room = unsafe {
        let start =
            libc::mmap(std::ptr::null_mut(), 3 * ROOM, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANON, -1, 0);
        assert_ne!(start, libc::MAP_FAILED);
        assert_eq!(libc::mprotect(start.add(ROOM), ROOM, libc::PROT_READ | libc::PROT_WRITE), 0);
        std::slice::from_raw_parts_mut(start.add(ROOM).cast::<u8>(), ROOM)
    };
    let (mut rng, mut pool) = (Rng::with_seed(5), Pool::new(1));
    for &format in Format::ALL {
        for (columns, rows) in widths(format).flat_map(|columns| [(columns, 1), (columns, 5)]) {
            let (weights, input) = (Weights::random(&mut rng, format, rows, columns), activations(&mut rng, columns));
            let source = weights.matrix().bytes;
            for first in [0, ROOM - source.len()] {
                let bytes = &mut room[first..][..source.len()];
                bytes.copy_from_slice(source);
                for (mut multiplier, precision) in multipliers() {
                    let out = matmul(&mut multiplier, &mut pool, Matrix { bytes, ..weights.matrix() }, &input);
                    weights.check(&input, precision, &out, multiplier.name());
                }
            }
        }
    }
}

fn job<'a>([gate, up, down]: &'a [Weights; 3], uses: &'a [Use]) -> ExpertJob<'a> {
    ExpertJob { gate: gate.matrix(), up: up.matrix(), down: down.matrix(), scales: [0.5, 2.0, 0.125], uses }
}

fn expert(rng: &mut Rng, [gate, up, down]: [Format; 3], hidden: usize) -> [Weights; 3] {
    [(gate, hidden, 512), (up, hidden, 512), (down, 512, hidden)]
        .map(|(format, rows, columns)| Weights::random(rng, format, rows, columns))
}

#[test]
fn experts_equal_their_three_products() {
    use Format::*;
    let mut rng = Rng::with_seed(6);
    let experts = [
        (expert(&mut rng, [Q2_0; 3], 320), 1),
        (expert(&mut rng, [Q8_0; 3], 32), 0),
        (expert(&mut rng, [Iq3S, Q4K, Iq4Nl], 96), 70),
        (expert(&mut rng, [Bf16, Q8_0, F16], 21), 3),
        (expert(&mut rng, [Q2_0; 3], 64), 2),
    ];
    let input = activations(&mut rng, 80 * 512);
    let mut output_rows: Vec<u32> = (0..90).collect();
    rng.shuffle(&mut output_rows);
    let mut next_use = || Use { input_row: rng.u32(..80), output_row: output_rows.pop().unwrap() };
    let uses: Vec<Vec<Use>> = experts.iter().map(|(_, count)| (0..*count).map(|_| next_use()).collect()).collect();
    let jobs: Vec<_> = experts.iter().zip(&uses).map(|((weights, _), uses)| job(weights, uses)).collect();

    let mut pools = [1, 2, 7].map(Pool::new);
    for (mut multiplier, _) in multipliers() {
        let mut expected = vec![-1.0; 90 * 512];
        for job in &jobs {
            for visit in job.uses {
                let mut times = |matrix, input: &[f32]| matmul(&mut multiplier, &mut pools[0], matrix, input);
                let row = &input[visit.input_row as usize * 512..][..512];
                let (gate, up) = (times(job.gate, row), times(job.up, row));
                // The scales are powers of two, so it changes no bit where they are applied.
                let pairs = gate.iter().zip(up).map(|(gate, up)| (gate * job.scales[0], up * job.scales[1]));
                let hidden: Vec<_> = pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
                let out: Vec<_> = times(job.down, &hidden).iter().map(|value| value * job.scales[2]).collect();
                expected[visit.output_row as usize * 512..][..512].copy_from_slice(&out);
            }
        }
        // A few uses are shared out in another way than many.
        let few: Vec<_> = jobs.iter().copied().filter(|job| job.uses.len() < 70).collect();
        let plans = [vec![&jobs[..]], vec![&few, &jobs[2..3]]];
        for (pool, calls) in (0..pools.len()).flat_map(|pool| plans.iter().map(move |calls| (pool, calls))) {
            let (pool, mut out) = (&mut pools[pool], vec![-1.0; 90 * 512]);
            for jobs in calls {
                pool.read_ahead(jobs.iter().flat_map(|job| [job.gate, job.up, job.down]));
                assert!(pool.keep_reading(), "every gate has rows for the caller");
                multiplier.experts(pool, &input, jobs, &mut out);
                assert!(!pool.keep_reading());
            }
            assert!(out == expected, "{} on {} threads", multiplier.name(), pool.threads());
        }
    }
}

#[test]
#[should_panic(expected = "two uses write output row 0")]
fn experts_refuse_to_race_for_a_row() {
    let weights = expert(&mut Rng::with_seed(7), [Format::Q8_0; 3], 32);
    let jobs = [job(&weights, &[Use { input_row: 0, output_row: 0 }; 2])];
    Multiplier::new(Precision::Tuned).experts(&mut Pool::new(1), &[0.0; 512], &jobs, &mut [0.0; 512]);
}

#[test]
#[should_panic(expected = "2 x 32 Q8_0 takes 68 bytes, not 67")]
fn a_short_matrix_is_refused() {
    let matrix = Matrix { format: Format::Q8_0, columns: 32, rows: 2, bytes: &[0; 67] };
    matmul(&mut Multiplier::new(Precision::Tuned), &mut Pool::new(1), matrix, &[0.0; 32]);
}
