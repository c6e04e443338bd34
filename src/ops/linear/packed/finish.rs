//! From a strip's sums to its results.

#![expect(unsafe_op_in_unsafe_fn, reason = "it is all one kernel, under the rule of `Kernel::run`")]

use super::layout::PANEL;
use super::product::STRIP;
use crate::ops::Activation;
use crate::ops::simd::math::{gelu, silu};
use crate::ops::simd::{Factors, Kernel, Vectors};

/// What a product does with its sums, after adding any bias.
#[derive(Clone, Copy, PartialEq)]
pub enum Finish {
    Store,
    Add,
    /// Stores this of the first part's, times the second part's.
    Gate(Activation),
}

pub struct Results {
    pub finish: Finish,
    /// `[rows][STRIP]`, filled in up to the end of a panel. Only a gate has the second. They are overwritten.
    pub sums: [*mut f32; 2],
    pub rows: usize,
    pub width: usize,
    /// `[rows][width]`
    pub out: *mut f32,
    pub out_stride: usize,
}

impl Kernel for Results {
    const FACTORS: Factors = Factors::Floats;

    #[inline(always)]
    unsafe fn run<V: Vectors>(self) {
        // Choosing outside the loops lets each one keep its constants in registers.
        match self.finish {
            Finish::Store => self.write::<V>(Finish::Store),
            Finish::Add => self.write::<V>(Finish::Add),
            Finish::Gate(Activation::Gelu) => self.write::<V>(Finish::Gate(Activation::Gelu)),
            Finish::Gate(Activation::Silu) => self.write::<V>(Finish::Gate(Activation::Silu)),
            Finish::Gate(activation) => {
                for row in 0..self.rows {
                    for gate in std::slice::from_raw_parts_mut(self.sums[0].add(row * STRIP), self.width) {
                        *gate = activation.apply(*gate);
                    }
                }
                self.write::<V>(Finish::Gate(Activation::Identity))
            }
        }
    }
}

impl Results {
    #[inline(always)]
    unsafe fn write<V: Vectors>(&self, finish: Finish) {
        let Self { sums, rows, width, out, out_stride, .. } = *self;
        let (whole, rest) = (width - width % V::LANES, width % V::LANES);
        for row in 0..rows {
            for column in (0..whole).step_by(V::LANES) {
                Self::vector::<V>(finish, sums, row * STRIP + column, out.add(row * out_stride + column));
            }
        }
        for row in 0..if rest > 0 { rows } else { 0 } {
            let (out, mut last) = (out.add(row * out_stride + whole), [0.0; PANEL]);
            out.copy_to(last.as_mut_ptr(), rest);
            Self::vector::<V>(finish, sums, row * STRIP + whole, last.as_mut_ptr());
            out.copy_from(last.as_ptr(), rest);
        }
    }

    #[inline(always)]
    unsafe fn vector<V: Vectors>(finish: Finish, [sums, values]: [*mut f32; 2], at: usize, out: *mut f32) {
        let sum = V::load(sums.add(at));
        let result = match finish {
            Finish::Store => sum,
            Finish::Add => V::add(V::load(out), sum),
            Finish::Gate(Activation::Gelu) => V::mul(gelu::<V>(sum), V::load(values.add(at))),
            Finish::Gate(Activation::Silu) => V::mul(silu::<V>(sum), V::load(values.add(at))),
            Finish::Gate(_) => V::mul(sum, V::load(values.add(at))),
        };
        V::store(out, result);
    }
}
