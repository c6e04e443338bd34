//! The chain of modules.json: where the encoder is, and the head that the other modules make.

use super::head::{Head, Shortcut, Step, Task};
use crate::checkpoint::{TensorFile, module_folder, read_json, read_optional_json};
use crate::host::{Location, Result};
use crate::models::checks::{class_in, in_file, one_of, require, size};
use crate::ops::Activation;
use crate::ops::norm::LayerNorm;
use crate::ops::pool::Pooling;
use crate::weights::Affine;
use serde::Deserialize;
use std::sync::Arc;

const MOST_MODULES: usize = 32;
const WIDEST_DENSE: usize = 16384;
/// The feature that pooling writes, and the one that a reranker's last module does.
const EMBEDDING: &str = "sentence_embedding";
const SCORES: &str = "scores";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Class {
    Transformer,
    Pooling,
    Dense,
    LayerNorm,
    Normalize,
    Dropout,
}

pub struct Modules {
    /// Holds config.json, the weights and the tokenizer.
    pub encoder_folder: Location,
    /// Whether there is a modules.json. Without it, sentence-transformers reads none of its other files either.
    pub listed: bool,
    /// After the Transformer: nothing, or Pooling and then the steps.
    rest: Vec<(Class, Location)>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ModuleEntry {
    path: String,
    r#type: String,
}

#[derive(Deserialize, Default)]
#[serde(default, expecting = "an object")]
struct PoolingFile {
    pooling_mode: Option<OneOrMany>,
    pooling_mode_cls_token: bool,
    pooling_mode_max_tokens: bool,
    pooling_mode_mean_tokens: bool,
    pooling_mode_mean_sqrt_len_tokens: bool,
    pooling_mode_weightedmean_tokens: bool,
    pooling_mode_lasttoken: bool,
    include_prompt: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a name or a list of names")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

/// The config.json of any module after pooling.
#[derive(Deserialize, Default)]
#[serde(default, expecting = "an object")]
struct StepFile {
    in_features: usize,
    out_features: usize,
    bias: Option<bool>,
    activation_function: Option<String>,
    use_residual: bool,
    dimension: usize,
    module_input_name: Option<String>,
    module_output_name: Option<String>,
}

impl Modules {
    pub fn read(folder: &Location) -> Result<Self> {
        use Class::{Dense, Dropout, LayerNorm, Normalize, Pooling, Transformer};
        let path = folder.join("modules.json");
        let Some(entries) = read_optional_json::<Vec<ModuleEntry>>(&path)? else {
            return Ok(Self { encoder_folder: folder.clone(), listed: false, rest: vec![] });
        };
        let steps = [("Dense", Dense), ("LayerNorm", LayerNorm), ("Normalize", Normalize), ("Dropout", Dropout)];
        let module = |(index, entry): (usize, &ModuleEntry)| {
            let known = match index {
                0 => &[("Transformer", Transformer)],
                1 => &[("Pooling", Pooling)],
                _ => &steps[..],
            };
            let name = class_in("sentence_transformers.", &entry.r#type);
            let class = one_of(&format!("the type of module {index}"), &entry.r#type, name, known)?;
            Ok((class, module_folder(folder, &entry.path)?))
        };
        in_file(path.path(), || {
            size("the number of modules", entries.len(), MOST_MODULES)?;
            let mut rest = entries.iter().enumerate().map(module).collect::<Result<Vec<_>>>()?;
            Ok(Self { encoder_folder: rest.remove(0).1, listed: true, rest })
        })
    }

    /// The head that the modules after the Transformer make, if there are any, and what it is for.
    pub fn head(&self, hidden: usize) -> Result<Option<(Task, Head)>> {
        let Some(((_, pooling), steps)) = self.rest.split_first() else { return Ok(None) };
        let path = pooling.join("config.json");
        let file: PoolingFile = read_json(&path)?;
        let mut head = Head::new(hidden, in_file(path.path(), || file.poolings())?);
        head.pools_prompt = file.include_prompt.unwrap_or(true);

        let mut feature = EMBEDDING.to_owned();
        let steps: Vec<_> = steps.iter().filter(|(class, _)| *class != Class::Dropout).collect();
        for (index, (class, folder)) in steps.iter().enumerate() {
            let (path, is_last) = (folder.join("config.json"), index + 1 == steps.len());
            let file: StepFile = match class {
                Class::Normalize => read_optional_json(&path)?.unwrap_or_default(),
                _ => read_json(&path)?,
            };
            feature = in_file(path.path(), || file.output(&feature, is_last))?;
            match class {
                Class::Dense => head.push(file.dense(folder, head.width)?),
                Class::LayerNorm => head.push(file.layer_norm(folder, head.width)?),
                _ if is_last => head.normalise = true,
                _ => head.push(Step::Normalise),
            }
        }
        Ok(Some((if feature == SCORES { Task::Score } else { Task::Embed }, head)))
    }
}

impl PoolingFile {
    fn poolings(&self) -> Result<Vec<Pooling>> {
        let modes = [
            (("cls", Pooling::Cls), self.pooling_mode_cls_token),
            (("max", Pooling::Max), self.pooling_mode_max_tokens),
            (("mean", Pooling::Mean), self.pooling_mode_mean_tokens),
            (("mean_sqrt_len_tokens", Pooling::MeanSqrtLength), self.pooling_mode_mean_sqrt_len_tokens),
            (("weightedmean", Pooling::WeightedMean), self.pooling_mode_weightedmean_tokens),
            (("lasttoken", Pooling::Last), self.pooling_mode_lasttoken),
        ];
        let names: Vec<&str> = match &self.pooling_mode {
            Some(OneOrMany::One(name)) => vec![name],
            Some(OneOrMany::Many(names)) => names.iter().map(String::as_str).collect(),
            None if modes.iter().any(|mode| mode.1) => {
                modes.iter().filter(|mode| mode.1).map(|mode| mode.0.0).collect()
            }
            None => vec!["mean"],
        };
        size("the length of pooling_mode", names.len(), modes.len())?;
        names.iter().map(|name| one_of("pooling_mode", name, Some(name), &modes.map(|mode| mode.0))).collect()
    }
}

impl StepFile {
    /// The feature that this module writes. It must read what the one before it wrote.
    fn output(&self, previous: &str, is_last: bool) -> Result<String> {
        let input = self.module_input_name.as_deref().unwrap_or(EMBEDDING);
        require(input == previous, "module_input_name", input, format_args!("{previous:?}, the output before it"))?;
        let output = self.module_output_name.as_deref().unwrap_or(input);
        let ends_well = !is_last || [EMBEDDING, SCORES].contains(&output);
        require(ends_well, "module_output_name", output, format_args!("{EMBEDDING} or {SCORES}"))?;
        Ok(output.into())
    }

    fn dense(&self, folder: &Location, width: usize) -> Result<Step> {
        let activation = in_file(folder.join("config.json").path(), || {
            check_width("in_features", self.in_features, width)?;
            size("out_features", self.out_features, WIDEST_DENSE)?;
            let class = self.activation_function.as_deref();
            class.map_or(Ok(Activation::Tanh), |class| Activation::of_class("activation_function", class))
        })?;
        let (file, shape) = (Arc::new(TensorFile::open_in(folder)?), [self.out_features, width]);
        let shortcut = match self.use_residual {
            false => Shortcut::None,
            true if self.out_features == width => Shortcut::Identity,
            true => Shortcut::Projected(Affine::new(&file, "residual".into(), &shape, false)?),
        };
        let linear = Affine::new(&file, "linear".into(), &shape, self.bias.unwrap_or(true))?;
        Ok(Step::Dense { linear, activation, shortcut })
    }

    fn layer_norm(&self, folder: &Location, width: usize) -> Result<Step> {
        in_file(folder.join("config.json").path(), || check_width("dimension", self.dimension, width))?;
        let tensor = Affine::new(&Arc::new(TensorFile::open_in(folder)?), "norm".into(), &[width], true)?;
        Ok(Step::LayerNorm(LayerNorm { tensor, epsilon: 1e-5 }))
    }
}

fn check_width(field: &str, given: usize, width: usize) -> Result {
    ensure!(
        given == width,
        BadFile,
        "{field} is {given}, but the module before gives {width}; use files of one checkpoint"
    );
    Ok(())
}
