//! One sequence's state as bytes that any device can load.

use super::Model;
use crate::checkpoint::sealed::{self, Format, Names, Opened};
use crate::cuda::Stream;
use crate::host::{Buffer, Result, try_zeroed};
use crate::models::mamba3::Shape;
use serde::{Deserialize, Serialize};
use std::ops::Range;

const SOURCE: &str = "the saved state";

#[derive(Serialize, Deserialize)]
struct SavedState {
    shape: Shape,
    /// The digest of the weights that made the state. Version 1 has none.
    weights: Option<String>,
}

/// Which weights a state may come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    SameWeights,
    AnyWeights,
}

impl Format for SavedState {
    const NAME: &'static str = "mamba3-state";
    const VERSION: u32 = 2;
}

/// In the order of a layer's pieces.
fn contents(shape: &Shape) -> [(String, Vec<usize>); 4] {
    let (channels, keys) = (shape.head_size, shape.state_size);
    [("ssm", &[channels, keys][..]), ("v", &[channels]), ("k", &[keys]), ("angle", &[shape.angles()])]
        .map(|(name, of_head)| (name.into(), [&[shape.layers, shape.heads()], of_head].concat()))
}

/// Where each layer has some piece in a slot.
fn places(shape: &Shape, piece: usize) -> impl Iterator<Item = Range<usize>> {
    let sizes = shape.state_pieces().map(|size| size * shape.heads());
    let starts = (sizes[..piece].iter().sum()..).step_by(shape.layer_state());
    starts.take(shape.layers).map(move |start| start..start + sizes[piece])
}

impl Model {
    /// Its size is the same before the weights are loaded.
    fn label(&self) -> SavedState {
        SavedState { shape: self.shape, weights: Some(format!("{:032x}", *self.digest())) }
    }

    pub fn saved_state_size(&self) -> usize {
        sealed::size(&self.label(), &contents(&self.shape))
    }

    /// # Safety
    /// `slot` must be one slot in the memory of the model's device.
    pub unsafe fn save_state(&self, slot: Buffer<f32>, bytes: &mut [u8], stream: Stream) -> Result {
        let (shape, device, mut values) = (self.shape, &self.residence.loaded()?.0, try_zeroed(slot.len)?);
        device.check_copy("slot", slot.bytes(), stream)?;
        // SAFETY: the caller's promise.
        unsafe { device.read(slot, &mut values, stream) }?;
        sealed::write((SOURCE, &mut std::io::Cursor::new(bytes)), &self.label(), &contents(&shape), |piece, sink| {
            places(&shape, piece).try_for_each(|place| sink(&values[place]))
        })
    }

    /// # Safety
    /// `slot` must be one slot in the memory of the model's device, which the call may write.
    pub unsafe fn load_state(&self, slot: Buffer<f32>, bytes: &[u8], origin: Origin, stream: Stream) -> Result {
        let (shape, device, mut values) = (&self.shape, &self.residence.loaded()?.0, try_zeroed(slot.len)?);
        device.check_copy("slot", slot.bytes(), stream)?;
        let saved = Opened::<SavedState>::new(Names { source: SOURCE, writer: "m3_state_save" }, bytes)?;
        let label = &saved.label;
        shape.check_same(&label.content.shape, SOURCE)?;
        ensure!(
            label.version == 1 || origin == Origin::AnyWeights || label.content.weights == self.label().weights,
            BadFile,
            "{SOURCE} was made by other weights, so it means nothing to these; start the sequence again, or allow it \
             with m3_state_load_any_weights (in Python, any_weights=True)"
        );
        for (piece, (name, sizes)) in contents(shape).iter().enumerate() {
            let stored = saved.tensor(name, sizes)?.as_chunks().0;
            places(shape, piece)
                .flatten()
                .zip(stored)
                .for_each(|(place, &raw)| values[place] = f32::from_le_bytes(raw));
        }
        // SAFETY: the caller's promise.
        unsafe { device.write(slot, &values, stream) }
    }
}
