//! One token of each sequence through a whole small Mamba-3 model, in one kernel. The CPU has no use for it.

use super::Per;
use super::embed::enter::{Enter, Entered, Entry};
use super::linear::few_rows::{FEW_ROWS, MOST_SHARED_BYTES, token_bytes};
use super::linear::product::padded;
use super::m3_scan::{Mix, Real, Scan, Setup, SmallWeights, States};
use super::norm::{Norm, RmsNorm};
use super::sequences::{BATCH, Method};
use crate::cuda::Ptr;
use crate::program::{Builder, Call, Value};

const THREADS: usize = 512;

device_struct! {
    /// The pointers are the first layer's.
    struct WholeStep {
        enter: Enter,
        mix: Mix,
        last: Norm,
        input: Ptr<Real>,
        in_proj: Ptr<Real>,
        out_proj: Ptr<Real>,
        up: Ptr<Real>,
        down: Ptr<Real>,
        norm: Ptr<f32>,
        mlp_norm: Ptr<f32>,
        matrix_stride: i64,
        vector_stride: i64,
        state_stride: i64,
        layers: i32,
        /// For each block.
        tokens: i32,
    }
}

/// A model, by its first layer's weights and state.
#[derive(Clone, Copy)]
pub struct FusedStep {
    pub entry: Entry,
    /// The features' projection, the mixer's two and the MLP's two.
    pub matrices: [Value<Real>; 5],
    /// Of the norms before the mixer, before the MLP, and at the end.
    pub gains: [Value<f32>; 3],
    pub mixer: SmallWeights,
    /// The values between the layers' matrices, and between their vectors.
    pub strides: [usize; 2],
    pub states: States,
    /// The final norm's results.
    pub normed: Value<Real>,
    pub hidden: Value<f32>,
}

/// Of `Shared` in kernels/m3_step/whole_step.cu.
fn shared_bytes(setup: &Setup) -> usize {
    let shape = &setup.shape;
    let operands = [shape.hidden_size.max(padded(shape.input_size)), shape.inner_size.max(shape.mlp_size)];
    let rows = FEW_ROWS * (shape.hidden_size * size_of::<f32>() + shape.row() * setup.precision.bytes() + 16);
    rows + operands.map(|width| token_bytes(setup, width)).iter().sum::<usize>()
}

/// From how many sequences on one kernel takes a step, if ever. Each of its blocks reads every weight, which is quicker
/// than a launch for each product only while the layers are small.
fn least_sequences(setup: &Setup) -> Option<usize> {
    let shape = &setup.shape;
    let layer_bytes =
        (shape.row() + shape.inner_size + 3 * shape.mlp_size) * shape.hidden_size * setup.precision.bytes();
    let (least, _) = [(0, 256 << 10), (FEW_ROWS + 1, 1 << 20)].into_iter().find(|&(_, most)| layer_bytes <= most)?;
    (least <= setup.capacity.sequences && shared_bytes(setup) <= MOST_SHARED_BYTES).then_some(least)
}

impl Builder {
    /// Everything up to the final norm: as one operation in the steps where that pays, and otherwise `by_layer`.
    pub fn m3_step(&mut self, step: FusedStep, by_layer: impl FnOnce(&mut Self)) {
        let setup = step.entry.seating.setup;
        let Some(least) = least_sequences(&setup).filter(|_| !self.is_cpu()) else { return by_layer(self) };
        let fuses = move |call: &Call| call.sequences >= least && call.argument(BATCH).method == Method::Step;
        self.when(fuses, |b| step.record(b));
        if setup.windows || least > 0 {
            self.when(move |call| !fuses(call), by_layer);
        }
    }
}

impl FusedStep {
    fn record(self, b: &mut Builder) {
        let Self { entry, matrices, gains, mixer, strides, states, normed, hidden } = self;
        let (seating, setup, [norm, mlp_norm, gain]) = (entry.seating, entry.seating.setup, gains);
        // What lies between the operations stays in shared memory.
        let none = Value::NONE;
        let scan = Scan { seating, weights: mixer, projected: none, scanned: none, gated: none, states };
        let last = RmsNorm { seating, residual: Value::NONE, gain };
        let step = scan.step(b).reads(entry.ids).reads([entry.features, entry.bias]).reads(entry.table);
        step.reads(matrices).reads(gains).writes(seating).writes(normed).writes(hidden).launch(move |kernels, _| {
            let spec = setup.spec("whole_step", "m3_step/whole_step.cu", THREADS, shared_bytes(&setup));
            let kernel = kernels.add(spec.using::<WholeStep>());
            move |frame, launcher| {
                let tokens = frame.sequences.div_ceil(launcher.multiprocessors()).clamp(1, FEW_ROWS);
                let [input, in_proj, out_proj, up, down] = matrices.map(|matrix| frame.ptr(matrix));
                let params = WholeStep {
                    enter: entry.params(frame, &Entered::NOTHING, true),
                    mix: scan.params(frame),
                    last: last.params(frame, Per::Token, normed, hidden),
                    input,
                    in_proj,
                    out_proj,
                    up,
                    down,
                    norm: frame.ptr(norm),
                    mlp_norm: frame.ptr(mlp_norm),
                    matrix_stride: strides[0] as i64,
                    vector_stride: strides[1] as i64,
                    state_stride: setup.shape.layer_state() as i64,
                    layers: setup.shape.layers as i32,
                    tokens: tokens as i32,
                };
                launcher.start_early();
                // SAFETY: the strides lead to each later layer's weights and state. The kernel waits before it reads.
                unsafe { launcher.launch(kernel, frame.sequences.div_ceil(tokens), arguments!(&params)) }
            }
        });
    }
}
