//! Element-wise functions, written without branches or library calls so that loops over them vectorise.

const LANES: usize = 16;
/// Adding this leaves the nearest integer in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;
pub const EXP2_TAYLOR: [f32; 7] =
    [1.540_353e-4, 1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2, 1.0];
pub const GELU_LOG2_TAIL: [f32; 7] =
    [2.903_834_8e-5, -7.322_861e-4, 7.953_66e-3, -5.320_491e-2, -0.458_935, -1.151_144_9, -0.999_999_1];

/// Runs `work` compiled for the widest vectors that this CPU has. Mark the closure `#[inline(always)]`.
#[inline(always)]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// A NaN among the values gives a NaN.
pub fn largest_magnitude(values: &[f32]) -> f32 {
    vectorised(
        #[inline(always)]
        || f32::from_bits(values.iter().fold(0, |most, value| value.abs().to_bits().max(most))),
    )
}

#[inline(always)]
fn polynomial<const N: usize>(highest_first: [f32; N], x: f32) -> f32 {
    highest_first[1..].iter().fold(highest_first[0], |sum, coefficient| sum * x + coefficient)
}

/// 2ˣ within 3e-7 of itself, for x up to 126. Below −100 it is zero, which keeps slow subnormals out of later sums.
#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    let bounded = x.clamp(-100.0, 126.0);
    let shifted = bounded + ROUNDER;
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -100.0 { 0.0 } else { power * polynomial(EXP2_TAYLOR, bounded - (shifted - ROUNDER)) }
}

/// The erf form, as in kernels/common/math.cuh.
#[inline(always)]
pub fn gelu(x: f32) -> f32 {
    x.max(0.0) - x.abs() * exp2(polynomial(GELU_LOG2_TAIL, x.abs().min(6.0)))
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp2(-std::f32::consts::LOG2_E * x))
}

/// Within 2e-7 of the sine and the cosine, for an angle up to 2²⁴.
#[inline(always)]
pub fn sin_cos(angle: f32) -> (f32, f32) {
    const WIDE_ROUNDER: f64 = 6_755_399_441_055_744.0;
    const SINE: [f32; 5] = [1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0];
    const COSINE: [f32; 5] = [1.0 / 40_320.0, -1.0 / 720.0, 1.0 / 24.0, -0.5, 1.0];
    let quarters = f64::from(angle) * std::f64::consts::FRAC_2_PI;
    let shifted = quarters + WIDE_ROUNDER;
    let (quadrant, x) =
        (shifted.to_bits() as u32, ((quarters - (shifted - WIDE_ROUNDER)) * std::f64::consts::FRAC_PI_2) as f32);
    let (sin, cos) = (x * polynomial(SINE, x * x), polynomial(COSINE, x * x));
    let (sin, cos) = if quadrant & 1 == 0 { (sin, cos) } else { (cos, -sin) };
    if quadrant & 2 == 0 { (sin, cos) } else { (-sin, -cos) }
}

/// RoPE times `gain`, for heads of `size`. With n frequencies, at most 128, channel j pairs with j + n.
#[inline(always)]
pub fn rotate(heads: &mut [f32], size: usize, position: usize, frequencies: &[f32], gain: f32) {
    let (mut sines, mut cosines) = ([0.0; 128], [0.0; 128]);
    for ((sine, cosine), frequency) in sines.iter_mut().zip(&mut cosines).zip(frequencies) {
        let (sin, cos) = sin_cos(position as f32 * frequency);
        (*sine, *cosine) = (sin * gain, cos * gain);
    }
    for head in heads.chunks_mut(size) {
        let (firsts, seconds) = head.split_at_mut(frequencies.len());
        for (((a, b), sin), cos) in firsts.iter_mut().zip(seconds).zip(&sines).zip(&cosines) {
            (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
        }
    }
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

/// Forms for loops, within a few roundings of the C library's. They keep a NaN.
pub mod branchless {
    use super::{exp2, polynomial};

    #[inline(always)]
    pub fn exp(x: f32) -> f32 {
        exp2(std::f32::consts::LOG2_E * x)
    }

    #[inline(always)]
    pub fn sigmoid(x: f32) -> f32 {
        1.0 / (1.0 + exp(-x))
    }

    /// Its error is absolute.
    #[inline(always)]
    pub fn tanh(x: f32) -> f32 {
        2.0 * sigmoid(2.0 * x) - 1.0
    }

    /// By ln(1 + t) = 2·atanh(t / (2 + t)).
    #[inline(always)]
    pub fn softplus(x: f32) -> f32 {
        const ATANH: [f32; 7] = [1.0 / 13.0, 1.0 / 11.0, 1.0 / 9.0, 1.0 / 7.0, 1.0 / 5.0, 1.0 / 3.0, 1.0];
        let tail = exp(-x.abs());
        let ratio = tail / (2.0 + tail);
        x.max(0.0) + 2.0 * ratio * polynomial(ATANH, ratio * ratio)
    }
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((whole_a, rest_a), (whole_b, rest_b), mut lanes) = (a.as_chunks::<8>(), b.as_chunks::<8>(), [0.0; 8]);
    for (a, b) in whole_a.iter().zip(whole_b) {
        (0..8).for_each(|lane| lanes[lane] += a[lane] * b[lane]);
    }
    lanes.into_iter().chain(rest_a.iter().zip(rest_b).map(|(a, b)| a * b)).sum()
}

/// The tanh form, as in kernels/common/math.cuh.
#[inline(always)]
pub fn gelu_tanh(x: f32) -> f32 {
    x / (1.0 + exp2(-2.0 * 0.797_884_6 * std::f32::consts::LOG2_E * (x + 0.044_715 * x * x * x)))
}

/// 1 / sqrt(mean(x²) + epsilon)
#[inline(always)]
pub fn inverse_rms(x: &[f32], epsilon: f32) -> f32 {
    inverse_root(reduce(x, 0.0, |value| value * value, |a, b| a + b) / x.len() as f32, epsilon)
}

/// A norm's factor. It is NaN if the squares overflowed, which would otherwise pass as a row of zeros.
#[inline(always)]
pub fn inverse_root(squares: f32, epsilon: f32) -> f32 {
    if squares.is_finite() { (squares + epsilon).sqrt().recip() } else { f32::NAN }
}

/// Combines `term` of every value in a fixed order that vectorises. `start` must be neutral or idempotent.
#[inline(always)]
pub fn reduce(values: &[f32], start: f32, term: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (blocks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for block in blocks {
        for (lane, &value) in lanes.iter_mut().zip(block) {
            *lane = combine(*lane, term(value));
        }
    }
    lanes.into_iter().chain(rest.iter().map(|&value| term(value))).fold(start, &combine)
}

/// x = (x − mean) / sqrt(variance + epsilon)
#[inline(always)]
pub fn standardise(x: &mut [f32], epsilon: f32) {
    let mean = reduce(x, 0.0, |value| value, |a, b| a + b) / x.len() as f32;
    let variance = reduce(x, 0.0, |value| (value - mean) * (value - mean), |a, b| a + b) / x.len() as f32;
    let factor = inverse_root(variance, epsilon);
    x.iter_mut().for_each(|value| *value = (*value - mean) * factor);
}

#[inline(always)]
pub fn add_to(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp2_follows_the_library() {
        for step in -100_000..126_000 {
            let x = step as f32 / 1000.0;
            assert!((f64::from(super::exp2(x)) / f64::from(x).exp2() - 1.0).abs() < 3e-7, "{x}");
        }
        assert_eq!(super::exp2(f32::NEG_INFINITY), 0.0);
        assert!(super::exp2(f32::NAN).is_nan());
    }

    #[test]
    fn sin_cos_follows_the_library() {
        for angle in (0..100_000).flat_map(|step| [step as f32 / 5000.0, step as f32 * 167.7]) {
            let ((sin, cos), exact) = (super::sin_cos(angle), f64::from(angle).sin_cos());
            assert!((f64::from(sin) - exact.0).abs().max((f64::from(cos) - exact.1).abs()) < 2e-7, "{angle}");
        }
    }

    #[test]
    fn the_branchless_forms_follow_the_library() {
        use super::branchless::{sigmoid, softplus, tanh};
        for x in (-30_000..30_000).map(|step| step as f32 / 1000.0) {
            let (wide, most) = (f64::from(x), 4e-7 + 1e-7 * f64::from(x.abs()));
            assert!((f64::from(softplus(x)) / wide.exp().ln_1p() - 1.0).abs() < most, "{x}");
            assert!((f64::from(sigmoid(x)) * (1.0 + (-wide).exp()) - 1.0).abs() < most, "{x}");
            assert!((f64::from(tanh(x)) - wide.tanh()).abs() < 3e-7, "{x}");
        }
        assert!([sigmoid, softplus, tanh].iter().all(|function| function(f32::NAN).is_nan()));
    }

    #[test]
    fn gelu_is_the_erf_form() {
        // x·Φ(x) from tables of the normal distribution. The tanh form misses the middle ones by 1e-4 or more.
        for (x, expected) in [(-8.0, 0.0), (-2.0, -0.045_500_264), (0.0, 0.0), (1.0, 0.841_344_7), (3.0, 2.995_950_3)] {
            assert!((super::gelu(x) - expected).abs() < 3e-7, "{x}");
        }
    }
}
