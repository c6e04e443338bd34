//! One head's gradient, and its recurrence a token at a time, which finds that gradient's states again. With k and q
//! the head's B and C after their norm, bias and rotation:
//!
//! ```text
//! S = α·(S + w·x_before·k_beforeᵀ) + γ·x·kᵀ        α = exp(A·Δ), γ = λ·Δ, w = (1 − λ)·Δ
//! y = S·q + D·x
//! ```

use super::shape::Columns;
use super::{Activation, MixerWeights, Shape};
use crate::cuda::Ptr;
use crate::ops::math::{dot, inverse_rms, sigmoid, silu, softplus};
use crate::ops::norm::rms_backward;
use crate::ops::rows::{add_scaled, row, row_mut, silu_slope};
use std::f32::consts::PI;

const MOST_KEYS: usize = 256;

/// A head's four pieces of state, one after another, or their gradients.
pub type State = Vec<f32>;

/// The gradients of a head's small parameters.
pub struct HeadGradients {
    pub dt_bias: f32,
    pub d: f32,
    /// Of B and of C.
    pub gains: [Vec<f32>; 2],
    pub biases: [Vec<f32>; 2],
    pub norm: Vec<f32>,
}

pub struct Head<'a> {
    shape: &'a Shape,
    index: usize,
    /// Of this head's own values.
    z: usize,
    columns: Columns,
    dt_bias: f32,
    d: f32,
    gains: [&'a [f32]; 2],
    biases: [&'a [f32]; 2],
    norm: Option<&'a [f32]>,
}

/// What a step needs of a token.
struct Token {
    delta: f32,
    /// −A.
    rate: f32,
    blend: f32,
    decay: f32,
    /// ω, and the (sin, cos) of the angles.
    rates: [f32; MOST_KEYS / 2],
    rotations: [(f32, f32); MOST_KEYS / 2],
    /// k and q.
    keys: [[f32; MOST_KEYS]; 2],
}

fn rotate(keys: &mut [f32], rotations: &[(f32, f32)], direction: f32) {
    for ([even, odd], &(sin, cos)) in keys.as_chunks_mut().0.iter_mut().zip(rotations) {
        (*even, *odd) = (*even * cos - *odd * sin * direction, *even * sin * direction + *odd * cos);
    }
}

impl<'a> Head<'a> {
    pub unsafe fn new(shape: &'a Shape, weights: &MixerWeights, index: usize) -> Self {
        let (all, z, keys) = (shape.columns(), index * shape.head_size, shape.state_size);
        let group = index / (shape.heads() / shape.groups) * keys;
        let columns = Columns {
            x: all.x + z,
            keys: all.keys.map(|at| at + group),
            dt: all.dt + index,
            a: all.a + index,
            trap: all.trap + index,
            ..all
        };
        // SAFETY: the rule of `ops::rows`.
        unsafe {
            Self {
                shape,
                index,
                z,
                columns,
                dt_bias: row(weights.dt_bias, index, 1)[0],
                d: row(weights.d, index, 1)[0],
                gains: [weights.b_norm, weights.c_norm].map(|gain| row(gain, 0, keys)),
                biases: [weights.b_bias, weights.c_bias].map(|bias| row(bias, index, keys)),
                norm: shape.output_norm.then(|| row(weights.norm, index, shape.head_size)),
            }
        }
    }

    pub fn zero_gradients(&self) -> HeadGradients {
        let (keys, norm) = (vec![0.0; self.shape.state_size], vec![0.0; self.shape.head_size]);
        HeadGradients { dt_bias: 0.0, d: 0.0, gains: [keys.clone(), keys.clone()], biases: [keys.clone(), keys], norm }
    }

    fn pieces<'s>(&self, mut state: &'s [f32]) -> [&'s [f32]; 4] {
        self.shape.state_pieces().map(|size| state.split_off(..size).expect("a whole state"))
    }

    fn pieces_mut<'s>(&self, mut state: &'s mut [f32]) -> [&'s mut [f32]; 4] {
        self.shape.state_pieces().map(|size| state.split_off_mut(..size).expect("a whole state"))
    }

    /// Where each of this head's pieces is in a layer's state, and its size.
    fn places(&self, layer: Ptr<f32>) -> [(Ptr<f32>, usize); 4] {
        let mut start = layer;
        self.shape.state_pieces().map(|size| {
            let own = start.offset(self.index * size);
            start = start.offset(self.shape.heads() * size);
            (own, size)
        })
    }

    /// Zeros for a null `layer`.
    pub unsafe fn load(&self, layer: Ptr<f32>) -> State {
        match layer.is_null() {
            true => vec![0.0; self.shape.state_pieces().iter().sum()],
            // SAFETY: the rule of `ops::rows`.
            false => self.places(layer).map(|(own, size)| unsafe { row(own, 0, size) }).concat(),
        }
    }

    pub unsafe fn store(&self, layer: Ptr<f32>, state: &[f32]) {
        for ((own, size), piece) in self.places(layer).into_iter().zip(self.pieces(state)).filter(|_| !layer.is_null())
        {
            // SAFETY: the rule of `ops::rows`.
            unsafe { row_mut(own, 0, size) }.copy_from_slice(piece);
        }
    }

    /// Also moves the angles on.
    #[inline(always)]
    fn token(&self, projected: &[f32], angles: &mut [f32]) -> Token {
        let (shape, columns, raw) = (self.shape, &self.columns, projected[self.columns.a]);
        let size = match shape.a_activation {
            Activation::Softplus => softplus(raw),
            Activation::HeavyTail if raw >= 0.0 => 1.0 + raw,
            Activation::HeavyTail => 1.0 / (1.0 - raw),
        };
        // The comparison keeps a NaN.
        let (delta, rate) =
            (softplus(projected[columns.dt] + self.dt_bias), if size < shape.a_floor { shape.a_floor } else { size });
        let (blend, decay) = (sigmoid(projected[columns.trap]), (-rate * delta).exp());
        let mut token =
            Token { delta, rate, blend, decay, rates: [0.0; _], rotations: [(0.0, 1.0); _], keys: [[0.0; _]; 2] };
        for (pair, angle) in angles.iter_mut().enumerate() {
            token.rates[pair] = PI * projected[columns.theta + pair].tanh();
            *angle =
                (f64::from(*angle) + f64::from(token.rates[pair] * delta)).rem_euclid(std::f64::consts::TAU) as f32;
            token.rotations[pair] = angle.sin_cos();
        }
        for (side, keys) in token.keys.iter_mut().enumerate() {
            let raw = &projected[columns.keys[side]..][..shape.state_size];
            let factor = inverse_rms(raw, shape.mixer_epsilon);
            for (((key, raw), gain), bias) in keys.iter_mut().zip(raw).zip(self.gains[side]).zip(self.biases[side]) {
                *key = raw * factor * gain + bias;
            }
            rotate(keys, &token.rotations[..angles.len()], 1.0);
        }
        token
    }

    /// Takes in a row of the input projection, and gives the head's y.
    #[inline(always)]
    pub fn step(&self, state: &mut [f32], projected: &[f32], y: &mut [f32]) {
        let ([s, v, k, angles], keys) = (self.pieces_mut(state), self.shape.state_size);
        let (token, x) = (self.token(projected, angles), &projected[self.columns.x..][..v.len()]);
        let [key, query] = token.keys.each_ref().map(|values| &values[..keys]);
        for (channel, s) in s.chunks_exact_mut(keys).enumerate() {
            let earlier = token.decay * (1.0 - token.blend) * token.delta * v[channel];
            let own = token.blend * token.delta * x[channel];
            s.iter_mut().zip(&*k).zip(key).for_each(|((s, k), key)| *s = token.decay * *s + earlier * k + own * key);
            y[channel] = dot(s, query) + self.d * x[channel];
        }
        v.copy_from_slice(x);
        k.copy_from_slice(key);
    }

    /// Turns `gradient`, that of the gated result, into that of y.
    pub fn gate_backward(
        &self,
        gradient: &mut [f32],
        [y, projected]: [&[f32]; 2],
        d_projected: &mut [f32],
        small: &mut HeadGradients,
    ) {
        let factor = self.norm.map_or(1.0, |_| inverse_rms(y, self.shape.mixer_epsilon));
        for (channel, gradient) in gradient.iter_mut().enumerate() {
            let (z, gain) = (projected[self.z + channel], self.norm.map_or(1.0, |gain| gain[channel]));
            d_projected[self.z + channel] = *gradient * y[channel] * factor * gain * silu_slope(z);
            *gradient *= silu(z);
        }
        if let Some(gain) = self.norm {
            rms_backward(gradient, &mut small.norm, y, gain, self.shape.mixer_epsilon);
        }
    }

    /// Turns `gradient`, that of the state `after` a step, into that of the state `before` it. Adds to `d_projected`.
    #[inline(always)]
    pub fn step_backward(
        &self,
        gradient: &mut [f32],
        [before, after, projected, dy]: [&[f32]; 4],
        d_projected: &mut [f32],
        small: &mut HeadGradients,
    ) {
        let (shape, columns, keys) = (self.shape, &self.columns, self.shape.state_size);
        let ([u, dv, dk, d_angles], [s_before, v, k, angles]) = (self.pieces_mut(gradient), self.pieces(before));
        let mut moved = [0.0; MOST_KEYS / 2];
        moved[..angles.len()].copy_from_slice(angles);
        let Token { delta, rate, blend, decay, rates, rotations, keys: rotated } =
            self.token(projected, &mut moved[..angles.len()]);
        let (own, earlier, key, query) =
            (blend * delta, (1.0 - blend) * delta, &rotated[0][..keys], &rotated[1][..keys]);

        let (mut d_keys, mut d_own, mut d_carried, mut d_decay) = ([[0.0; MOST_KEYS]; 2], 0.0, 0.0, 0.0);
        d_keys[0][..keys].copy_from_slice(dk);
        dk.fill(0.0);
        for (channel, u) in u.chunks_exact_mut(keys).enumerate() {
            let (x, span) = (projected[columns.x + channel], channel * keys..(channel + 1) * keys);
            add_scaled(u, dy[channel], query);
            add_scaled(&mut d_keys[1], dy[channel], &after[span.clone()]);
            add_scaled(&mut d_keys[0], own * x, u);
            add_scaled(dk, decay * earlier * v[channel], u);
            let (along_key, along_carried) = (dot(u, key), dot(u, k));
            d_projected[columns.x + channel] = own * along_key + self.d * dy[channel] + dv[channel];
            dv[channel] = decay * earlier * along_carried;
            d_own += x * along_key;
            d_carried += v[channel] * along_carried;
            d_decay += dot(u, &s_before[span]);
            small.d += dy[channel] * x;
            u.iter_mut().for_each(|u| *u *= decay);
        }

        let (d_earlier, d_log_decay) = (decay * d_carried, decay * (d_decay + earlier * d_carried));
        let mut d_delta = blend * d_own + (1.0 - blend) * d_earlier - rate * d_log_decay;
        for (pair, d_angle) in d_angles.iter_mut().enumerate() {
            for (value, gradient) in rotated.iter().zip(&d_keys) {
                *d_angle += value[2 * pair] * gradient[2 * pair + 1] - value[2 * pair + 1] * gradient[2 * pair];
            }
            d_delta += rates[pair] * *d_angle;
            d_projected[columns.theta + pair] += delta * *d_angle * (PI - rates[pair] * rates[pair] / PI);
        }
        for (side, gradient) in d_keys.iter_mut().enumerate() {
            let (gradient, span) = (&mut gradient[..keys], columns.keys[side]..columns.keys[side] + keys);
            rotate(gradient, &rotations[..angles.len()], -1.0);
            add_scaled(&mut small.biases[side], 1.0, gradient);
            rms_backward(
                gradient,
                &mut small.gains[side],
                &projected[span.clone()],
                self.gains[side],
                shape.mixer_epsilon,
            );
            add_scaled(&mut d_projected[span], 1.0, gradient);
        }
        let slope = match shape.a_activation {
            _ if rate == shape.a_floor => 0.0,
            Activation::Softplus => sigmoid(projected[columns.a]),
            Activation::HeavyTail => (rate * rate).min(1.0),
        };
        d_projected[columns.dt] = d_delta * sigmoid(projected[columns.dt] + self.dt_bias);
        d_projected[columns.a] = -delta * d_log_decay * slope;
        d_projected[columns.trap] = delta * (d_own - d_earlier) * blend * (1.0 - blend);
        small.dt_bias += d_projected[columns.dt];
    }
}
