//! Applies the accepted part of a trace to the states of all recurrent layers, and to those of their convolutions.

use super::{Trace, TraceRows, TraceShape, WINDOWS};
use crate::cuda::{KernelSpec, Ptr};
use crate::host::parallel;
use crate::ops::contexts::{Admitted, Contexts, Extent, POOL};
use crate::ops::math::vectorised;
use crate::ops::rows::{row, row_mut};
use crate::program::{Builder, Frame};

const THREADS: usize = 256;
/// A thread takes so many runs of four values.
const FOURS: usize = 4;

device_struct! {
    struct Commit {
        contexts: Contexts,
        counts: Ptr<i32>,
        /// The first layer's.
        trace: TraceRows,
        /// The offsets in a slot of the first layer's two states.
        state: i64,
        conv: i64,
        /// From one layer to the next: in a slot, among the updates, and among the inputs.
        layer_bytes: i64,
        layer_floats: i64,
        layer_input_bytes: i64,
        layers: i32,
        /// The inputs that a convolution keeps of each channel.
        columns: i32,
    }
}

impl Builder {
    pub(super) fn commit_trace(&mut self, admitted: Admitted, trace: Trace) {
        let (layout, shape) = (admitted.layout, trace.shape);
        let params = move |frame: &Frame| Commit {
            contexts: admitted.get(frame),
            counts: frame.argument(WINDOWS).counts,
            trace: TraceRows::of(Some(trace.first), frame),
            state: layout.state(0) as i64,
            conv: layout.conv(0) as i64,
            layer_bytes: (layout.state(1) - layout.state(0)) as i64,
            layer_floats: trace.layer_floats as i64,
            layer_input_bytes: trace.layer_input_bytes as i64,
            layers: layout.recurrent_layers as i32,
            columns: (layout.conv_values / shape.channels) as i32,
        };
        let state_blocks = layout.state_values.div_ceil(4 * FOURS * THREADS);
        let layer_blocks = state_blocks + shape.channels.div_ceil(8 * THREADS);
        let spec = KernelSpec::new("commit_trace", "windows/commit.cu", THREADS, 0)
            .define("HEADS", shape.heads)
            .define("LEFT", shape.left)
            .define("RIGHT", shape.right)
            .define("CHANNELS", shape.channels)
            .define("UPDATE_FLOATS", shape.update_floats())
            .define("FOURS", FOURS)
            .define("STATE_BLOCKS", state_blocks)
            .define("LAYER_BLOCKS", layer_blocks)
            .with_contexts()
            .using::<TraceRows>()
            .using::<Commit>();
        let blocks = move |p: &Commit| [p.layers as usize * layer_blocks, p.contexts.sequences as usize];
        let step = self.step().reads(admitted).reads(WINDOWS).reads(trace).writes(POOL);
        // SAFETY: a count is at most its extent's length, for whose rows each layer has left its trace.
        unsafe { step.compute_or_kernel(params, move |p| p.compute(shape), spec, blocks) }
    }
}

/// These follow the rule of `ops::rows`.
impl Commit {
    unsafe fn compute(&self, shape: TraceShape) {
        // SAFETY: the rule of `ops::rows`. Each task has a head, or a convolution, of its own.
        unsafe {
            for (sequence, extent) in self.contexts.extents().iter().enumerate() {
                let kept = Extent { length: self.counts.get(sequence).unwrap_or(0), ..*extent };
                let tasks = if kept.length > 0 { self.layers as usize * (shape.heads + 1) } else { 0 };
                parallel::each(tasks, 1, |task| match (task / (shape.heads + 1), task % (shape.heads + 1)) {
                    (layer, head) if head < shape.heads => self.advance_head(shape, kept, layer, head),
                    (layer, _) => self.advance_conv(shape.channels, kept, layer),
                });
            }
        }
    }

    fn in_slot(&self, kept: Extent, layer: usize, offset: i64) -> Ptr<u8> {
        self.contexts.slot(kept.slot).offset(offset as usize + layer * self.layer_bytes as usize)
    }

    unsafe fn advance_head(&self, shape: TraceShape, kept: Extent, layer: usize, head: usize) {
        let updates = self.trace.updates.offset(layer * self.layer_floats as usize);
        // SAFETY: the rule of `ops::rows`.
        let state = unsafe { row_mut(self.in_slot(kept, layer, self.state), head, shape.left * shape.right) };
        if kept.past == 0 {
            state.fill(0.0);
        }
        for index in kept.rows() {
            // SAFETY: the same.
            let update = unsafe { row(updates, index * shape.heads + head, shape.update_floats()) };
            let ((lefts, rights), decay) = (update.split_at(shape.left), update[shape.left + shape.right]);
            vectorised(
                #[inline(always)]
                || {
                    for (values, left) in state.chunks_mut(shape.right).zip(lefts) {
                        values.iter_mut().zip(rights).for_each(|(value, right)| *value = decay * *value + left * right);
                    }
                },
            );
        }
    }

    unsafe fn advance_conv(&self, channels: usize, kept: Extent, layer: usize) {
        let inputs = self.trace.inputs.offset(layer * self.layer_input_bytes as usize);
        // SAFETY: the rule of `ops::rows`.
        let state = unsafe { row_mut(self.in_slot(kept, layer, self.conv), 0, self.columns as usize * channels) };
        if kept.past == 0 {
            state.fill(0.0);
        }
        let Some(newest) = state.len().checked_sub(channels) else { return };
        for index in kept.rows() {
            state.copy_within(channels.., 0);
            // SAFETY: the same.
            state[newest..].copy_from_slice(unsafe { row(inputs, index, channels) });
        }
    }
}
