//! One token of each sequence through a whole small Mamba-3 model, in one kernel. The CPU has no use for it.

use super::embed::enter::Entry;
use super::linear::few_rows::{FEW_ROWS, MOST_SHARED_BYTES, token_bytes};
use super::linear::product::padded;
use super::m3_scan::{Real, Scan, Setup};
use super::norm::RmsNorm;
use super::sequences::{BATCH, Method};
use crate::program::{Builder, Call, Recorded, Value};

const THREADS: usize = 512;

recorded_struct! {
    /// A model, by its first layer's weights and state.
    pub struct FusedStep becomes WholeStep {
        enter: Entry,
        mix: Scan,
        last: RmsNorm,
        input: Value<Real>,
        in_proj: Value<Real>,
        out_proj: Value<Real>,
        up: Value<Real>,
        down: Value<Real>,
        norm: Value<f32>,
        mlp_norm: Value<f32>,
        /// The values between the layers' matrices, their vectors and their states.
        matrix_stride: i64,
        vector_stride: i64,
        state_stride: i64,
        layers: i32,
        /// For each block. The operation's to set.
        tokens: i32,
    }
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
        let setup = step.mix.roster.setup;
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
        let Self { enter, mix, last, input, in_proj, out_proj, up, down, norm, mlp_norm, .. } = self;
        let (setup, step) = (mix.roster.setup, enter.add_to(mix.step(b)).reads([input, in_proj, out_proj, up, down]));
        step.reads([norm, mlp_norm, last.gain]).writes(last.out).writes(last.wide_out).launch(move |kernels, _| {
            let spec = setup.spec("whole_step", "m3_step/whole_step.cu", THREADS, shared_bytes(&setup));
            let kernel = kernels.add(spec.using::<WholeStep>());
            move |frame, launcher| {
                let tokens = frame.sequences.div_ceil(launcher.multiprocessors()).clamp(1, FEW_ROWS);
                let params = WholeStep { tokens: tokens as i32, ..self.param(frame) };
                launcher.start_early();
                // SAFETY: the strides lead to each later layer's weights and state. The kernel waits before it reads.
                unsafe { launcher.launch(kernel, frame.sequences.div_ceil(tokens), arguments!(&params)) }
            }
        });
    }
}
