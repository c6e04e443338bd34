//! The plan of kernels/linear/streamed.cu: a product of a few rows, at the speed at which the weights can be read.

use super::MOST_PARTS;
use super::records::OCTET;
use super::stacked::{Ending, Stacked};
use super::stacked_parts::{Part, Weights};
use crate::cuda::{Half, KernelSpec, PLANNED_MULTIPROCESSORS, PORTABLE_SHARED_BYTES, Ptr};
use crate::ops::norm::Rms;
use crate::ops::{Operand, Tensor};
use crate::program::{Builder, Value};

/// The most rows of each instance of the kernel. A row has the same bits in all.
pub const ROW_CLASSES: [usize; 3] = [4, 16, 64];
/// Normed rows must fit in any GPU's shared memory.
const WIDEST_NORMED: usize = 5120;
/// The rows of one tensor-core product.
const STRIP: usize = 16;
/// What a block may take beside its normed rows, however wide they are.
const LEAST_ROOM: usize = 32 << 10;
/// In a tile.
const MOST_OCTETS: usize = 4;

/// Every block norms the rows for itself, which for more would take longer than a kernel of its own.
pub fn most_normed_rows(inputs: usize) -> usize {
    if inputs <= WIDEST_NORMED { ROW_CLASSES[0] } else { 0 }
}

device_struct! {
    struct StreamedParams {
        weights: [Ptr<u8>; MOST_PARTS],
        /// Of each part, and then the number of blocks.
        first_blocks: [i32; MOST_PARTS + 1],
        x: Ptr<u8>,
        gain: Ptr<f32>,
        out: Ptr<u8>,
        rows: i32,
        epsilon: f32,
    }
}

#[derive(Clone, Copy)]
pub struct Streamed {
    pub matrix: Stacked,
    pub weights: Weights,
    pub x: Tensor,
    pub norm: Option<Rms>,
    pub ending: Ending,
    pub out: Tensor,
    /// One of [`ROW_CLASSES`], and with a norm [`most_normed_rows`].
    pub most_rows: usize,
}

/// How the kernel uses a multiprocessor.
struct Occupancy {
    /// The blocks that it launches for each. Those that start beside the previous kernel do not spread evenly, which
    /// with only one costs a tenth of the memory's speed. But every block reads all of x.
    blocks: usize,
    /// The blocks that its registers leave room for.
    resident: usize,
    /// What a block aims to take.
    shared_bytes: usize,
    /// The groups of x that a warp loads at once.
    held_groups: usize,
}

struct Tiling {
    octets: usize,
    /// Of each warp.
    ring_bytes: usize,
    shared_bytes: usize,
}

fn octets(part: &Part) -> usize {
    part.outputs.div_ceil(OCTET)
}

impl Streamed {
    /// They decide the order of each sum, so they follow from the weights alone.
    fn warps(&self) -> usize {
        let runs = self.matrix.inputs.div_ceil(self.most_of_parts(|part| part.format.run()));
        (runs.clamp(4, 8)..=12).min_by_key(|&warps| runs.next_multiple_of(warps)).expect("there are choices")
    }

    fn most_of_parts(&self, of_part: impl Fn(&Part) -> usize) -> usize {
        self.weights.parts().iter().map(of_part).max().expect("a matrix has a part")
    }

    /// The best of those that were timed on an H100.
    fn occupancy(&self) -> Occupancy {
        let usual = Occupancy { blocks: 2, resident: 2, shared_bytes: 54 << 10, held_groups: 6 };
        let is_long_norm = self.norm.is_some() && self.matrix.inputs > 384 * self.warps();
        match (self.weights.is_quantised(), self.most_rows) {
            (_, 17..) => Occupancy { blocks: 1, resident: 1, shared_bytes: PORTABLE_SHARED_BYTES, held_groups: 2 },
            (_, 5..) => usual,
            (true, _) if self.norm.is_some() => usual,
            (true, _) => Occupancy { held_groups: 8, ..usual },
            (false, _) if self.warps() > 9 || is_long_norm => Occupancy { blocks: 3, ..usual },
            (false, _) => Occupancy { blocks: 3, resident: 3, ..usual },
        }
    }

    /// Each part's share of the blocks, as `first_blocks` has them.
    fn first_blocks(&self, most_blocks: usize) -> [i32; MOST_PARTS + 1] {
        let parts = self.weights.parts();
        let all: usize = parts.iter().map(octets).sum();
        // Each share is rounded up.
        let blocks = (most_blocks + 1).saturating_sub(parts.len()).clamp(1, all);
        let share = |part| (octets(part) * blocks).div_ceil(all) as i32;
        std::array::from_fn(|count| parts.iter().take(count).map(share).sum())
    }

    fn tiling(&self, occupancy: &Occupancy) -> Tiling {
        let (inputs, warps, strip) = (self.matrix.inputs, self.warps(), self.most_rows.min(STRIP));
        let normed_row_bytes = (inputs.next_multiple_of(64) + 32) * size_of::<Half>() + Rms::shared_bytes(inputs);
        let normed_bytes = self.norm.map_or(0, |_| self.most_rows * normed_row_bytes);
        let other_bytes = |octets| normed_bytes + warps * octets * strip * OCTET * size_of::<f32>();
        let stage_bytes = |part: &Part, octets| octets * part.format.bytes(OCTET, part.format.run());
        // A thread ends each pair of sums, and a ring has at least two stages.
        let fits = |&octets: &usize| {
            let least_bytes = other_bytes(octets) + 2 * warps * self.most_of_parts(|part| stage_bytes(part, octets));
            4 * octets * strip <= 32 * warps && least_bytes <= occupancy.shared_bytes.max(normed_bytes + LEAST_ROOM)
        };
        let parts = self.weights.parts();
        let blocks = occupancy.blocks * PLANNED_MULTIPROCESSORS + 1 - parts.len();
        let own_octets = parts.iter().map(octets).sum::<usize>().div_ceil(blocks);
        let tiles = own_octets.div_ceil((1..=MOST_OCTETS).rev().find(fits).unwrap_or(1));
        let octets = own_octets.div_ceil(tiles);
        let room = occupancy.shared_bytes.saturating_sub(other_bytes(octets)) / warps;
        let ring_bytes = self.most_of_parts(|part| {
            let (bytes, stages) = (stage_bytes(part, octets), tiles * inputs.div_ceil(part.format.run() * warps));
            (room / bytes).max(2).min(stages) * bytes
        });
        Tiling { octets, ring_bytes, shared_bytes: warps * ring_bytes + other_bytes(octets) }
    }

    fn spec(&self, occupancy: &Occupancy) -> KernelSpec {
        let Self { matrix: Stacked { outputs, inputs, is_gated, .. }, x, norm, ending, out, most_rows, .. } = *self;
        let (Tiling { octets, ring_bytes, shared_bytes }, parts) = (self.tiling(occupancy), self.weights.parts());
        let listed = parts.iter().map(|part| format!("{{{}, {}, {}}}", part.format, part.first, part.outputs));
        KernelSpec::new(format!("streamed_{outputs}x{inputs}"), "linear/streamed.cu", 32 * self.warps(), shared_bytes)
            .with_operand(self.matrix.activations)
            .define("PART_LIST", Vec::from_iter(listed).join(", "))
            .define("K", inputs)
            .define("IN_STRIDE", x.stride)
            .define("OUT_STRIDE", out.stride)
            .define("TOKENS", most_rows)
            .define("OCTETS", octets)
            .define("RING_BYTES", ring_bytes)
            .define("HELD_GROUPS", occupancy.held_groups)
            .define("RESIDENT_BLOCKS", occupancy.resident)
            .define("NORMED", u8::from(norm.is_some()))
            .define("GATED", is_gated)
            .define("WIDE", out.element == Operand::F32)
            .define("ADDS", ending == Ending::Add)
            .using::<StreamedParams>()
    }

    pub fn record(self, b: &mut Builder) {
        let Self { weights, x, norm, out, .. } = self;
        let Rms { gain, epsilon } = norm.unwrap_or(Rms { gain: Value::NONE, epsilon: 0.0 });
        b.step().reads(x).reads_early(gain).writes(out).launch(move |kernels, _| {
            let occupancy = self.occupancy();
            let kernel = kernels.add(self.spec(&occupancy));
            move |frame, launcher| {
                let params = StreamedParams {
                    weights: std::array::from_fn(|index| weights.parts().get(index).map(|part| part.values).into()),
                    first_blocks: self.first_blocks(occupancy.blocks * launcher.multiprocessors()),
                    x: frame.ptr(x.values),
                    gain: frame.ptr(gain),
                    out: frame.ptr(out.values),
                    rows: x.rows(frame) as i32,
                    epsilon,
                };
                // SAFETY: the tensors have the matrix's sizes, and the rows are few enough for the kernel.
                unsafe { launcher.launch(kernel, params.first_blocks[MOST_PARTS] as usize, arguments!(&params)) }
            }
        });
    }
}
