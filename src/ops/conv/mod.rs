//! The causal depthwise convolution of kernels/conv/causal.cu, and its state.

mod cpu;

pub(crate) use cpu::LONGEST_CONV;

use crate::cuda::params::{Half, Ptr};
use crate::cuda::{Kernel, KernelSpec, Kernels, Launcher};
use crate::host::error::Result;
use crate::ops::sequences::pieces::Pieces;
use crate::ops::sequences::slots::{Formats, Slots, View};

const THREADS: usize = 64;

device_struct! {
    /// Each channel's last `columns` inputs, oldest first. Strides count values.
    #[derive(Clone, Copy, Default)]
    pub struct ConvPool {
        pub base: Ptr<u8>,
        pub slot_stride: i64,
        pub channel_stride: i64,
        pub column_stride: i64,
        pub columns: i32,
        pub is_f32: i32,
        /// Whether, in every pool of the call, each four channels are eight adjacent and aligned bytes.
        pub is_packed: i32,
    }
}

device_struct! {
    #[derive(Clone, Copy, Default)]
    pub struct Convolution {
        /// The channels come in three parts, each from its entry of `firsts` on.
        pub inputs: [View; 3],
        pub firsts: [i32; 3],
        pub channels: i32,
        /// `[channels][width]`.
        pub weight: Ptr<Half>,
        pub bias: Ptr<Half>,
        pub pool: ConvPool,
    }
}

device_struct! {
    struct CausalConvParams {
        slots: Slots,
        pieces: Pieces,
        conv: Convolution,
        outputs: [View; 3],
    }
}

impl ConvPool {
    /// Takes note of a pool with this layout, which the call also uses.
    pub fn including(self, base: Ptr<u8>, slot_stride: i64) -> Self {
        let aligned = base.address().is_multiple_of(8) && slot_stride % 4 == 0;
        Self { is_packed: self.is_packed & i32::from(aligned), ..self }
    }
}

pub struct CausalConv(Kernel);

impl CausalConv {
    pub fn new(kernels: &mut Kernels, formats: &Formats) -> Self {
        let spec = KernelSpec::new("causal_conv", "conv/causal.cu", THREADS, 0);
        Self(kernels.add(spec.with_half(formats.half).with_slots(formats).using::<CausalConvParams>()))
    }

    /// Writes each part's results to its view, and the new state to the destination slots.
    ///
    /// # Safety
    /// All buffers must be device memory in rows aligned to 16 that stays valid until the work is done.
    pub unsafe fn launch(
        &self,
        launcher: &mut Launcher,
        slots: Slots,
        (pieces, count): (Pieces, usize),
        conv: Convolution,
        outputs: [View; 3],
    ) -> Result {
        let blocks = count * (conv.channels as usize).div_ceil(8 * THREADS);
        // SAFETY: the caller's promise.
        unsafe { launcher.launch(self.0, blocks, arguments!(&CausalConvParams { slots, pieces, conv, outputs })) }
    }
}
