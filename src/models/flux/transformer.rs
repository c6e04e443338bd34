//! The whole transformer. One kind of call makes the modulations of some steps, and the other runs a step.

use super::blocks::{Blocks, DOUBLE_TERMS, SINGLE_TERMS};
use super::{Model, Sizes};
use crate::host::{Precision, Result};
use crate::ops::latent::{GivenRows, Latents};
use crate::ops::linear::lent::{HEAD, HeadNorms};
use crate::ops::linear::streams::{Form, Matrix, Rows, Span, Stream};
use crate::ops::modulation::schedule::{STEPS_AT_ONCE, Times};
use crate::ops::{Operand, Per, Tensor};
use crate::program::{Argument, Builder, Capacity, Description, Value};

/// A row for each step: each block's terms in turn, the text's before the image's, and then the final layer's.
pub const MODULATIONS: Value<f32> = Value::of_host("modulations");

pub const SIGMAS: Argument<Times> = Argument::new("sigmas");
pub const GUIDANCE: Argument<Times> = Argument::new("guidance");
pub const POOLED: Value = Value::of_host("pooled");
/// Takes the place of those three.
pub const VEC: Value = Value::of_host("vec");

pub const LATENT: Value<f32> = Value::of_host("latent");
pub const CONDITION: Value<f32> = Value::of_host("condition");
pub const REFERENCE: Value<f32> = Value::of_host("reference");
pub const IMAGE_SIZES: Argument<[[usize; 2]; 2]> = Argument::new("image sizes");
pub const TEXT: Value = Value::of_host("text");
/// ControlNet's, for each block of either kind.
pub const RESIDUALS: Argument<GivenRows> = Argument::new("residuals");
/// out = base + factor·velocity
pub const OUT: Value<f32> = Value::of_host("out");
pub const BASE: Value<f32> = Value::of_host("base");
pub const FACTOR: Argument<f32> = Argument::new("factor");

const FINAL_TERMS: usize = 2;
const STREAM_NAMES: [&str; 2] = ["txt", "img"];

pub struct Transformer {
    pub model: Model,
    pub text_tokens: usize,
    /// With those of a reference image.
    pub image_tokens: usize,
    pub widen_fp8: bool,
    pub attention_8bit: bool,
}

impl Sizes {
    /// The values in a row of [`MODULATIONS`].
    pub fn modulations(&self) -> usize {
        (2 * DOUBLE_TERMS * self.double_blocks + SINGLE_TERMS * self.single_blocks + FINAL_TERMS) * self.hidden
    }

    fn check(&self) -> Result {
        let limits = [
            ("hidden size", self.hidden, HEAD, 8192),
            ("MLP size", self.mlp, HEAD, 32768),
            ("image input's width", self.input, 64, 4096),
            ("output's width", self.output, 64, self.input),
            ("text input's width", self.text, 64, 32768),
            ("pooled vector's width", self.pooled, 8, 32768),
        ];
        for (name, size, step, most) in limits {
            ensure!(
                (step..=most).contains(&size) && size.is_multiple_of(step),
                Unsupported,
                "the model's {name} is {size}; it must be a multiple of {step}, up to {most}"
            );
        }
        Ok(())
    }
}

impl Description for Transformer {
    fn capacity(&self) -> Capacity {
        Capacity { tokens: self.text_tokens + self.image_tokens, sequences: STEPS_AT_ONCE }
    }

    fn describe(&self, b: &mut Builder) -> Result {
        self.model.sizes.check()?;
        if self.model.has_modulations {
            b.when(|call| !call.has(OUT), |b| self.modulate(b));
        }
        if self.model.has_blocks {
            b.when(|call| call.has(OUT), |b| self.step(b));
        }
        Ok(())
    }
}

impl Transformer {
    fn step(&self, b: &mut Builder) {
        let (sizes @ Sizes { hidden, .. }, blocks) = (self.model.sizes, self.blocks());
        let (latent, condition, reference) = (LATENT, CONDITION, REFERENCE);
        let latents = Latents { latent, condition, reference, sizes: IMAGE_SIZES, channels: sizes.output / 4 };
        let x = b.tensor(Per::Token, hidden, b.stream_element());
        let rows = |span| Rows::within(x, span);
        let mut modulation = MODULATIONS;
        let mut stream = |span, terms: usize| {
            let own = modulation;
            modulation = own.skip(terms * hidden);
            Stream { x: rows(span), out: rows(span), modulation: own }
        };

        let table = b.positions(latents);
        let text = Rows::alone(Tensor::dense(TEXT, Per::Token, sizes.text, Operand::F32), Span::Text);
        let inputs = [b.narrowed(text, blocks.block.half), b.pack_latents(latents, sizes.input, blocks.block.half)];
        for (name, input) in STREAM_NAMES.into_iter().zip(inputs) {
            let matrix = self.small_matrix(b, &format!("{name}_in"), [hidden, input.tensor.width]);
            b.affine(input, matrix, rows(input.span));
        }
        for index in 0..sizes.double_blocks {
            let prefixes = STREAM_NAMES.map(|name| format!("double_blocks.{index}.{name}"));
            let matrices = prefixes.each_ref().map(|prefix| {
                let (names, shapes) = (["attn.qkv", "attn.proj", "mlp.0", "mlp.2"], blocks.double_shapes());
                std::array::from_fn(|at| self.matrix(b, &format!("{prefix}_{}", names[at]), shapes[at]))
            });
            let norms = prefixes.map(|prefix| self.norms(b, &format!("{prefix}_attn"), table));
            blocks.double(b, [Span::Text, Span::Image].map(|span| stream(span, DOUBLE_TERMS)), matrices, norms);
            b.add_given(rows(Span::Generated), RESIDUALS, index);
        }
        for index in 0..sizes.single_blocks {
            let (prefix, shapes) = (format!("single_blocks.{index}"), blocks.single_shapes());
            let matrices = std::array::from_fn(|at| self.matrix(b, &format!("{prefix}.linear{}", at + 1), shapes[at]));
            let norms = self.norms(b, &prefix, table);
            blocks.single(b, stream(Span::All, SINGLE_TERMS), matrices, norms);
            b.add_given(rows(Span::Generated), RESIDUALS, sizes.double_blocks + index);
        }
        let velocity = Rows::alone(b.tensor(Per::Token, sizes.output, x.element), Span::Generated);
        let matrix = self.small_matrix(b, "final_layer.linear", [sizes.output, hidden]);
        b.modulated_affine(Stream { out: velocity, ..stream(Span::Generated, FINAL_TERMS) }, matrix);
        b.unpack_latent(velocity, latents, FACTOR, [BASE, OUT]);
    }

    fn modulate(&self, b: &mut Builder) {
        let sizes @ Sizes { hidden, .. } = self.model.sizes;
        let rows = |values, width| Tensor::dense(values, Per::Sequence, width, Operand::F32);
        let activated = b.tensor(Per::Sequence, hidden, Operand::F32);
        b.when(|call| call.has(VEC), |b| b.silu(rows(VEC, hidden), activated));
        b.when(
            |call| !call.has(VEC),
            |b| {
                let (vec, time) = (b.tensor(Per::Sequence, hidden, Operand::F32), b.sinusoid(SIGMAS));
                self.embed(b, "time_in", time, false, vec);
                if sizes.has_guidance {
                    let guidance = b.sinusoid(GUIDANCE);
                    self.embed(b, "guidance_in", guidance, true, vec);
                }
                self.embed(b, "vector_in", Tensor { stride: 0, ..rows(POOLED, sizes.pooled) }, true, vec);
                b.silu(vec, activated);
            },
        );

        let double = (0..sizes.double_blocks)
            .flat_map(|index| STREAM_NAMES.map(|name| (format!("double_blocks.{index}.{name}_mod.lin"), DOUBLE_TERMS)));
        let single =
            (0..sizes.single_blocks).map(|index| (format!("single_blocks.{index}.modulation.lin"), SINGLE_TERMS));
        let (table, mut first) = (rows(MODULATIONS.cast(), sizes.modulations()), 0);
        for (name, terms) in double.chain(single).chain([("final_layer.adaLN_modulation.1".into(), FINAL_TERMS)]) {
            let load = if terms == FINAL_TERMS { Self::small_matrix } else { Self::matrix };
            let matrix = load(self, b, &name, [terms * hidden, hidden]);
            b.project_vectors(activated, matrix, false, table.columns(first..first + terms * hidden));
            first += terms * hidden;
        }
    }

    /// out(silu(in(x))), into `vec` or added to it.
    fn embed(&self, b: &mut Builder, name: &str, x: Tensor, adds: bool, vec: Tensor) {
        let [inner, activated] = [(); 2].map(|()| b.tensor(Per::Sequence, vec.width, Operand::F32));
        let [first, second] = [("in", x.width), ("out", vec.width)]
            .map(|(layer, inputs)| self.small_matrix(b, &format!("{name}.{layer}_layer"), [vec.width, inputs]));
        b.project_vectors(x, first, false, inner);
        b.silu(inner, activated);
        b.project_vectors(activated, second, adds, vec);
    }

    fn blocks(&self) -> Blocks {
        let Model { sizes, precision, .. } = self.model;
        Blocks::new([sizes.hidden, sizes.mlp], precision, self.widen_fp8, self.attention_8bit)
    }

    fn matrix(&self, b: &mut Builder, name: &str, shape: [usize; 2]) -> Matrix {
        let form = match self.model.precision {
            Precision::Fp8 => Form::Fp8,
            _ => self.model.source.blocks(name).map_or(Form::Plain, Form::Quantised),
        };
        let Blocks { block, plain, .. } = self.blocks();
        b.load_matrix((&self.model.source, name), shape, (block, plain), form)
    }

    /// One outside the blocks, which is never quantised.
    fn small_matrix(&self, b: &mut Builder, name: &str, shape: [usize; 2]) -> Matrix {
        let Blocks { block, plain, .. } = self.blocks();
        b.load_matrix((&self.model.source, name), shape, (block, plain), Form::Plain)
    }

    fn norms(&self, b: &mut Builder, prefix: &str, table: Value) -> HeadNorms {
        let (source, plain) = (&self.model.source, self.blocks().plain);
        let load = |part| b.load_vector(source, format!("{prefix}.norm.{part}_norm.scale"), HEAD, plain).into();
        HeadNorms { gains: ["query", "key"].map(load), table }
    }
}
