//! The launches of one layer.

use super::Pass;
use super::matrix::{Matrix, Norm};
use super::plan::{LinearParams, NormParams, QuantiseParams, TOKENS_PER_BLOCK};
use crate::cuda::Launcher;
use crate::cuda::params::Half;
use crate::host::error::Result;
use crate::host::memory::Buffer;
use crate::ops::attention::cuda::Sequences;
use crate::ops::operand::{Operand, Quantised};

/// A layer's products, in the order in which they run.
#[derive(Clone, Copy, PartialEq)]
enum Product {
    Qkv,
    AttentionOut,
    MlpIn,
    MlpOut,
}

/// # Safety
/// For each stage, as for [`super::Encoder::forward`].
impl Pass<'_> {
    pub(super) unsafe fn layer(&self, launcher: &mut Launcher, layer: usize) -> Result {
        let weights = &self.weights.layers[layer];
        // SAFETY: the caller's promise.
        unsafe {
            self.norm(launcher, &weights.attention_norm, Product::Qkv)?;
            self.attend(launcher, layer)?;
            self.quantise(launcher, Product::AttentionOut)?;
            self.multiply(launcher, layer, Product::AttentionOut)?;
            self.norm(launcher, &weights.mlp_norm, Product::MlpIn)?;
            self.multiply(launcher, layer, Product::MlpIn)?;
            self.quantise(launcher, Product::MlpOut)?;
            self.multiply(launcher, layer, Product::MlpOut)
        }
    }

    /// Whether the products' inputs are stored in 8 bits.
    fn is_quantised(&self) -> bool {
        self.weights.operand.is_quantised() && !self.class.mixed
    }

    unsafe fn norm(&self, launcher: &mut Launcher, norm: &Option<Norm>, before: Product) -> Result {
        let (true, Some(kernel), Some(norm)) = (self.is_quantised(), self.plan.norm, norm) else { return Ok(()) };
        let tokens = self.call.batch.tokens;
        let params = NormParams {
            stream: self.workspace.stream(before as usize),
            gain: norm.gain.into(),
            tokens: tokens as i32,
            backwards: launcher.backwards(),
            epsilon: self.architecture.epsilon,
        };
        // SAFETY: the caller's promise; the kernel gets the struct that the plan declared to it.
        unsafe { launcher.launch(kernel, tokens.div_ceil(TOKENS_PER_BLOCK), arguments!(&params)) }
    }

    unsafe fn quantise(&self, launcher: &mut Launcher, before: Product) -> Result {
        let (true, Some([attended, gated])) = (self.is_quantised(), self.plan.quantise) else { return Ok(()) };
        let (w, tokens) = (self.workspace, self.call.batch.tokens);
        let (kernel, rows) = if before == Product::MlpOut { (gated, w.wide) } else { (attended, w.attended) };
        let params = QuantiseParams {
            rows: rows.into(),
            out: self.result_for(before),
            tokens: tokens as i32,
            backwards: launcher.backwards(),
        };
        // SAFETY: the caller's promise; the kernel gets the struct that the plan declared to it.
        unsafe { launcher.launch(kernel, tokens.div_ceil(TOKENS_PER_BLOCK), arguments!(&params)) }
    }

    /// From the residual to attention's result.
    unsafe fn attend(&self, launcher: &mut Launcher, layer: usize) -> Result {
        let (w, operand, tokens) = (self.workspace, self.weights.operand, self.call.batch.tokens);
        if let Some(short) = self.short_attention {
            let operands = [self.input(layer, Product::Qkv), self.matrix(layer, Product::Qkv).values];
            let params = LinearParams { out: w.attended.into(), ..self.params(layer, Product::Qkv) };
            let heads = self.architecture.layers[layer].heads;
            // SAFETY: the caller's promise.
            return unsafe { short.launch(launcher, heads, (&self.list, tokens), operands, &params) };
        }
        let out = (w.attended, operand.stored().elements(self.architecture.hidden));
        let (sequences, quantised) = (Sequences::Listed(&self.list), self.result_for(Product::AttentionOut));
        // SAFETY: the caller's promise.
        unsafe {
            self.multiply(launcher, layer, Product::Qkv)?;
            self.tiled.attention[layer].launch_into(launcher, sequences, tokens, w.wide, out, quantised)
        }
    }

    unsafe fn multiply(&self, launcher: &mut Launcher, layer: usize, product: Product) -> Result {
        let products = &self.class.products;
        let gemm = [&products.qkv, &products.attention_out, &products.mlp_in, &products.mlp_out][product as usize];
        let (input, weights) = (self.input(layer, product), self.matrix(layer, product).values);
        let params = self.params(layer, product);
        // SAFETY: the caller's promise; the kernel gets the struct that the plan declared to it.
        unsafe { gemm.launch(launcher, input, weights, self.call.batch.tokens, &params) }
    }

    fn matrix(&self, layer: usize, product: Product) -> &Matrix {
        let weights = &self.weights.layers[layer];
        [&weights.qkv, &weights.attention_out, &weights.mlp_in, &weights.mlp_out][product as usize]
    }

    /// The first layer's input lies where that layer's first kernel does not write.
    pub(super) fn first_input(&self) -> Buffer<Half> {
        if self.short_attention.is_some() { self.workspace.wide } else { self.workspace.attended }
    }

    fn input(&self, layer: usize, product: Product) -> Buffer<Half> {
        let w = self.workspace;
        match product {
            Product::MlpOut if self.is_quantised() => w.gated.cast(),
            _ if self.is_quantised() => w.normed.cast(),
            Product::Qkv if layer == 0 => self.first_input(),
            Product::Qkv | Product::MlpIn if self.class.mixed => w.normed.cast(),
            Product::Qkv | Product::MlpIn => w.narrow,
            Product::AttentionOut => w.attended,
            Product::MlpOut => w.wide,
        }
    }

    /// For the kernel that makes a product's input.
    fn result_for(&self, product: Product) -> Quantised {
        let (w, architecture) = (self.workspace, self.architecture);
        let (values, width) = match product {
            Product::MlpOut => (w.gated, architecture.intermediate),
            _ => (w.normed, architecture.hidden),
        };
        Quantised {
            values: values.into(),
            largest: w.largest[product as usize].into(),
            stride: self.weights.operand.padded(width) as i64,
        }
    }

    fn params(&self, layer: usize, product: Product) -> LinearParams {
        let (w, layers, matrix) = (self.workspace, &self.weights.layers, self.matrix(layer, product));
        let (next_layer, next) = match product {
            Product::Qkv => (layer, Product::AttentionOut),
            Product::AttentionOut => (layer, Product::MlpIn),
            Product::MlpIn => (layer, Product::MlpOut),
            Product::MlpOut => (layer + 1, Product::Qkv),
        };
        let next_weights = (next_layer < layers.len()).then(|| self.matrix(next_layer, next).values.bytes());
        let next_norm = layers.get(next_layer).and_then(|weights| match next {
            Product::MlpIn => weights.mlp_norm.as_ref(),
            _ => weights.attention_norm.as_ref(),
        });
        // In FP8, attention's result is within e4m3's range as it is.
        let has_no_scale =
            product == Product::AttentionOut && self.weights.operand == Operand::Fp8 && self.is_quantised();
        LinearParams {
            out: w.wide.into(),
            stream: w.stream(product as usize),
            moments: w.moments.into(),
            positions: w.positions.into(),
            scales: matrix.scales.into(),
            mean_weights: matrix.mean_weights.into(),
            bias: matrix.bias.into(),
            next_gain: next_norm.unwrap_or(&self.weights.final_norm).gain.into(),
            input_largest: (!has_no_scale).then_some(w.largest[product as usize]).into(),
            quantised: self.result_for(next),
            spent_largest: w.largest[(product as usize + 2) % 4].into(),
            next_weights: next_weights.into(),
            next_weight_bytes: next_weights.map_or(0, |weights| weights.len as i32),
            normalise: (layer > 0 || product != Product::Qkv).into(),
            epsilon: self.architecture.epsilon,
            frequencies: self.architecture.layers[layer].rope.frequencies,
        }
    }
}
