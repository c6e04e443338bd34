//! All that a folder says about its model.

use super::architecture::Architecture;
use super::classifier::ClassifierConfig;
use super::modules::Modules;
use super::sentence::Sentence;
use super::{Head, Task};
use crate::checkpoint::{TensorFile, TokenizerConfig};
use crate::host::{Error, Location, Result};
use crate::ops::Activation;
use crate::ops::pool::Pooling;
use std::ffi::CString;
use std::sync::Arc;

pub struct Checkpoint {
    /// Holds config.json, the weights and the tokenizer.
    pub encoder_folder: Location,
    pub architecture: Architecture,
    pub sentence: Sentence,
    pub tokenizer_config: TokenizerConfig,
    /// The encoder's tensors, and maybe a classifier's.
    pub file: Arc<TensorFile>,
    /// For each [`Task`], its head or the reason why there is none.
    pub heads: [Result<Head>; 2],
    /// From logits to scores.
    pub score_activation: Activation,
    pub labels: Vec<CString>,
}

impl Checkpoint {
    pub fn read(folder: &Location) -> Result<Self> {
        ensure!(
            folder.is_folder() != Some(false),
            BadFile,
            "{} is not a folder; give the folder that holds config.json",
            folder.display()
        );
        let modules = Modules::read(folder)?;
        let architecture = Architecture::read(&modules.encoder_folder)?;
        let tokenizer_config = TokenizerConfig::read(&modules.encoder_folder)?;
        let sentence = Sentence::read(folder, &modules, &architecture, &tokenizer_config)?;
        let file = Arc::new(TensorFile::open_in(&modules.encoder_folder)?);
        let (heads, score_activation, labels) = read_heads(&modules, &architecture, &sentence, &file)?;
        Ok(Self {
            encoder_folder: modules.encoder_folder,
            architecture,
            sentence,
            tokenizer_config,
            file,
            heads,
            score_activation,
            labels,
        })
    }

    pub fn head(&self, task: Task) -> Result<&Head> {
        self.heads[task as usize].as_ref().map_err(|why| Error { status: why.status, message: why.message.clone() })
    }
}

/// The heads, with the activation and the names of the scores. A folder that sentence-transformers would embed with
/// opens even if its classifier is not supported; asking for scores then says why.
fn read_heads(
    modules: &Modules,
    architecture: &Architecture,
    sentence: &Sentence,
    file: &Arc<TensorFile>,
) -> Result<([Result<Head>; 2], Activation, Vec<CString>)> {
    let is_reranker = || Err(error!(Unsupported, "the checkpoint is a reranker and gives no vectors; ask for scores"));
    let (mut embedding, scoring) = match modules.head(architecture.hidden)? {
        Some((Task::Embed, head)) => (Ok(head), None),
        Some((Task::Score, head)) => (is_reranker(), Some(head)),
        None if modules.listed => (is_reranker(), None),
        None => (Ok(Head::new(architecture.hidden, vec![Pooling::Mean])), None),
    };
    if let (Ok(head), Some(kept)) = (&mut embedding, sentence.truncate_dim) {
        head.dimension = head.dimension.min(kept);
    }
    let scores = ClassifierConfig::read(&modules.encoder_folder)?.and_then(|config| {
        let head = scoring.map_or_else(|| config.head(architecture, file), Ok)?;
        let activation = sentence.score_activation.map_or_else(|| config.score_activation(&head), Ok)?;
        Ok((config.labels(head.width), activation, head))
    });
    match scores {
        Ok((labels, activation, head)) => Ok(([embedding, Ok(head)], activation, labels)),
        Err(why) if embedding.is_ok() => Ok(([embedding, Err(why)], Activation::Identity, vec![])),
        Err(why) => Err(why),
    }
}
