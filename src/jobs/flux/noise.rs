//! Standard normal noise from a seed. It is made on the host, so it is the same for either device.

use crate::host::{Result, try_collect};
use std::f64::consts::TAU;
use xxhash_rust::xxh3::xxh3_128_with_seed;

/// By the Box-Muller transform of each index's hash.
pub fn normal(seed: u64, count: usize) -> Result<Vec<f32>> {
    try_collect((0..count).map(|index| {
        let bits = xxh3_128_with_seed(&(index as u64).to_le_bytes(), seed);
        let [radial, angular] = [bits, bits >> 64].map(|word| ((word as u64 >> 12) as f64 + 0.5) / (1u64 << 52) as f64);
        ((-2.0 * radial.ln()).sqrt() * (TAU * angular).cos()) as f32
    }))
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_has_a_normals_moments_and_seeds_do_not_correlate() {
        let [first, second] = [0, 1].map(|seed| super::normal(seed, 100_000).unwrap());
        let mean = |term: &dyn Fn(usize) -> f32| (1..first.len()).map(|at| f64::from(term(at))).sum::<f64>() / 1e5;
        for (power, moment, tolerance) in [(1, 0.0, 0.013), (2, 1.0, 0.018), (4, 3.0, 0.13)] {
            assert!((mean(&|at| first[at].powi(power)) - moment).abs() < tolerance);
        }
        assert!(
            mean(&|at| first[at] * second[at]).abs() < 0.013 && mean(&|at| first[at] * first[at - 1]).abs() < 0.013
        );
    }
}
