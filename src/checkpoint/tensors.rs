//! The tensors of safetensors or GGUF files. They are read, not mapped: a mapped file that shrinks would kill the host
//! with SIGBUS.

use super::views::Rows;
use super::{Blocks, GROUP, Group};
use crate::host::{Error, File, Precision, Result, try_collect, try_with_capacity, try_zeroed, widen_fp8};
use bytemuck::Pod;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use safetensors::Dtype;
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128_with_seed};

pub(super) const MOST_SHARDS: usize = 512;
/// Saved slots depend on it.
const DIGEST_PIECE: usize = 1 << 20;

/// The tensors of one file, or of all the shards of a checkpoint.
pub struct TensorFile {
    /// Of the file or the index.
    path: PathBuf,
    pub(super) shards: Vec<File>,
    pub(super) tensors: HashMap<String, Tensor>,
    /// Tensors that an index lists in a shard which does not have them.
    pub(super) lacking: HashMap<String, usize>,
    /// For each view whose source is missing, that source's name.
    pub(super) missing_sources: HashMap<String, String>,
    pub(super) notes: HashMap<String, String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stored {
    Plain(Dtype),
    Blocks(Blocks),
}

/// A stored tensor, or a view of one.
#[derive(Clone)]
pub(super) struct Tensor {
    /// In the file.
    pub name: String,
    pub shard: usize,
    /// Of all the stored tensor.
    pub bytes: Range<u64>,
    pub shape: Vec<usize>,
    pub stored: Stored,
    pub rows: Option<Rows>,
    pub convert: Option<fn(f32) -> f32>,
    /// Of a matrix: one for all its rows, or one for each.
    pub scales: Option<Arc<[f32]>>,
}

impl Tensor {
    pub fn new(name: String, (shard, bytes): (usize, Range<u64>), shape: Vec<usize>, stored: Stored) -> Self {
        Self { name, shard, bytes, shape, stored, rows: None, convert: None, scales: None }
    }

    fn is_as_stored(&self) -> bool {
        self.convert.is_none() && self.scales.is_none()
    }

    /// Where some of its values are among the stored ones.
    fn runs(&self, part: Range<usize>) -> Vec<Range<usize>> {
        match &self.rows {
            Some(rows) => rows.runs(part, self.shape[1..].iter().product()),
            None => vec![part],
        }
    }
}

impl TensorFile {
    pub(super) fn empty(path: PathBuf) -> Self {
        let (shards, tensors, lacking, missing_sources, notes) = Default::default();
        Self { path, shards, tensors, lacking, missing_sources, notes }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name) || self.lacking.contains_key(name)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// In the order of their values.
    pub fn names(&self) -> Vec<String> {
        let mut all = Vec::from_iter(self.tensors.iter().map(|(name, at)| (at.shard, at.bytes.start, name)));
        all.sort_unstable();
        all.into_iter().map(|(.., name)| name.clone()).collect()
    }

    /// The name that the file has for a tensor.
    pub fn stored_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.tensors.get(name).map(|tensor| &tensor.name).or(self.missing_sources.get(name)).map_or(name, |name| name)
    }

    /// Outermost first.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.tensor(name)?.shape)
    }

    /// One of the texts in the header of a safetensors file.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.notes.get(key).map(String::as_str)
    }

    /// Checks that a tensor is there, with this shape, in a type that [`Self::read`] knows.
    pub fn check(&self, name: &str, shape: &[usize]) -> Result {
        let tensor = self.tensor(name)?;
        if tensor.shape != shape {
            return Err(self.has_other_shape(tensor, format_args!("{shape:?}")));
        }
        let path = self.shards[tensor.shard].path.display();
        match tensor.stored {
            Stored::Plain(Dtype::F32 | Dtype::F16 | Dtype::BF16) | Stored::Blocks(_) => Ok(()),
            Stored::Plain(Dtype::F8_E4M3 | Dtype::F8_E5M2) => self.scale_of(name).map_or(Ok(()), |scale| {
                Err(error!(
                    Unsupported,
                    "{name} in {path} has a scale, {scale}, which would not be applied; dequantise it"
                ))
            }),
            // An integer weight means nothing without the scheme that quantised it.
            Stored::Plain(other) => Err(error!(
                Unsupported,
                "{name} in {path} has type {other:?}; use a checkpoint in F32, F16, BF16, F8_E4M3 or F8_E5M2"
            )),
        }
    }

    pub(super) fn has_other_shape(&self, tensor: &Tensor, implied: std::fmt::Arguments) -> Error {
        let (Tensor { name, shape, .. }, path) = (tensor, self.shards[tensor.shard].path.display());
        error!(
            BadFile,
            "{name} in {path} has shape {shape:?}, but the model's config implies {implied}; use files of one checkpoint"
        )
    }

    /// By the names that compressed-tensors, transformers and ComfyUI give it.
    fn scale_of(&self, name: &str) -> Option<String> {
        let module = name.strip_suffix("weight").unwrap_or(name);
        [format!("{name}_scale"), format!("{name}_scale_inv"), format!("{module}scale_weight")]
            .into_iter()
            .find(|scale| self.contains(scale))
    }

    /// A checked tensor's values.
    pub fn read(&self, name: &str) -> Result<Vec<f32>> {
        self.read_part(name, 0..self.shape(name)?.iter().product())
    }

    /// The type that holds a checked tensor's values as they are: F32 for blocks. `Fp8` stands for both kinds.
    pub fn precision(&self, name: &str) -> Result<Precision> {
        let tensor = self.tensor(name)?;
        Ok(match tensor.stored {
            _ if tensor.convert.is_some() => Precision::F32,
            Stored::Plain(Dtype::F8_E4M3 | Dtype::F8_E5M2) => Precision::Fp8,
            _ if tensor.scales.is_some() => Precision::F32,
            Stored::Plain(Dtype::F16) => Precision::F16,
            Stored::Plain(Dtype::BF16) => Precision::Bf16,
            _ => Precision::F32,
        })
    }

    /// The type of a tensor that [`Self::read_groups`] can read.
    pub fn blocks(&self, name: &str) -> Result<Option<Blocks>> {
        let tensor = self.tensor(name)?;
        Ok(match tensor.stored {
            Stored::Blocks(blocks) if tensor.is_as_stored() && tensor.shape.len() > 1 => Some(blocks),
            _ => None,
        })
    }

    /// Some of a checked tensor's values, counted in row-major order. All must be finite.
    pub fn read_part(&self, name: &str, part: Range<usize>) -> Result<Vec<f32>> {
        let (tensor, first) = (self.tensor(name)?, part.start);
        let mut values = match tensor.stored {
            Stored::Blocks(blocks) => self.dequantise(tensor, blocks, part),
            Stored::Plain(Dtype::F16 | Dtype::BF16) => self.widen_halves(name, part),
            Stored::Plain(Dtype::F8_E4M3) => self.read_bytes(tensor, part, widen_fp8),
            Stored::Plain(Dtype::F8_E5M2) => {
                self.read_bytes(tensor, part, |byte| f16::from_bits(u16::from(byte) << 8).to_f32())
            }
            Stored::Plain(_) => self.read_plain(tensor, part, f32::is_finite),
        }?;
        if let Some(convert) = tensor.convert {
            values.iter_mut().for_each(|value| *value = convert(*value));
        }
        if let Some(scales) = &tensor.scales {
            let each = tensor.shape[0] / scales.len() * tensor.shape[1];
            values.iter_mut().zip(first..).for_each(|(value, index)| *value *= scales[index / each]);
        }
        if !tensor.is_as_stored() && !values.iter().all(|value| value.is_finite()) {
            return Err(self.is_damaged(tensor, "a value that is out of its range"));
        }
        Ok(values)
    }

    /// The same for one of 16 bits, as it is stored.
    pub fn read_halves(&self, name: &str, part: Range<usize>) -> Result<Vec<u16>> {
        let tensor = self.tensor(name)?;
        match tensor.stored {
            Stored::Plain(Dtype::F16) => self.read_plain(tensor, part, |bits| f16::from_bits(bits).is_finite()),
            _ => self.read_plain(tensor, part, |bits| bf16::from_bits(bits).is_finite()),
        }
    }

    /// The same for whole rows of one that has [`Self::blocks`].
    pub fn read_groups(&self, name: &str, part: Range<usize>) -> Result<Vec<Group>> {
        let (tensor, blocks) = (self.tensor(name)?, self.blocks(name)?.expect("it is quantised"));
        let mut groups = try_with_capacity(part.len() / GROUP)?;
        for run in tensor.runs(part) {
            self.unpack(tensor, blocks, run.start / GROUP..run.end / GROUP, |group| groups.push(group))?;
        }
        Ok(groups)
    }

    pub fn stored_bytes(&self, name: &str) -> Result<usize> {
        self.tensor(name).map(|tensor| (tensor.bytes.end - tensor.bytes.start) as usize)
    }

    /// The pieces of a tensor's stored bytes that [`Self::digest`] takes.
    pub fn digest_pieces(&self, name: &str) -> Result<Vec<Range<usize>>> {
        let end = self.stored_bytes(name)?;
        Ok((0..end).step_by(DIGEST_PIECE).map(|start| start..end.min(start + DIGEST_PIECE)).collect())
    }

    /// Of one piece and its place. The sum over all pieces names a checkpoint, however it is cut into shards.
    pub fn digest(&self, name: &str, piece: &Range<usize>) -> Result<u128> {
        let mut bytes = try_zeroed(piece.len())?;
        self.read_from(self.tensor(name)?, piece.start, &mut bytes)?;
        Ok(xxh3_128_with_seed(&bytes, xxh3_64_with_seed(name.as_bytes(), (piece.start / DIGEST_PIECE) as u64)))
    }

    fn widen_halves(&self, name: &str, part: Range<usize>) -> Result<Vec<f32>> {
        let bits = self.read_halves(name, part)?;
        if self.tensor(name)?.stored == Stored::Plain(Dtype::BF16) {
            return try_collect(bits.iter().map(|&bits| f32::from_bits(u32::from(bits) << 16)));
        }
        let mut values = try_zeroed(bits.len())?;
        bits.reinterpret_cast::<f16>().convert_to_f32_slice(&mut values);
        Ok(values)
    }

    fn read_bytes(&self, tensor: &Tensor, part: Range<usize>, widen: fn(u8) -> f32) -> Result<Vec<f32>> {
        let table: [f32; 256] = std::array::from_fn(|byte| widen(byte as u8));
        let bytes = self.read_plain(tensor, part, |byte: u8| table[usize::from(byte)].is_finite())?;
        try_collect(bytes.iter().map(|&byte| table[usize::from(byte)]))
    }

    fn read_plain<T: Pod + Default>(
        &self,
        tensor: &Tensor,
        part: Range<usize>,
        is_finite: impl Fn(T) -> bool,
    ) -> Result<Vec<T>> {
        let has_this_size = matches!(tensor.stored, Stored::Plain(kind) if kind.bitsize() == 8 * size_of::<T>());
        assert!(has_this_size, "{} is read in the type that it has", tensor.name);
        let (mut values, mut done) = (try_zeroed::<T>(part.len())?, 0);
        for run in tensor.runs(part) {
            let bytes = bytemuck::cast_slice_mut(&mut values[done..][..run.len()]);
            self.read_from(tensor, run.start * size_of::<T>(), bytes)?;
            done += run.len();
        }
        match values.iter().fold(true, |finite, &value| finite & is_finite(value)) {
            true => Ok(values),
            false => Err(self.is_damaged(tensor, "an infinity or a NaN")),
        }
    }

    fn dequantise(&self, tensor: &Tensor, blocks: Blocks, part: Range<usize>) -> Result<Vec<f32>> {
        let mut values = try_with_capacity(part.len())?;
        for run in tensor.runs(part) {
            let mut first = run.start / GROUP * GROUP;
            self.unpack(tensor, blocks, run.start / GROUP..run.end.div_ceil(GROUP), |group| {
                let wanted = run.start.saturating_sub(first)..GROUP.min(run.end - first);
                values.extend_from_slice(&group.widen(blocks)[wanted]);
                first += GROUP;
            })?;
        }
        Ok(values)
    }

    /// Gives a run of the stored groups to `take`.
    fn unpack(&self, tensor: &Tensor, blocks: Blocks, groups: Range<usize>, mut take: impl FnMut(Group)) -> Result {
        let each = blocks.values() / GROUP;
        let first = groups.start / each;
        let mut bytes = try_zeroed((groups.end.div_ceil(each) - first) * blocks.bytes())?;
        self.read_from(tensor, first * blocks.bytes(), &mut bytes)?;
        for index in groups {
            let group = blocks.group(&bytes, index - first * each);
            if !group.is_finite() {
                return Err(self.is_damaged(tensor, "a scale that is an infinity or a NaN"));
            }
            take(group);
        }
        Ok(())
    }

    pub(super) fn read_from(&self, tensor: &Tensor, offset: usize, bytes: &mut [u8]) -> Result {
        self.shards[tensor.shard].read_at(tensor.bytes.start + offset as u64, bytes)
    }

    pub(super) fn is_damaged(&self, tensor: &Tensor, fault: &str) -> Error {
        let path = self.shards[tensor.shard].path.display();
        error!(BadFile, "{} in {path} holds {fault}; the checkpoint is damaged", tensor.name)
    }

    pub(super) fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| {
            error!(
                BadFile,
                "{} has no tensor {}, which the model's config implies; use files of one checkpoint",
                self.lacking.get(name).map_or(&self.path, |&shard| &self.shards[shard].path).display(),
                self.stored_name(name)
            )
        })
    }
}
