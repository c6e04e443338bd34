//! A FLUX.1 transformer's files, in any naming scheme and number format, as one [`Source`] under BFL's names.

pub(super) mod files;
mod forms;
mod listing;
mod lora;
mod matrix;
mod names;
mod peft;
mod rounding;

pub use lora::Lora;

use super::Sizes;
use crate::checkpoint::Blocks;
use crate::host::{Location, Precision, Result};
use crate::weights::Source;
use forms::Finder;
use listing::Listing;
use lora::Targets;
use matrix::Matrix;
use names::Scheme;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

/// Of each kind. FLUX.1 has 19 and 38.
const MOST_BLOCKS: usize = 256;
/// The starts of the text encoders' and the VAE's names, in a file that has a whole pipeline.
const OTHER_PARTS: [&str; 5] = ["text_encoder", "cond_stage_model.", "conditioner.", "vae.", "first_stage_model."];

/// Which of GGUF's matrices stay quantised.
#[derive(Clone, Copy, PartialEq)]
pub enum Quantised {
    All,
    /// A LoRA would need a second rounding.
    Unchanged,
    None,
}

pub struct Checkpoint {
    pub sizes: Sizes,
    /// Whether all the blocks' large matrices are stored in e4m3, and may be multiplied so.
    pub is_fp8: bool,
    pub quantised: Quantised,
    matrices: HashMap<String, Matrix>,
}

impl Checkpoint {
    /// Checks every name, type and shape, and reads no weights.
    pub fn open(path: &Location, loras: &[Lora]) -> Result<Self> {
        let path = files::weights_at(path, "transformer")?;
        let file = Arc::new(files::open(&path)?);
        let listing = Listing::of(&file)?;
        let finder = Finder::new(&listing, |scheme| scheme.lists().map(|list| format!("{list}.")).into())?;
        let mut finder = finder.ok_or_else(|| {
            error!(BadFile, "{} has no blocks of FLUX.1; name the transformer's file or folder", listing.path)
        })?;
        let sizes = sizes_of(&finder)?;
        files::check_config_beside(&path, &sizes)?;
        let (modules, mut matrices, mut is_fp8) = (names::all(&sizes), Vec::new(), true);
        for module in &modules {
            let (parts, name, inputs) = (finder.find(module)?, module.name.clone(), module.inputs.unwrap_or(1));
            is_fp8 &= !module.is_large() || parts.iter().all(|found| found.fp8);
            matrices.push(Matrix {
                file: file.clone(),
                name,
                outputs: module.outputs,
                inputs,
                parts,
                updates: Vec::new(),
            });
        }
        finder.refuse_unused(|name| !OTHER_PARTS.iter().any(|start| name.starts_with(start)))?;
        let targets = Targets::of(&modules);
        for lora in loras {
            lora.open(&targets)?.into_iter().for_each(|(index, update)| matrices[index].updates.push(update));
        }
        let matrices = matrices.into_iter().map(|matrix| (matrix.name.clone(), matrix)).collect();
        Ok(Self { sizes, is_fp8, quantised: Quantised::All, matrices })
    }

    /// How many of the model's matrices some LoRA changes.
    pub fn changed_matrices(&self) -> usize {
        self.matrices.values().filter(|matrix| !matrix.updates.is_empty()).count()
    }
}

/// A single file has no config.
fn sizes_of(finder: &Finder) -> Result<Sizes> {
    let count = |list: &str| {
        let start = format!("{}{list}.", finder.prefix);
        let indices =
            finder.listing.names_under(&start).filter_map(|rest| rest.split('.').next()?.parse::<usize>().ok());
        let (last, path) = (indices.max(), &finder.listing.path);
        match last {
            Some(last @ MOST_BLOCKS..) => {
                Err(error!(Unsupported, "{path} has {start}{last}; the limit is {MOST_BLOCKS} blocks"))
            }
            _ => Ok(last.map_or(0, |last| last + 1)),
        }
    };
    let [double_blocks, single_blocks] = finder.scheme.lists().map(count);
    let (double_blocks, single_blocks) = (double_blocks?, single_blocks?);
    let [hidden, input] = finder.shape(["img_in", "x_embedder"])?;
    let mlp = match double_blocks {
        0 => finder.single_block_sizes(0)?[0],
        _ => finder.shape(["double_blocks.0.img_mlp.0", "transformer_blocks.0.ff.net.0.proj"])?[0],
    };
    Ok(Sizes {
        hidden,
        mlp,
        double_blocks,
        single_blocks,
        input,
        output: finder.shape(["final_layer.linear", "proj_out"])?[0],
        text: finder.shape(["txt_in", "context_embedder"])?[1],
        pooled: finder.shape(["vector_in.in_layer", "time_text_embed.text_embedder.linear_1"])?[1],
        has_guidance: finder
            .listing
            .has_any_under(&finder.choose(["guidance_in.", "time_text_embed.guidance_embedder."])),
    })
}

impl Source for Checkpoint {
    fn blocks(&self, name: &str) -> Option<Blocks> {
        let matrix = &self.matrices[name];
        matrix.stored_blocks().and_then(|stored| match (self.quantised, matrix.updates.is_empty()) {
            (Quantised::None, _) | (Quantised::Unchanged, false) => None,
            (_, true) => Some(stored),
            (Quantised::All, false) => Some(Blocks::Q8_0),
        })
    }

    fn rows(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        self.matrices[name].floats(&rows)
    }

    fn half_rows(&self, name: &str, rows: Range<usize>, precision: Precision) -> Result<Option<Vec<u16>>> {
        self.matrices[name].halves(&rows, precision)
    }

    fn fp8_rows(&self, name: &str, rows: Range<usize>) -> Result<(Vec<u8>, Vec<f32>)> {
        self.matrices[name].fp8(&rows)
    }

    fn block_rows(&self, name: &str, rows: Range<usize>) -> Result<Vec<u8>> {
        self.matrices[name].blocks(&rows)
    }

    fn vector(&self, name: &str) -> Result<Vec<f32>> {
        let (module, last) = name.rsplit_once('.').expect("it is a module's");
        let matrix = &self.matrices[module];
        if last == "bias" { matrix.bias() } else { matrix.floats(&(0..matrix.outputs)) }
    }
}

/// The tensors of a single-stream block among those that a safetensors header lists, in JSON.
pub fn find_single_block(header: &str, index: usize) -> Result<String> {
    let listing = Listing::parse(header)?;
    let finder = Finder::new(&listing, |scheme: Scheme| vec![format!("{}.{index}.", scheme.lists()[1])])?;
    let mut finder = finder.ok_or_else(|| {
        error!(
            BadFile,
            "the checkpoint has no tensor of the block: neither single_blocks.{index} nor \
             single_transformer_blocks.{index}; if it is sharded, give its whole folder"
        )
    })?;
    let [mlp, hidden] = finder.single_block_sizes(index)?;
    let modules = names::single_block(index, hidden, mlp);
    let found = modules.iter().map(|module| finder.find(module)).collect::<Result<Vec<_>>>()?;
    let of_the_block = regex::Regex::new(&format!("single_(transformer_)?blocks[._]{index}[._]")).expect("it is valid");
    finder.refuse_unused(|name| of_the_block.is_match(name))?;
    Ok(serde_json::to_string(&found).expect("names and flags can be written"))
}
