//! What the plans of Hopper's scans share (kernels/common/chunk_sm90.cuh).

use super::{Slots, View};
use crate::cuda::{Gpu, Kernel, Launcher, TensorMap};
use crate::host::Result;

/// The channels that one warpgroup carries.
pub const SLICE: usize = 64;
/// Room for a pipeline's barriers.
pub const SIGNAL_BYTES: usize = 1024;

device_struct! {
    /// A scan's three inputs and its output, as TMA sees them.
    pub struct RowMaps {
        maps: [TensorMap; 4],
        /// Whether a sequence's rows begin at its start, and whether it has a place on the map's last axis.
        has_starts: [i32; 4],
        has_sequences: [i32; 4],
    }
}

impl RowMaps {
    /// For views without gaps, each with its number of columns, in boxes of `tokens` rows.
    pub fn new(views: [(View, usize); 4], slots: &Slots, tokens: usize) -> Result<Self> {
        let mut all = Self::default();
        if slots.tokens == 0 {
            // Nothing is copied, and the views may be null.
            return Ok(all);
        }
        for (index, (view, columns)) in views.into_iter().enumerate() {
            assert!(view.gap == 0 && [0, view.token_stride].contains(&view.start_stride));
            let (has_starts, has_sequences) = (view.start_stride != 0, view.sequence_stride != 0);
            let rows = if has_starts { slots.tokens } else { slots.length };
            let (sequences, sequence_stride) =
                if has_sequences { (slots.sequences, view.sequence_stride) } else { (1, view.token_stride) };
            let sizes = [sequences as usize, rows as usize, columns];
            let strides = [view.token_stride as usize, sequence_stride as usize];
            all.maps[index] = TensorMap::ragged_sequences(view.base.address(), sizes, strides, [tokens, SLICE])?;
            all.has_starts[index] = has_starts.into();
            all.has_sequences[index] = has_sequences.into();
        }
        Ok(all)
    }
}

/// A scan whose blocks carry one slice, or two that share their keys. Both give the same bits.
#[derive(Clone, Copy)]
pub struct Pipeline {
    single: Kernel,
    paired: Option<Kernel>,
}

impl Pipeline {
    /// `run` channels in a row share their keys.
    pub fn suits(gpu: &Gpu, keys: usize, run: usize) -> bool {
        gpu.has_hopper_path() && matches!(keys, 64 | 128) && run.is_multiple_of(SLICE)
    }

    /// `None` unless it suits. `kernel` makes the scan for a number of slices.
    pub fn new(gpu: &Gpu, keys: usize, run: usize, mut kernel: impl FnMut(usize) -> Kernel) -> Option<Self> {
        Self::suits(gpu, keys, run)
            .then(|| Self { single: kernel(1), paired: run.is_multiple_of(2 * SLICE).then(|| kernel(2)) })
    }

    /// The kernel and its blocks, for the channels of all sequences and segments together. A block fills a
    /// multiprocessor.
    pub fn choose(&self, launcher: &Launcher, channels: usize) -> (Kernel, usize) {
        let slices = channels / SLICE;
        let paired = self.paired.filter(|_| slices > launcher.multiprocessors());
        paired.map_or((self.single, slices), |paired| (paired, slices / 2))
    }
}
