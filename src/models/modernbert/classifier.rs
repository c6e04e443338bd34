//! The classification head of transformers, for sequences or for tokens, and what config.json says about scores.

use super::architecture::Architecture;
use super::head::{Head, Shortcut, Step};
use crate::checkpoint::{TensorFile, from_json, read_json};
use crate::host::{Location, Result};
use crate::models::checks::{in_file, one_of, size};
use crate::ops::Activation;
use crate::ops::norm::LayerNorm;
use crate::ops::pool::Pooling;
use crate::weights::Affine;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::path::PathBuf;
use std::sync::Arc;

const MOST_LABELS: usize = 1 << 16;

#[derive(Deserialize, Default)]
#[serde(default, expecting = "an object")]
pub struct ClassifierConfig {
    #[serde(skip)]
    path: PathBuf,
    architectures: Option<Vec<String>>,
    classifier_pooling: Option<String>,
    classifier_activation: Option<String>,
    classifier_bias: bool,
    id2label: Option<BTreeMap<String, serde_json::Value>>,
    sentence_transformers: Option<CrossEncoderConfig>,
    sbert_ce_default_activation_function: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct CrossEncoderConfig {
    activation_fn: Option<String>,
}

impl ClassifierConfig {
    /// The outer error is that of reading the file, and the inner one that of these fields.
    pub fn read(folder: &Location) -> Result<Result<Self>> {
        let path = folder.join("config.json");
        let config = from_json(path.path(), read_json(&path)?);
        Ok(config.map(|config| Self { path: path.path().into(), ..config }))
    }

    /// classifier(norm(activation(dense(x)))), where x is a pooled vector or each token's embedding.
    pub fn head(&self, architecture: &Architecture, file: &Arc<TensorFile>) -> Result<Head> {
        let hidden = architecture.hidden;
        ensure!(
            file.contains("classifier.weight"),
            Unsupported,
            "{} has no classifier.weight, and no module gives scores; use a reranker or a classifier",
            file.path().display()
        );
        let (poolings, activation) = in_file(&self.path, || {
            let class = self.architectures.iter().flatten().next();
            let task = class.map_or(Some("SequenceClassification"), |class| class.rsplit("For").next());
            let tasks = [("SequenceClassification", true), ("TokenClassification", false)];
            let pools = one_of("the task in architectures", class.map_or("", String::as_str), task, &tasks)?;
            let pooling = self.classifier_pooling.as_deref().unwrap_or("cls");
            let modes = [("cls", Pooling::Cls), ("mean", Pooling::Mean)];
            let pooling = pools.then(|| one_of("classifier_pooling", pooling, Some(pooling), &modes)).transpose()?;
            let activation = self.classifier_activation.as_deref().unwrap_or("gelu");
            Ok((Vec::from_iter(pooling), Activation::named("classifier_activation", activation)?))
        })?;
        let labels = file.shape("classifier.weight")?.first().copied().unwrap_or(0);
        let labels = size("the number of rows of classifier.weight", labels, MOST_LABELS)?;

        let find = |name: &str, shape: &[usize], bias| Affine::new(file, name.into(), shape, bias);
        let dense = |linear, activation| Step::Dense { linear, activation, shortcut: Shortcut::None };
        let mut head = Head::new(hidden, poolings);
        head.push(dense(find("head.dense", &[hidden, hidden], self.classifier_bias)?, activation));
        let tensor = find("head.norm", &[hidden], architecture.norm_bias)?;
        head.push(Step::LayerNorm(LayerNorm { tensor, epsilon: architecture.epsilon }));
        head.push(dense(find("classifier", &[labels, hidden], true)?, Activation::Identity));
        Ok(head)
    }

    /// What turns a head's logits into scores, unless sentence-transformers' own file says.
    pub fn score_activation(&self, head: &Head) -> Result<Activation> {
        let new = self.sentence_transformers.as_ref().and_then(|config| config.activation_fn.as_ref());
        let named = [
            ("activation_fn", new),
            ("sbert_ce_default_activation_function", self.sbert_ce_default_activation_function.as_ref()),
        ];
        match named.into_iter().find_map(|(field, class)| Some((field, class?))) {
            Some((field, class)) => in_file(&self.path, || Activation::of_class(field, class)),
            None if head.width == 1 && !head.is_per_token() => Ok(Activation::Sigmoid),
            None => Ok(Activation::Identity),
        }
    }

    /// The names of `count` labels. Those that config.json lacks are as transformers makes them up.
    pub fn labels(&self, count: usize) -> Vec<CString> {
        let given = |index: usize| {
            let name = self.id2label.as_ref()?.get(&index.to_string())?;
            Some(name.as_str().map_or_else(|| name.to_string(), String::from))
        };
        let name = |index| given(index).unwrap_or_else(|| format!("LABEL_{index}")).replace('\0', "\\0");
        (0..count).map(|index| CString::new(name(index)).expect("no NUL is left")).collect()
    }
}
