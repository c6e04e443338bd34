//! The rule of mod.rs for one row on the CPU, by sorting.

use super::{DEPTHS_PER_NAT, random_bits, uniform};

const TOO_DEEP: u32 = 32 * DEPTHS_PER_NAT;

fn nats(depth: u32) -> f32 {
    depth as f32 / DEPTHS_PER_NAT as f32
}

/// The first with the greatest score, or one with a NaN.
pub fn best(scores: impl Iterator<Item = (usize, f32)>) -> (usize, f32) {
    scores.fold((0, f32::NEG_INFINITY), |best, next| if next.1 > best.1 || next.1.is_nan() { next } else { best })
}

pub struct Rule {
    /// Above zero.
    pub temperature: f32,
    /// Zero keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
}

impl Rule {
    /// `top` is the greatest of the logits, and finite. `scratch` is at least as long as they are.
    pub fn draw(&self, logits: &[f32], top: f32, seed: u64, scratch: &mut [f32]) -> usize {
        let scale = DEPTHS_PER_NAT as f32 / self.temperature;
        let depths = || logits.iter().map(move |logit| ((top - logit) * scale) as u32);
        let mut limit = TOO_DEEP - 1;
        if self.top_k > 0 || self.top_p < 1.0 {
            let mut kept: &mut [u32] = bytemuck::cast_slice_mut(scratch);
            let count = depths().filter(|&depth| depth <= limit).zip(&mut *kept).map(|(depth, to)| *to = depth).count();
            kept = &mut kept[..count];
            if (1..=kept.len()).contains(&self.top_k) {
                limit = *kept.select_nth_unstable(self.top_k - 1).1;
                let ties = kept[self.top_k..].iter().filter(|&&depth| depth == limit).count();
                kept = &mut kept[..self.top_k + ties];
                kept[self.top_k..].fill(limit);
            }
            kept.sort_unstable();
            let weights = || kept.iter().map(|&depth| f64::from(-nats(depth)).exp());
            let mut missing = weights().sum::<f64>() * f64::from(self.top_p);
            let last = weights().position(|weight| {
                missing -= weight;
                missing <= 0.0
            });
            limit = last.filter(|_| self.top_p < 1.0).map_or(limit, |last| kept[last]);
        }
        limit = limit.min((-self.min_p.ln() * DEPTHS_PER_NAT as f32) as u32);
        let noise = |token: usize| -(-(-uniform((random_bits(seed, token as u64) >> 32) as u32)).ln_1p()).ln();
        let kept = depths().enumerate().filter(|&(_, depth)| depth <= limit);
        best(kept.map(|(token, depth)| (token, noise(token) - nats(depth)))).0
    }
}
