//! FLUX.1's modules, under the names of Black Forest Labs (BFL) and of diffusers.

use crate::models::flux::Sizes;
use crate::ops::linear::lent::HEAD;
use std::ops::Range;

/// The sines and cosines that stand for a noise level or a guidance value.
const WAVES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Scheme {
    Bfl,
    Diffusers,
}

impl Scheme {
    /// The lists of double-stream and of single-stream blocks.
    pub fn lists(self) -> [&'static str; 2] {
        match self {
            Self::Bfl => ["double_blocks", "single_blocks"],
            Self::Diffusers => ["transformer_blocks", "single_transformer_blocks"],
        }
    }
}

/// Rows of a module that some file keeps under a name of their own.
#[derive(Clone)]
pub struct Part {
    pub name: String,
    /// Runs of the module's rows, in the order that the file has them.
    pub runs: Vec<Range<usize>>,
    /// The module in which diffusers' `fuse_qkv_projections` leaves a second copy, at the same rows.
    pub fused: Option<String>,
}

impl Part {
    pub fn new(name: String, rows: Range<usize>) -> Self {
        Self { name, runs: vec![rows], fused: None }
    }

    pub fn outputs(&self) -> usize {
        self.runs.iter().map(Range::len).sum()
    }

    /// For each run that has some of the `wanted` rows: those as the file counts them, and as the module does.
    pub fn overlaps(&self, wanted: &Range<usize>) -> impl Iterator<Item = [Range<usize>; 2]> {
        let mut before = 0;
        self.runs.iter().filter_map(move |run| {
            let rows = run.start.max(wanted.start)..run.end.min(wanted.end);
            let first = before + rows.start - run.start;
            before += run.len();
            (!rows.is_empty()).then(|| [first..first + rows.len(), rows])
        })
    }
}

/// A linear layer or a norm, as BFL stacks it.
pub struct Module {
    pub name: String,
    pub outputs: usize,
    /// `None` for a norm.
    pub inputs: Option<usize>,
    pub diffusers: Vec<Part>,
    /// What XLabs' adapters call its first rows.
    pub xlabs: Option<Part>,
}

impl Module {
    pub fn parts(&self, scheme: Scheme) -> Vec<Part> {
        match scheme {
            Scheme::Bfl => vec![Part::new(self.name.clone(), 0..self.outputs)],
            Scheme::Diffusers => self.diffusers.clone(),
        }
    }

    /// Whether it is one of the matrices that multiply every token in a block.
    pub fn is_large(&self) -> bool {
        self.inputs.is_some() && self.name.contains("_blocks.") && !self.name.ends_with(".lin")
    }

    fn with_xlabs(self, name: String, outputs: usize) -> Self {
        Self { xlabs: Some(Part::new(name, 0..outputs)), ..self }
    }

    fn with_fused(mut self, name: String) -> Self {
        self.diffusers[..3].iter_mut().for_each(|part| part.fused = Some(name.clone()));
        self
    }
}

/// What comes before a module's name in the two schemes.
struct Under([String; 2]);

impl Under {
    fn stack(&self, name: &str, parts: &[(&str, usize)], inputs: usize) -> Module {
        let ([bfl, diffusers], mut outputs) = (&self.0, 0);
        let part = |&(name, count): &(&str, usize)| {
            outputs += count;
            Part::new(format!("{diffusers}{name}"), outputs - count..outputs)
        };
        let diffusers = parts.iter().map(part).collect();
        Module { name: format!("{bfl}{name}"), outputs, inputs: Some(inputs), diffusers, xlabs: None }
    }

    fn linear(&self, name: &str, diffusers: &str, [outputs, inputs]: [usize; 2]) -> Module {
        self.stack(name, &[(diffusers, outputs)], inputs)
    }

    fn norm(&self, name: &str, diffusers: &str) -> Module {
        Module { inputs: None, ..self.linear(name, diffusers, [HEAD, 1]) }
    }
}

pub fn all(sizes: &Sizes) -> Vec<Module> {
    let Sizes { hidden, mlp, .. } = *sizes;
    let double =
        (0..sizes.double_blocks).flat_map(|index| [false, true].map(|is_text| stream(index, is_text, hidden, mlp)));
    let single = (0..sizes.single_blocks).flat_map(|index| single_block(index, hidden, mlp));
    outside_blocks(sizes).into_iter().chain(double.flatten()).chain(single).collect()
}

fn outside_blocks(sizes: &Sizes) -> Vec<Module> {
    let (top, hidden) = (Under(Default::default()), sizes.hidden);
    let mut modulation = top.linear("final_layer.adaLN_modulation.1", "norm_out.linear", [2 * hidden, hidden]);
    // diffusers has the scale before the shift.
    modulation.diffusers[0].runs = vec![hidden..2 * hidden, 0..hidden];
    let mut modules = vec![
        top.linear("img_in", "x_embedder", [hidden, sizes.input]),
        top.linear("txt_in", "context_embedder", [hidden, sizes.text]),
        top.linear("final_layer.linear", "proj_out", [sizes.output, hidden]),
        modulation,
    ];
    let embedders = [("time", "timestep", WAVES), ("vector", "text", sizes.pooled), ("guidance", "guidance", WAVES)];
    for (bfl, diffusers, inputs) in &embedders[..2 + usize::from(sizes.has_guidance)] {
        let embedder = Under([format!("{bfl}_in."), format!("time_text_embed.{diffusers}_embedder.")]);
        modules.push(embedder.linear("in_layer", "linear_1", [hidden, *inputs]));
        modules.push(embedder.linear("out_layer", "linear_2", [hidden, hidden]));
    }
    modules
}

/// One half of a double-stream block.
fn stream(index: usize, is_text: bool, hidden: usize, mlp: usize) -> [Module; 7] {
    let (bfl, xlabs, context, added) = if is_text { ("txt", 2, "_context", "added_") } else { ("img", 1, "", "") };
    let [q, k, v, out] = match is_text {
        true => ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "attn.to_add_out"],
        false => ["attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0"],
    };
    let block = Under([format!("double_blocks.{index}.{bfl}_"), format!("transformer_blocks.{index}.")]);
    let xlabs = |name| format!("double_blocks.{index}.processor.{name}_lora{xlabs}");
    let qkv = block.stack("attn.qkv", &[(q, hidden), (k, hidden), (v, hidden)], hidden);
    [
        block.linear("mod.lin", &format!("norm1{context}.linear"), [6 * hidden, hidden]),
        qkv.with_xlabs(xlabs("qkv"), 3 * hidden).with_fused(format!("transformer_blocks.{index}.attn.to_{added}qkv")),
        block.linear("attn.proj", out, [hidden, hidden]).with_xlabs(xlabs("proj"), hidden),
        block.linear("mlp.0", &format!("ff{context}.net.0.proj"), [mlp, hidden]),
        block.linear("mlp.2", &format!("ff{context}.net.2"), [hidden, mlp]),
        block.norm("attn.norm.query_norm", &format!("attn.norm_{added}q")),
        block.norm("attn.norm.key_norm", &format!("attn.norm_{added}k")),
    ]
}

pub fn single_block(index: usize, hidden: usize, mlp: usize) -> [Module; 5] {
    let block = Under([format!("single_blocks.{index}."), format!("single_transformer_blocks.{index}.")]);
    let xlabs = |name| format!("single_blocks.{index}.processor.{name}_lora");
    let parts = [("attn.to_q", hidden), ("attn.to_k", hidden), ("attn.to_v", hidden), ("proj_mlp", mlp)];
    let linear1 = block.stack("linear1", &parts, hidden).with_xlabs(xlabs("qkv"), 3 * hidden);
    [
        block.linear("modulation.lin", "norm.linear", [3 * hidden, hidden]),
        linear1.with_fused(format!("single_transformer_blocks.{index}.attn.to_qkv")),
        block.linear("linear2", "proj_out", [hidden, hidden + mlp]).with_xlabs(xlabs("proj"), hidden),
        block.norm("norm.query_norm", "attn.norm_q"),
        block.norm("norm.key_norm", "attn.norm_k"),
    ]
}
