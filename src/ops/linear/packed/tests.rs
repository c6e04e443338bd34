//! Seeded products in every format and on every instruction set of this CPU, against sums in f64.

use super::layout::{Format, PANEL, pack_groups};
use super::{Finish, Packed, Part, Product, room_bytes};
use crate::checkpoint::{Blocks, GROUP, Group};
use crate::host::{Buffer, Precision};
use crate::ops::Activation;
use crate::ops::seeded::{Seeded, in_threads};
use crate::ops::simd::Isa;
use half::{bf16, f16};

const BLOCKS: [Blocks; 6] = [Blocks::Q8_0, Blocks::Q4_0, Blocks::Q5_0, Blocks::Q4K, Blocks::Q5K, Blocks::Q6K];
const ROUNDINGS: [Precision; 3] = [Precision::F32, Precision::Bf16, Precision::Int8];

fn formats() -> Vec<Format> {
    [Format::F32, Format::F16, Format::Bf16].into_iter().chain(BLOCKS.map(Format::Blocks)).collect()
}

fn buffer<T>(values: &mut [T]) -> Buffer<T> {
    Buffer::new(values.as_mut_ptr() as usize, values.len())
}

/// Any bytes are a block, apart from its factors.
fn random_groups(random: &mut Seeded, blocks: Blocks, inputs: usize) -> Vec<Group> {
    let mut groups = Vec::new();
    for _ in 0..inputs / blocks.values() {
        let bytes = Vec::from_iter((0..blocks.bytes()).map(|_| random.below(256) as u8));
        let size = 1.0 / (blocks.values() << blocks.bits()) as f32;
        let [d, dmin] = [size, 0.01].map(|size| f16::from_f32(size * random.float()));
        groups.extend((0..blocks.values() / GROUP).map(|index| Group { d, dmin, ..blocks.group(&bytes, index) }));
    }
    groups
}

struct Case {
    matrix: Packed,
    /// What the matrix points to.
    _panels: Vec<Vec<u8>>,
    weights: Vec<Vec<f32>>,
    bias: Vec<f32>,
    gate: Option<Activation>,
}

impl Case {
    fn new(random: &mut Seeded, parts: &[(Format, usize)], inputs: usize, rounding: Precision) -> Self {
        let (mut matrix, mut all, mut weights) = (Packed { parts: [None; 4], inputs, rounding }, vec![], vec![]);
        for (place, &(format, outputs)) in matrix.parts.iter_mut().zip(parts) {
            let bytes = format.panel_bytes(inputs);
            let mut panels = vec![0; outputs.div_ceil(PANEL) * bytes];
            for output in 0..outputs {
                let (panel, lane) = (&mut panels[output / PANEL * bytes..][..bytes], output % PANEL);
                // Every plain format holds these exactly.
                let mut row = Vec::from_iter((0..inputs).map(|_| (random.float() * 128.0).round() / 128.0));
                let halves = |round: fn(f32) -> [u8; 2]| Vec::from_iter(row.iter().copied().map(round));
                match format {
                    Format::F32 => format.pack::<4>(panel, lane, bytemuck::cast_slice(&row)),
                    Format::F16 => format.pack(panel, lane, &halves(|value| f16::from_f32(value).to_le_bytes())),
                    Format::Bf16 => format.pack(panel, lane, &halves(|value| bf16::from_f32(value).to_le_bytes())),
                    Format::Blocks(blocks) => {
                        let groups = random_groups(random, blocks, inputs);
                        pack_groups(blocks, panel, lane, &groups);
                        row = groups.iter().flat_map(|group| group.widen(blocks)).collect();
                    }
                }
                weights.push(row);
            }
            *place = Some(Part { format, outputs, panels: buffer(&mut panels) });
            all.push(panels);
        }
        Self { matrix, _panels: all, weights, bias: Vec::new(), gate: None }
    }

    /// Of that format first, and of others after it.
    fn random(random: &mut Seeded, format: Format, rounding: Precision) -> Self {
        let unit = |format| if let Format::Blocks(blocks) = format { Blocks::values(blocks) } else { 1 };
        let inputs = unit(format) * (1 + random.below(768 / unit(format)));
        let others = Vec::from_iter(formats().into_iter().filter(|&other| inputs.is_multiple_of(unit(other))));
        let gate = [Activation::Silu, Activation::Gelu, Activation::GeluTanh].get(random.below(6)).copied();
        let mut parts = vec![(format, 1 + random.below(140))];
        for _ in 0..if gate.is_some() { 1 } else { random.below(4) } {
            parts.push((others[random.below(others.len())], gate.map_or(1 + random.below(40), |_| parts[0].1)));
        }
        let case = Self::new(random, &parts, inputs, rounding);
        let biases = random.below(2) * case.weights.len();
        Self { bias: random.floats(biases), gate, ..case }
    }

    fn results(&self) -> usize {
        self.weights.len() / if self.gate.is_some() { 2 } else { 1 }
    }

    /// The rows lie between NaNs, which must neither be read nor overwritten.
    fn product(&self, isa: Isa, rows: &[Vec<f32>], added: Option<f32>) -> Vec<Vec<f32>> {
        let (width, padded) = (self.results(), |row: &[f32]| [row, &[f32::NAN; 3]].concat());
        let x = Vec::from_iter(rows.iter().flat_map(|row| padded(row)));
        let mut out = padded(&vec![added.unwrap_or(f32::NAN); width]).repeat(rows.len());
        let mut room = vec![f32::NAN; room_bytes(&self.matrix, rows.len()) / 4];
        let product = Product {
            isa,
            matrix: &self.matrix,
            bias: &self.bias,
            finish: self.gate.map_or(if added.is_some() { Finish::Add } else { Finish::Store }, Finish::Gate),
            rows: rows.len(),
            x: &x,
            x_stride: self.matrix.inputs + 3,
            room: buffer(&mut room).bytes(),
            out: buffer(&mut out),
            out_stride: width + 3,
        };
        // SAFETY: the buffers are this function's own vectors, and the case holds the panels.
        unsafe { product.compute() };
        assert!(out.chunks(width + 3).all(|row| row[width..].iter().all(|value| value.is_nan())));
        out.chunks(width + 3).map(|row| row[..width].to_vec()).collect()
    }

    /// Each result, and the size of the terms that it is made of.
    fn expected(&self, isa: Isa, row: &[f32]) -> Vec<(f64, f64)> {
        let pairs = Vec::from_iter(row.iter().map(|&value| bf16::from_f32(value).to_f32()));
        let bytes = Vec::from_iter(row.chunks(16).flat_map(|run| {
            let largest = run.iter().fold(1e-30, |largest, value| value.abs().max(largest));
            run.iter().map(move |value| (value * (127.0 / largest)).round_ties_even() * (largest / 127.0))
        }));
        let formats = self.matrix.parts().flat_map(|part| std::iter::repeat_n(part.format, part.outputs));
        let sums = Vec::from_iter(self.weights.iter().zip(formats).enumerate().map(|(output, (weights, format))| {
            let x = match (self.matrix.rounding, format) {
                (Precision::Int8, Format::Blocks(_)) => &bytes,
                (Precision::Bf16, Format::Bf16) if isa.has_pairs() => &pairs,
                _ => row,
            };
            let terms = weights.iter().zip(x).map(|(&weight, &x)| f64::from(weight) * f64::from(x));
            let terms = terms.chain(self.bias.get(output).map(|&bias| bias.into()));
            terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()))
        }));
        let Some(activation) = self.gate else { return sums };
        let gated = |(gate, value): (&(f64, f64), &(f64, f64))| {
            let activated = f64::from(activation.apply(gate.0 as f32));
            (activated * value.0, gate.1 * value.0.abs() + activated.abs() * value.1)
        };
        sums.iter().zip(&sums[self.results()..]).map(gated).collect()
    }
}

fn bits(rows: &[Vec<f32>]) -> Vec<u32> {
    rows.iter().flatten().map(|value| value.to_bits()).collect()
}

fn each_case(seed: u64, repeats: usize, check: impl Fn(&mut Seeded, &Case, Isa, &str)) {
    let random = &mut Seeded(seed);
    for format in formats().repeat(repeats) {
        for rounding in ROUNDINGS {
            let case = Case::random(random, format, rounding);
            Isa::all().for_each(|isa| check(random, &case, isa, &format!("{format:?}, {rounding:?}, {isa:?}")));
        }
    }
}

#[test]
fn results_are_the_sums_of_the_rounded_inputs() {
    each_case(1, 4, |random, case, isa, name| {
        let rows = Vec::from_iter((0..1 + random.below(13)).map(|_| random.floats(case.matrix.inputs)));
        let added = (case.gate.is_none() && random.below(2) == 0).then_some(0.25);
        for (row, results) in rows.iter().zip(case.product(isa, &rows, added)) {
            for (result, (sum, size)) in results.into_iter().zip(case.expected(isa, row)) {
                let added = f64::from(added.unwrap_or(0.0));
                assert!((f64::from(result) - added - sum).abs() <= 1e-6 * (size + added), "{name}: {result}, {sum}");
            }
        }
    });
}

#[test]
fn a_row_has_the_same_bits_alone_and_among_others_on_any_threads() {
    each_case(2, 1, |random, case, isa, name| {
        let count = [2, 5, 9, 16, 107][random.below(5)];
        let rows = Vec::from_iter((0..count).map(|_| random.floats(case.matrix.inputs)));
        let together = in_threads(3, || case.product(isa, &rows, None));
        let alone = in_threads(1, || Vec::from_iter(rows.chunks(1).flat_map(|row| case.product(isa, row, None))));
        assert!(bits(&together) == bits(&alone), "{name}");
    });
}

#[test]
fn rows_past_the_first_band_are_like_the_others() {
    let random = &mut Seeded(3);
    for rounding in ROUNDINGS {
        let case = Case::new(random, &[(Format::Bf16, 5), (Format::Blocks(Blocks::Q4_0), 20)], 64, rounding);
        let rows = Vec::from_iter((0..1700).map(|_| random.floats(64)));
        let in_pieces = Vec::from_iter(rows.chunks(50).flat_map(|rows| case.product(Isa::best(), rows, None)));
        assert!(bits(&case.product(Isa::best(), &rows, None)) == bits(&in_pieces), "{rounding:?}");
    }
}

#[test]
fn an_input_that_is_not_finite_spoils_its_own_row_and_no_other() {
    each_case(4, 1, |random, case, isa, name| {
        let mut rows = vec![vec![0.0; case.matrix.inputs]; 4];
        rows[0][random.below(case.matrix.inputs)] = f32::from_bits(u32::MAX);
        rows[2][random.below(case.matrix.inputs)] = f32::INFINITY;
        for (index, results) in case.product(isa, &rows, None).iter().enumerate() {
            assert!(results.iter().all(|result| result.is_finite() == (index % 2 == 1)), "{name}: row {index}");
        }
    });
}

#[test]
fn the_largest_integers_do_not_saturate() {
    for (blocks, isa) in BLOCKS.into_iter().flat_map(|blocks| Isa::all().map(move |isa| (blocks, isa))) {
        let case = Case::new(&mut Seeded(5), &[(Format::Blocks(blocks), 2)], 256, Precision::Int8);
        let groups = [0, u8::MAX >> (8 - blocks.bits())].map(|integer| Group {
            integers: [integer; GROUP],
            d: f16::ONE,
            scales: [1; 2],
            ..Group::default()
        });
        // SAFETY: the case holds the panel, and nothing else touches it.
        let panel = unsafe { case.matrix.parts[0].unwrap().panels.as_mut_slice() };
        (0..2).for_each(|lane| pack_groups(blocks, panel, lane, &[groups[lane]; 8]));
        let rows = [127.0, -127.0].map(|x| vec![x; 256]);
        let expected = rows.each_ref().map(|row| groups.map(|group| 256.0 * row[0] * group.widen(blocks)[0]));
        assert_eq!(case.product(isa, &rows, None), expected, "{blocks:?}, {isa:?}");
    }
}

#[test]
fn a_row_is_looked_up_as_it_was_packed() {
    each_case(6, 1, |_, case, _, name| {
        for (output, expected) in case.weights.iter().enumerate() {
            let mut row = vec![f32::NAN; case.matrix.inputs];
            // SAFETY: the case holds the panels.
            unsafe { case.matrix.widen_row(output, &mut row) };
            assert_eq!(&row, expected, "{name}");
        }
    });
}

#[test]
fn a_panel_is_hardly_larger_than_its_rows_in_a_file() {
    for blocks in BLOCKS {
        for count in 1..40 {
            let ratio = Format::Blocks(blocks).panel_bytes(count * blocks.values()) as f32
                / (PANEL * count * blocks.bytes()) as f32;
            assert!(ratio <= if count == 1 { 1.12 } else { 1.04 }, "{blocks:?}, {count}");
        }
    }
}
