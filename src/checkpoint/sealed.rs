//! What the library itself stores: safetensors of f32, with a versioned label and checksums.
//!
//! The header's note `inlay` is a JSON object: `format`, `version`, `content`, and `sha256`, which has the digest of
//! each tensor's bytes. The note `inlay_sha256` is the digest of that text.

use super::replace::unwritable;
use crate::host::{Result, Room};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::io::{Seek, SeekFrom, Write};

/// The name and shape of each tensor, in the order of their values.
pub type Contents = [(String, Vec<usize>)];
/// Takes a tensor's values, piece by piece.
pub type Sink<'a> = &'a mut dyn FnMut(&[f32]) -> Result;

/// The memory that one tensor's entries take while a header is made.
const HEADER_ENTRY_BYTES: usize = 4 << 10;

pub trait Format: Serialize + DeserializeOwned {
    const NAME: &'static str;
    const VERSION: u32;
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
    pub fn add(&mut self, values: &[f32]) {
        self.0.update(bytes_of(values));
    }

    fn text(self) -> String {
        self.0.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

fn bytes_of(values: &[f32]) -> &[u8] {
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
        let damaged = |why: &dyn std::fmt::Display| error!(BadFile, "{source} is damaged ({why}); use another copy");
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

/// Its length does not depend on the digests.
fn header<T: Format>(content: &T, tensors: &Contents, digests: &[String]) -> Vec<u8> {
    let sha256 = tensors.iter().zip(digests).map(|((name, _), digest)| (name.clone(), digest.clone())).collect();
    let label = json!(Label { format: T::NAME.into(), version: T::VERSION, content, sha256 }).to_string();
    let (mut header, mut end) = (json!({"__metadata__": {"inlay_sha256": digest(&label), "inlay": label}}), 0);
    for (name, shape) in tensors {
        let start = end;
        end += shape.iter().product::<usize>() * size_of::<f32>();
        header[name] = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, end]});
    }
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

fn header_length<T: Format>(content: &T, tensors: &Contents) -> usize {
    header(content, tensors, &vec![digest(""); tensors.len()]).len()
}

pub fn size<T: Format>(content: &T, tensors: &Contents) -> usize {
    let values: usize = tensors.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
    header_length(content, tensors) + values * size_of::<f32>()
}

/// Room to list that many tensors, and to make their header.
pub fn reserve_header(tensors: usize) -> Result<Room> {
    Room::reserve("the file's header", tensors * HEADER_ENTRY_BYTES)
}

/// `produce` gives the values of the tensor with some number to a sink. `target` names `out` in errors.
pub fn write<T: Format>(
    (target, out): (&str, &mut (impl Write + Seek)),
    content: &T,
    tensors: &Contents,
    mut produce: impl FnMut(usize, Sink) -> Result,
) -> Result {
    let failed = |cause| unwritable(&target, cause);
    out.seek(SeekFrom::Start(header_length(content, tensors) as u64)).map_err(failed)?;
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
