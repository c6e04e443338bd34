//! What the modulations of a schedule are made of, besides products. Each of a call's sequences is one step of it.

use crate::cuda::{KernelSpec, Ptr};
use crate::ops::math::silu;
use crate::ops::{Operand, Per, Tensor};
use crate::program::{Argument, Builder, Frame};

pub const STEPS_AT_ONCE: usize = 16;
const FREQUENCIES: usize = 128;

pub type Times = [f32; STEPS_AT_ONCE];

device_struct! {
    struct SinusoidParams {
        out: Ptr<f32>,
        times: Times,
        frequencies: [[f32; 32]; FREQUENCIES / 32],
        steps: i32,
    }
}

device_struct! {
    struct SiluParams {
        x: Ptr<f32>,
        out: Ptr<f32>,
        count: i32,
    }
}

impl Builder {
    /// 128 cosines and then 128 sines of 1000·time·10000^(−j/128).
    pub fn sinusoid(&mut self, times: Argument<Times>) -> Tensor {
        let out = self.tensor(Per::Sequence, 2 * FREQUENCIES, Operand::F32);
        // Angles reach tens of thousands, so each rounding shows. These are PyTorch's in f32.
        let frequency = |j: usize| f64::from(-(10000f64.ln() as f32) * j as f32 / FREQUENCIES as f32).exp() as f32;
        let frequencies = std::array::from_fn(|run| std::array::from_fn(|j| frequency(32 * run + j)));
        let params = move |frame: &Frame| SinusoidParams {
            out: frame.ptr(out.values.cast()),
            times: frame.argument(times).map(|time| 1000.0 * time),
            frequencies,
            steps: frame.sequences as i32,
        };
        let compute = |p: &SinusoidParams| {
            // SAFETY: the frame's promise, for the step's only value.
            let rows = unsafe { p.out.buffer(0, p.steps as usize * 2 * FREQUENCIES).as_mut_slice() };
            for (row, time) in rows.chunks_mut(2 * FREQUENCIES).zip(p.times) {
                for (j, frequency) in p.frequencies.as_flattened().iter().enumerate() {
                    (row[FREQUENCIES + j], row[j]) = (time * frequency).sin_cos();
                }
            }
        };
        let spec = KernelSpec::new("flux_sinusoid", "modulation/sinusoid.cu", FREQUENCIES, 0).using::<SinusoidParams>();
        // SAFETY: a block writes the row of one step.
        unsafe { self.step().writes(out).compute_or_kernel(params, compute, spec, |p| [p.steps as usize, 1]) };
        out
    }

    /// For dense rows of f32. `out` is another value than x.
    pub fn silu(&mut self, x: Tensor, out: Tensor) {
        const THREADS: usize = 128;
        let params = move |frame: &Frame| SiluParams {
            x: frame.ptr(x.values.cast()),
            out: frame.ptr(out.values.cast()),
            count: (x.rows(frame) * x.width) as i32,
        };
        let compute = |p: &SiluParams| {
            let [x, out] = [p.x, p.out].map(|values| values.buffer(0, p.count as usize));
            // SAFETY: the frame's promise, for two different values.
            unsafe { out.as_mut_slice().iter_mut().zip(x.as_slice()).for_each(|(out, &x)| *out = silu(x)) };
        };
        let spec = KernelSpec::new("flux_silu", "modulation/silu.cu", THREADS, 0).using::<SiluParams>();
        let blocks = |p: &SiluParams| [(p.count as usize).div_ceil(THREADS), 1];
        // SAFETY: the kernel keeps to the count.
        unsafe { self.step().reads(x).writes(out).compute_or_kernel(params, compute, spec, blocks) };
    }
}
