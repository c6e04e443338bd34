//! The rule of mod.rs, by sorting.

use super::{DEPTHS_PER_NAT, GOLDEN, Sampling, random_bits, uniform};
use crate::host::Fault;
use crate::ops::sequences::report;
use rayon::prelude::*;

const TOO_DEEP: u32 = 32 * DEPTHS_PER_NAT;

fn nats(depth: u32) -> f32 {
    depth as f32 / DEPTHS_PER_NAT as f32
}

/// The first with the greatest score.
fn best(scores: impl Iterator<Item = (usize, f32)>) -> (usize, f32) {
    scores.fold((0, f32::NEG_INFINITY), |best, next| if next.1 > best.1 || next.1.is_nan() { next } else { best })
}

impl Sampling {
    /// Each thread sorts a row, in a vector that is held twice while it doubles.
    pub fn heap_bytes(&self, threads: usize) -> usize {
        threads.min(self.rows as usize) * 3 * self.vocabulary as usize * size_of::<u32>()
    }

    /// # Safety
    /// All buffers must be host memory of the stated sizes.
    pub unsafe fn compute(&self) {
        let (rows, width) = (self.rows as usize, self.vocabulary as usize);
        // SAFETY: the caller's promise; each row writes only its own token and seed.
        (0..rows).into_par_iter().for_each(|row| unsafe {
            let (logits, seed) = (self.logits.buffer(row * width, width).as_slice(), self.seeds.get(row));
            let (likeliest, top) = best(logits.iter().copied().enumerate());
            self.tokens.buffer(row, 1).as_mut_slice()[0] = match seed {
                _ if !top.is_finite() => {
                    report(self.status, Fault::NonFinite as u32);
                    -1
                }
                Some(seed) => self.draw(logits, top, seed) as i32,
                None => likeliest as i32,
            };
            if let Some(seed) = seed {
                self.seeds.buffer(row, 1).as_mut_slice()[0] = seed.wrapping_add(GOLDEN);
            }
        });
    }

    fn draw(&self, logits: &[f32], top: f32, seed: u64) -> usize {
        let scale = DEPTHS_PER_NAT as f32 / self.temperature;
        let depths = || logits.iter().map(move |logit| ((top - logit) * scale) as u32);
        let mut limit = TOO_DEEP - 1;
        if self.top_k > 0 || self.top_p < 1.0 {
            let mut kept: Vec<_> = depths().filter(|&depth| depth <= limit).collect();
            kept.sort_unstable();
            limit = (self.top_k as usize).checked_sub(1).and_then(|last| kept.get(last).copied()).unwrap_or(limit);
            let weights =
                || kept.iter().take_while(|&&depth| depth <= limit).map(|&depth| f64::from(-nats(depth)).exp());
            let mut missing = weights().sum::<f64>() * f64::from(self.top_p);
            let last = weights().position(|weight| {
                missing -= weight;
                missing <= 0.0
            });
            limit = last.filter(|_| self.top_p < 1.0).map_or(limit, |last| kept[last]);
        }
        let noise = |token: usize| -(-(-uniform((random_bits(seed, token as u64) >> 32) as u32)).ln_1p()).ln();
        let kept = depths().enumerate().filter(|&(_, depth)| depth <= limit);
        best(kept.map(|(token, depth)| (token, noise(token) - nats(depth)))).0
    }
}
