//! From a path to an encoder's tensors, its config and its tokenizer.

use super::{TextEncoder, clip, t5};
use crate::checkpoint::{Gguf, Keys, PromptTokenizer, TensorFile, names_folder, read_json};
use crate::host::{Location, Result};
use crate::models::checks::{in_file, require, size};
use serde::de::DeserializeOwned;

const MOST_LAYERS: usize = 256;

impl TextEncoder {
    /// Those of a pipeline of diffusers, for the encoder and for its tokenizer.
    fn folders(self) -> [&'static str; 2] {
        match self {
            Self::Clip => ["text_encoder", "tokenizer"],
            Self::T5 => ["text_encoder_2", "tokenizer_2"],
        }
    }

    pub fn name(self) -> &'static str {
        if self == Self::Clip { "CLIP" } else { "T5" }
    }
}

pub struct Stored {
    pub file: TensorFile,
    pub prefix: &'static str,
    config: Option<Location>,
    /// A GGUF file's, and its architecture.
    keys: Option<(Keys, String)>,
}

impl Stored {
    /// A file, an index of shards, or the folder of the encoder or of its pipeline.
    pub fn open(path: &Location, kind: TextEncoder) -> Result<Self> {
        let (mut config, mut keys) = (None, None);
        let file = if names_folder(path)? {
            let [own, _] = kind.folders();
            let folder = if path.join(own).join("config.json").exists()? { &path.join(own) } else { path };
            ensure!(
                config.insert(folder.join("config.json")).exists()?,
                BadFile,
                "{} has neither {own}/config.json nor config.json; name {}'s folder or its file",
                path.display(),
                kind.name()
            );
            TensorFile::open_in(folder)?
        } else if Gguf::is_at(path)? {
            let Gguf { keys: own, tensors } = Gguf::open(path)?;
            let architecture = own.required("general.architecture", Keys::text)?.to_owned();
            let is_t5 = kind == TextEncoder::T5 && ["t5encoder", "t5"].contains(&architecture.as_str());
            let wanted = "t5encoder or t5, and opened as T5";
            in_file(path.path(), || require(is_t5, "general.architecture", &architecture, wanted))?;
            keys = Some((own, architecture));
            t5::from_gguf(tensors)?
        } else {
            let (name, beside) = (path.path().file_name().unwrap_or_default(), path.folder().join("config.json"));
            let name = name.to_string_lossy();
            config = (name.starts_with("model.") && beside.exists()?).then_some(beside);
            if name.ends_with(".json") { TensorFile::open_shards(path)? } else { TensorFile::open(path)? }
        };
        // The last is that of ComfyUI's files with a whole pipeline.
        let (prefixes, matrix): (&[&'static str], _) = match kind {
            TextEncoder::Clip => (&["", "text_model.", "text_encoders.clip_l.transformer.text_model."], clip::MATRIX),
            TextEncoder::T5 => (&["", "text_encoders.t5xxl.transformer."], t5::MATRIX),
        };
        let prefix = prefixes.iter().find(|prefix| file.contains(&format!("{prefix}{matrix}"))).ok_or_else(|| {
            let (path, matrix, name) = (file.path().display(), file.stored_name(matrix), kind.name());
            error!(
                BadFile,
                "{path} has no tensor {matrix}, so it does not hold {name}; name {name}'s folder or its file"
            )
        })?;
        Ok(Self { file: file.with_scales_applied(prefix)?, prefix, config, keys })
    }

    pub fn has(&self, name: &str) -> bool {
        self.file.contains(&format!("{}{name}", self.prefix))
    }

    /// Of a matrix that the model's sizes are taken from.
    pub fn shape(&self, name: &str) -> Result<[usize; 2]> {
        let name = format!("{}{name}", self.prefix);
        match *self.file.shape(&name)? {
            [rows, columns] if rows > 0 && columns > 0 => Ok([rows, columns]),
            ref other => {
                let (name, path) = (self.file.stored_name(&name), self.file.path().display());
                Err(error!(BadFile, "{name} in {path} has shape {other:?}, which is no matrix's; use another copy"))
            }
        }
    }

    /// By a module that each layer has.
    pub fn count_layers(&self, layers: &str, module: &str) -> Result<usize> {
        let count = (0..).take_while(|index| self.has(&format!("{layers}{index}.{module}.weight"))).count();
        in_file(self.file.path(), || size("the number of layers", count, MOST_LAYERS))
    }

    pub fn config<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.config.as_ref().map(read_json).transpose()
    }

    /// One of a GGUF file's keys under its architecture.
    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.keys.as_ref().map_or(Ok(None), |(keys, architecture)| keys.number(&format!("{architecture}.{key}")))
    }

    /// Runs checks of the model's settings, and puts the name of their file before an error.
    pub fn checking<T>(&self, checks: impl FnOnce() -> Result<T>) -> Result<T> {
        in_file(self.config.as_ref().map_or(self.file.path(), Location::path), checks)
    }
}

/// Each field that a config gives must have the size that the tensors have.
pub fn agrees<const COUNT: usize>(fields: [(&str, Option<usize>, usize); COUNT]) -> Result {
    for (field, said, found) in fields {
        let said = said.unwrap_or(found);
        ensure!(said == found, BadFile, "{field} is {said}, but the tensors have {found}; use files of one checkpoint");
    }
    Ok(())
}

pub fn epsilon(field: &str, value: f64) -> Result<f32> {
    require((1e-30..=1.0).contains(&value), field, value, "from 1e-30 to 1").map(|()| value as f32)
}

/// `path` is the folder of the tokenizer or of a pipeline, or that of the encoder within a pipeline.
pub fn open_tokenizer(path: &Location, kind: TextEncoder) -> Result<PromptTokenizer> {
    let [encoder, own] = kind.folders();
    let parent = path.path().parent().filter(|_| path.path().ends_with(encoder));
    let beside = parent.map(|parent| path.with_path(parent).join(own));
    for folder in [path.join(own), path.clone()].iter().chain(&beside) {
        if PromptTokenizer::is_in(folder)? {
            return if kind == TextEncoder::Clip { PromptTokenizer::clip(folder) } else { PromptTokenizer::t5(folder) };
        }
    }
    let files =
        if kind == TextEncoder::Clip { "vocab.json and merges.txt, or tokenizer.json" } else { "tokenizer.json" };
    Err(error!(
        BadFile,
        "{}'s tokenizer is neither in {} nor in a folder {own} there; name a folder with its {files} as \
         config.tokenizer_path",
        kind.name(),
        path.display()
    ))
}
