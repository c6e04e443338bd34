//! The convolution as a kernel of its own.

use super::{Conv, Convolution};
use crate::cuda::KernelSpec;
use crate::ops::sequences::{Formats, PieceList, Pieces, Rows, Slots, State, View};
use crate::ops::windows::{LayerTrace, TraceRows};
use crate::program::Builder;

const THREADS: usize = 64;

device_struct! {
    struct CausalConvParams {
        slots: Slots,
        pieces: Pieces,
        conv: Convolution,
        outputs: [View; 3],
        trace: TraceRows,
    }
}

impl Builder {
    /// Writes each part's results to its rows, and the new state to the destination slots. With a trace, the raw
    /// inputs go there instead.
    pub(in crate::ops) fn convolve_pieces(
        &mut self,
        list: PieceList,
        conv: Conv,
        (state, formats): (State, Formats),
        outputs: [Rows; 3],
        trace: Option<LayerTrace>,
    ) {
        self.step().reads(list).reads(conv).updates(state).writes(outputs).writes(trace).launch(move |kernels, _| {
            let spec = KernelSpec::new("causal_conv", "conv/causal.cu", THREADS, 0);
            let spec = spec.define("TRACED", trace.is_some()).using::<TraceRows>();
            let kernel = kernels.add(spec.with_half(formats.half).with_slots(&formats).using::<CausalConvParams>());
            move |frame, launcher| {
                let (slots, pieces, count) = list.get(frame);
                let conv = conv.get(frame, state.pools(frame).conv);
                let params = CausalConvParams {
                    slots,
                    pieces,
                    conv,
                    outputs: outputs.map(|rows| rows.view(frame)),
                    trace: TraceRows::of(trace, frame),
                };
                let blocks = count * (conv.channels as usize).div_ceil(8 * THREADS);
                // SAFETY: the pieces lie within the call's rows, which are aligned to 16.
                unsafe { launcher.launch(kernel, blocks, arguments!(&params)) }
            }
        });
    }
}
