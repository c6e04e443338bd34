//! What a checkpoint holds, without its values. It comes from files, or from a host that has the tensors in memory.

use crate::checkpoint::{TensorFile, json_room};
use crate::host::Result;
use safetensors::Dtype;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;

/// The header's text that gives each layer's format.
pub const FORMATS: &str = "_quantization_metadata";
/// The ending of a tensor of bytes that gives one layer's, in JSON.
pub const OWN_FORMAT: &str = ".comfy_quant";
/// Such a tensor has about fifty.
const MOST_FORMAT_BYTES: usize = 4096;

#[derive(Deserialize)]
pub struct Entry {
    /// As safetensors names it, or [`Entry::BLOCKS`].
    pub dtype: String,
    pub shape: Vec<usize>,
}

impl Entry {
    pub const BLOCKS: &str = "GGUF blocks";

    pub fn is_float(&self) -> bool {
        ["F32", "F16", "BF16", "F8_E4M3", "F8_E5M2", Self::BLOCKS].contains(&self.dtype.as_str())
    }

    pub fn values(&self) -> usize {
        self.shape.iter().fold(1, |count, &size| count.saturating_mul(size))
    }
}

#[derive(Deserialize)]
pub struct Listing {
    /// For messages.
    #[serde(skip)]
    pub path: String,
    /// [`FORMATS`], and the text of each tensor of [`OWN_FORMAT`] under its name.
    #[serde(rename = "__metadata__", default)]
    pub notes: BTreeMap<String, String>,
    #[serde(flatten)]
    pub tensors: BTreeMap<String, Entry>,
}

impl Listing {
    pub fn of(file: &TensorFile) -> Result<Self> {
        let mut notes = BTreeMap::from_iter(file.note(FORMATS).map(|text| (FORMATS.into(), text.into())));
        let mut tensors = BTreeMap::new();
        for name in file.names() {
            let dtype = file.dtype(&name)?;
            let shape = file.shape(&name)?.to_vec();
            let entry = Entry { dtype: dtype.map_or(Entry::BLOCKS.into(), |dtype| dtype.to_string()), shape };
            if name.ends_with(OWN_FORMAT) && dtype == Some(Dtype::U8) && entry.values() <= MOST_FORMAT_BYTES {
                let text = String::from_utf8_lossy(&file.read_raw(&name, 0..entry.values())?).into_owned();
                notes.insert(name.clone(), text);
            }
            tensors.insert(name, entry);
        }
        Ok(Self { path: file.path().display().to_string(), notes, tensors })
    }

    /// Of the header of a safetensors file, which needs no offsets.
    pub fn parse(header: &str) -> Result<Self> {
        Ok(Self { path: "the checkpoint".into(), ..parse("the checkpoint's header", header)? })
    }

    pub fn has_any_under(&self, start: &str) -> bool {
        self.names_under(start).next().is_some()
    }

    /// What follows `start` in the names that have it.
    pub fn names_under<'a>(&'a self, start: &'a str) -> impl Iterator<Item = &'a str> {
        self.tensors.range(start.to_owned()..).map_while(move |(name, _)| name.strip_prefix(start))
    }
}

/// JSON from within a file. `what` names it in errors.
pub fn parse<T: DeserializeOwned>(what: &str, text: &str) -> Result<T> {
    let _room = json_room::reserve(&what, text.as_bytes(), 0)?;
    serde_json::from_str(text).map_err(|cause| error!(BadFile, "{what} is malformed ({cause}); download it again"))
}
