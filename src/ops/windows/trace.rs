//! What the recurrent layers leave of a verify, for its commit.
//!
//! In Gated DeltaNet and in Mamba-2 alike, a token changes a head's state to decay·state + left·rightᵀ, value by value.
//! So a commit that repeats this has the bits of a decode, whatever its division of the work.

use crate::cuda::Ptr;
use crate::ops::contexts::Admitted;
use crate::ops::rows::row_mut;
use crate::program::{Builder, Frame, Value};

#[derive(Clone, Copy)]
pub struct TraceShape {
    pub heads: usize,
    /// A head's state is `[left][right]`.
    pub left: usize,
    pub right: usize,
    /// Of the convolution.
    pub channels: usize,
}

impl TraceShape {
    /// The f32 of one head's update: left, right, the decay, and three to spare.
    pub(super) fn update_floats(&self) -> usize {
        self.left + self.right + 4
    }
}

/// Of all recurrent layers, one after another.
#[derive(Clone, Copy)]
pub struct Trace {
    pub(super) shape: TraceShape,
    pub(super) first: LayerTrace,
    /// From one layer to the next.
    pub(super) layer_floats: usize,
    pub(super) layer_input_bytes: usize,
}

made_of!(Trace: first);

#[derive(Clone, Copy)]
pub struct LayerTrace {
    updates: Value<f32>,
    inputs: Value,
}

made_of!(LayerTrace: updates, inputs);

device_struct! {
    /// A layer's part in a call. Both are null where it leaves no trace.
    pub struct TraceRows {
        /// `[rows][heads]`.
        pub updates: Ptr<f32>,
        /// The convolution's raw inputs: `[rows][channels]`, of the type that its state has.
        pub inputs: Ptr<u8>,
    }
}

impl Builder {
    pub fn trace(&mut self, admitted: Admitted, shape: TraceShape) -> Trace {
        let (rows, layers) = (super::most_rows(self.capacity, admitted.window), admitted.layout.recurrent_layers);
        let layer_floats = rows * shape.heads * shape.update_floats();
        let layer_input_bytes = rows * shape.channels * admitted.layout.value_bytes;
        let (updates, inputs) = (self.value(layers * layer_floats), self.value(layers * layer_input_bytes));
        Trace { shape, first: LayerTrace { updates, inputs }, layer_floats, layer_input_bytes }
    }
}

impl Trace {
    /// `layer` counts only the recurrent ones.
    pub fn of_layer(&self, layer: usize) -> LayerTrace {
        LayerTrace {
            updates: self.first.updates.skip(layer * self.layer_floats),
            inputs: self.first.inputs.skip(layer * self.layer_input_bytes),
        }
    }
}

impl TraceRows {
    pub fn of(trace: Option<LayerTrace>, frame: &Frame) -> Self {
        trace.map_or_else(Self::default, |it| Self { updates: frame.ptr(it.updates), inputs: frame.ptr(it.inputs) })
    }

    /// A head's left, right and decay in one row, if there is a trace.
    ///
    /// # Safety
    /// The rule of `ops::rows`.
    pub unsafe fn update<'a>(&self, shape: TraceShape, row: usize, head: usize) -> Option<&'a mut [f32]> {
        // SAFETY: the caller's promise.
        let whole = || unsafe { row_mut(self.updates, row * shape.heads + head, shape.update_floats()) };
        (!self.updates.is_null()).then(|| &mut whole()[..=shape.left + shape.right])
    }
}
