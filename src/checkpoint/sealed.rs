//! What the library itself stores: safetensors with a versioned label and checksums.
//!
//! The header's note `inlay` is a JSON object: `format`, `version`, `content`, and `sha256`, which has the digest of
//! each tensor's bytes. The note `inlay_sha256` is the digest of that text.

use super::json_room;
use crate::host::{Error, Result, Room, unwritable};
use bytemuck::Pod;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{Seek, Write};

/// The name and shape of each tensor, in the order of their values.
pub type Contents = [(String, Vec<usize>)];
/// Takes a tensor's values, piece by piece.
pub type Sink<'a, V> = &'a mut dyn FnMut(&[V]) -> Result;

/// The memory that one tensor's entries take while a header is made.
const HEADER_ENTRY_BYTES: usize = 4 << 10;

pub trait Format: Serialize + DeserializeOwned {
    const NAME: &'static str;
    const VERSION: u32;

    fn dtype(&self, _tensor: &str) -> Dtype {
        Dtype::F32
    }
}

#[derive(Serialize, Deserialize)]
pub struct Label<T> {
    format: String,
    pub version: u32,
    pub content: T,
    sha256: BTreeMap<String, String>,
}

/// The digest of one tensor.
#[derive(Default)]
pub struct Checksum(Sha256);

impl Checksum {
    pub fn add(&mut self, values: &[impl Pod]) {
        self.0.update(bytes_of(values));
    }

    fn text(self) -> String {
        self.0.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

fn bytes_of(values: &[impl Pod]) -> &[u8] {
    const { assert!(cfg!(target_endian = "little"), "safetensors is little-endian") };
    bytemuck::cast_slice(values)
}

fn digest(text: &str) -> String {
    Checksum(Sha256::new_with_prefix(text)).text()
}

impl<T: Format> Label<T> {
    /// `None` for what the library did not write. `note` gives the header's notes, and `source` names it in errors.
    pub fn read<'a>(source: &str, note: impl Fn(&str) -> Option<&'a str>) -> Result<Option<Self>> {
        let Some(text) = note("inlay") else { return Ok(None) };
        let damaged = |why: &dyn Display| error!(BadFile, "{source} is damaged ({why}); use another copy");
        if note("inlay_sha256") != Some(&digest(text)) {
            return Err(damaged(&"its label fails its checksum"));
        }
        let Label::<Value> { format, version, content, sha256 } =
            serde_json::from_str(text).map_err(|cause| damaged(&cause))?;
        ensure!(format == T::NAME, BadFile, "{source} holds a {format}, not a {}", T::NAME);
        ensure!(
            (1..=T::VERSION).contains(&version),
            Unsupported,
            "{source} has format version {version}, and this library reads up to {}; use a newer library",
            T::VERSION
        );
        Ok(Some(Self { format, version, content: T::deserialize(content).map_err(|cause| damaged(&cause))?, sha256 }))
    }

    pub fn verify(&self, source: &str, name: &str, checksum: Checksum) -> Result {
        let whole = self.sha256.get(name) == Some(&checksum.text());
        ensure!(whole, BadFile, "{source} is damaged ({name} fails its checksum); use another copy");
        Ok(())
    }
}

/// A whole file in the host's memory, whose label has been checked.
pub struct Opened<'a, T> {
    pub label: Label<T>,
    tensors: SafeTensors<'a>,
    names: Names,
    size: usize,
}

/// What errors call such a file, and the export that writes it.
#[derive(Clone, Copy)]
pub struct Names {
    pub source: &'static str,
    pub writer: &'static str,
}

impl Names {
    fn damaged(self, why: &dyn Display, size: usize) -> Error {
        let Self { source, writer } = self;
        error!(BadFile, "{source} is damaged ({why}), or its size is not {size}; pass all that {writer} wrote")
    }
}

impl<'a, T: Format> Opened<'a, T> {
    pub fn new(names: Names, bytes: &'a [u8]) -> Result<Self> {
        let damaged = |why: &dyn Display| names.damaged(why, bytes.len());
        let text =
            bytes.split_first_chunk().and_then(|(length, rest)| rest.get(..u64::from_le_bytes(*length) as usize));
        let _room = json_room::reserve(&names.source, text.unwrap_or_default(), 0)?;
        let (_, header) = SafeTensors::read_metadata(bytes).map_err(|cause| damaged(&cause))?;
        let label = Label::read(names.source, |key| header.metadata().as_ref()?.get(key).map(String::as_str))?;
        let label = label.ok_or_else(|| damaged(&"it has no label"))?;
        let tensors = SafeTensors::deserialize(bytes).map_err(|cause| damaged(&cause))?;
        Ok(Self { label, tensors, names, size: bytes.len() })
    }

    /// The bytes of a tensor that has this shape, the label's type, and its checksum. They may have any alignment.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<&'a [u8]> {
        let dtype = self.label.content.dtype(name);
        let tensor = self.tensors.tensor(name).ok().filter(|tensor| tensor.dtype() == dtype && tensor.shape() == shape);
        let missing = || self.names.damaged(&format_args!("it has no {name} of shape {shape:?}"), self.size);
        let bytes = tensor.ok_or_else(missing)?.data();
        self.label.verify(self.names.source, name, Checksum(Sha256::new_with_prefix(bytes)))?;
        Ok(bytes)
    }
}

fn tensor_bytes(content: &impl Format, name: &str, shape: &[usize]) -> usize {
    shape.iter().product::<usize>() * content.dtype(name).bitsize() / 8
}

/// Its length does not depend on the digests.
fn header<T: Format>(content: &T, tensors: &Contents, digests: &[String]) -> Vec<u8> {
    let sha256 = tensors.iter().zip(digests).map(|((name, _), digest)| (name.clone(), digest.clone())).collect();
    let label = json!(Label { format: T::NAME.into(), version: T::VERSION, content, sha256 }).to_string();
    let (mut header, mut end) = (json!({"__metadata__": {"inlay_sha256": digest(&label), "inlay": label}}), 0);
    for (name, shape) in tensors {
        let start = end;
        end += tensor_bytes(content, name, shape);
        header[name] = json!({"dtype": content.dtype(name), "shape": shape, "data_offsets": [start, end]});
    }
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

fn header_length<T: Format>(content: &T, tensors: &Contents) -> usize {
    header(content, tensors, &vec![digest(""); tensors.len()]).len()
}

pub fn size<T: Format>(content: &T, tensors: &Contents) -> usize {
    let bytes: usize = tensors.iter().map(|(name, shape)| tensor_bytes(content, name, shape)).sum();
    header_length(content, tensors) + bytes
}

/// Room to list that many tensors, and to make their header.
pub fn reserve_header(tensors: usize) -> Result<Room> {
    Room::reserve("the file's header", tensors * HEADER_ENTRY_BYTES)
}

/// `produce` gives the values of the tensor with some number to a sink. `target` names `out` in errors.
pub fn write<T: Format, V: Pod>(
    (target, out): (&str, &mut (impl Write + Seek + ?Sized)),
    content: &T,
    tensors: &Contents,
    mut produce: impl FnMut(usize, Sink<V>) -> Result,
) -> Result {
    let failed = |cause| unwritable(&target, cause);
    out.write_all(&vec![0; header_length(content, tensors)]).map_err(failed)?;
    let mut digests = Vec::new();
    for index in 0..tensors.len() {
        let mut checksum = Checksum::default();
        produce(index, &mut |values| {
            checksum.add(values);
            out.write_all(bytes_of(values)).map_err(failed)
        })?;
        digests.push(checksum.text());
    }
    out.rewind().and_then(|()| out.write_all(&header(content, tensors, &digests))).map_err(failed)
}
