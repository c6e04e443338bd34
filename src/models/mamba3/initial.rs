//! The authors' initial values, from a seed. Each depends only on the seed and on its own place.

use super::parameters::{Part, Tensor};
use crate::host::{Result, try_collect};
use crate::ops::sample::{random_bits, uniform};
use std::ops::Range;

#[derive(Clone, Copy)]
pub struct Initial {
    pub seed: u64,
    /// A head's first time step is log-uniform between these, and at least `dt_floor`.
    pub dt_range: [f32; 2],
    pub dt_floor: f32,
}

impl Initial {
    /// Some of a tensor's values, counted in row-major order.
    pub fn values(&self, tensor: &Tensor, layers: usize, part: Range<usize>) -> Result<Vec<f32>> {
        let seed = random_bits(self.seed, (tensor.layer as u64) << 8 | tensor.part as u64);
        let draws = part
            .map(|index| random_bits(seed, index as u64))
            .map(|bits| [bits as u32, (bits >> 32) as u32].map(uniform));
        match tensor.part {
            Part::Embedding => {
                try_collect(draws.map(|[u, v]| 0.02 * (-2.0 * u.ln()).sqrt() * (std::f32::consts::TAU * v).cos()))
            }
            Part::Input | Part::Head | Part::In | Part::Up | Part::Out | Part::Down => {
                let depth = if matches!(tensor.part, Part::Out | Part::Down) { layers } else { 1 };
                let bound = ((tensor.columns() * depth) as f32).sqrt().recip();
                try_collect(draws.map(|[u, _]| bound * (2.0 * u - 1.0)))
            }
            Part::DtBias => {
                let [least, most] = self.dt_range;
                let steps = draws.map(|[u, _]| (least * (most / least).powf(u)).max(self.dt_floor));
                // The inverse of softplus.
                try_collect(steps.map(|step| step + (-(-step).exp_m1()).ln()))
            }
            Part::InputBias => try_collect(draws.map(|_| 0.0)),
            _ => try_collect(draws.map(|_| 1.0)),
        }
    }
}
