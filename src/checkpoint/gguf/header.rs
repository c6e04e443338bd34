//! Parsing the header of one GGUF file. Every count is bounded before anything is allocated for it.

use super::keys::{Entry, Keys, Kind};
use super::types;
use crate::checkpoint::TensorFile;
use crate::checkpoint::files::refuse_pointer;
use crate::checkpoint::tensors::Tensor;
use crate::host::{Error, File, Location, Result, Room, unreadable};
use std::collections::HashMap;
use std::fmt::Display;
use std::ops::Range;

/// With the largest published vocabularies, a header has about 16 MiB.
const LARGEST_HEADER: usize = 64 << 20;
const MOST_KEYS: usize = 1 << 14;
/// In all parts together.
const MOST_TENSORS: usize = 1 << 16;
const LONGEST_NAME: usize = 256;
const MOST_AXES: usize = 5;
/// What a key or a tensor takes in our tables, while those grow.
const ENTRY_BYTES: usize = 4 * LONGEST_NAME;
const READ_AHEAD: usize = 1 << 16;
const ARRAY: u32 = 9;

pub struct Header {
    pub keys: Keys,
    file: File,
    /// In the order of their values.
    tensors: Vec<Tensor>,
    _room: Room,
}

/// Reads as much of the start of a file as has been asked for.
struct Reader {
    file: File,
    bytes: Vec<u8>,
    position: usize,
}

impl Header {
    pub fn read(path: &Location) -> Result<Self> {
        let mut reader = Reader { file: path.open()?, bytes: Vec::new(), position: 0 };
        reader.check_format()?;
        let tensor_count = reader.count("the count of tensors", MOST_TENSORS)?;
        let key_count = reader.count("the count of keys", MOST_KEYS)?;
        let room = (tensor_count + key_count) * ENTRY_BYTES;
        let _room = Room::reserve(format_args!("reading {}", reader.file.path.display()), room)?;
        let mut entries = HashMap::new();
        for _ in 0..key_count {
            let key = reader.name("a key")?;
            if entries.insert(key.clone(), reader.entry(&key)?).is_some() {
                return Err(reader.damaged(format_args!("has the key {key} twice")));
            }
        }
        let mut tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>>>()?;
        let keys = Keys { path: reader.file.path.clone(), header: std::mem::take(&mut reader.bytes), entries };
        reader.place(&mut tensors, keys.count("general.alignment")?.unwrap_or(32))?;
        Ok(Self { keys, file: reader.file, tensors, _room })
    }

    /// Its index among the parts of a split file, and their number.
    pub fn part(&self) -> Result<(usize, usize)> {
        let count = self.keys.count("split.count")?.unwrap_or(1).max(1);
        let index = self.keys.count("split.no")?.unwrap_or(0);
        if index < count { Ok((index, count)) } else { Err(self.keys.is_not("split.no", "below split.count")) }
    }

    pub fn add_to(self, all: &mut TensorFile) -> Result<Keys> {
        let (file, count) = (self.keys.path.display(), all.tensors.len() + self.tensors.len());
        ensure!(count <= MOST_TENSORS, BadFile, "{file} brings the tensors to {count}; the limit is {MOST_TENSORS}");
        for tensor in self.tensors {
            if let Some(twin) = all.tensors.insert(tensor.name.clone(), Tensor { shard: all.shards.len(), ..tensor }) {
                return Err(error!(BadFile, "{file} has a second tensor {}; download it again", twin.name));
            }
        }
        all.shards.push(self.file);
        Ok(self.keys)
    }
}

impl Reader {
    fn check_format(&mut self) -> Result {
        let start: [u8; 8] = self.array()?;
        refuse_pointer(&self.file.path, &start)?;
        let ((magic, version), file) = (start.split_at(4), self.file.path.display());
        ensure!(
            magic == b"GGUF",
            BadFile,
            "{file} is not a GGUF file: it starts with \"{}\"; name a GGUF file, or a checkpoint's folder",
            start.escape_ascii()
        );
        let version = u32::from_le_bytes(version.try_into().expect("it has four bytes"));
        ensure!(
            !(1..=3).contains(&version.swap_bytes()),
            Unsupported,
            "{file} is a big-endian GGUF file; use a little-endian one"
        );
        ensure!(version == 3, Unsupported, "{file} has GGUF version {version}; use a file of version 3");
        Ok(())
    }

    fn entry(&mut self, key: &str) -> Result<Entry> {
        let (mut id, mut count) = (self.word()?, None);
        if id == ARRAY {
            id = self.word()?;
            count = Some(self.count(format_args!("the length of {key}"), LARGEST_HEADER)?);
        }
        let kind = Kind::of(id).ok_or_else(|| self.damaged(format_args!("has values of type {id} in {key}")))?;
        let start = self.position;
        match kind.bytes() {
            Some(size) => {
                self.take(size * count.unwrap_or(1))?;
            }
            None => {
                for _ in 0..count.unwrap_or(1) {
                    let length = self.count(format_args!("the length of a text in {key}"), LARGEST_HEADER)?;
                    self.take(length)?;
                }
            }
        }
        Ok(Entry { kind, count, bytes: start..self.position })
    }

    /// With its bytes counted from the start of the data.
    fn tensor(&mut self) -> Result<Tensor> {
        let (name, axes) = (self.name("a tensor's name")?, self.word()? as usize);
        if !(1..=MOST_AXES).contains(&axes) {
            return Err(self.damaged(format_args!("gives {name} {axes} axes, and the limit is {MOST_AXES}")));
        }
        let sizes = (0..axes).map(|_| self.count(format_args!("a size of {name}"), u32::MAX as usize));
        let mut shape = sizes.collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let stored = types::stored(self.word()?).map_err(|kind| {
            let (file, supported) = (self.file.path.display(), types::SUPPORTED);
            error!(Unsupported, "{name} in {file} has type {kind}; use a file with only {supported}, such as Q4_K_M")
        })?;
        let (start, (values, bytes)) = (u64::from_le_bytes(self.array()?), types::block_of(stored));
        if !shape[axes - 1].is_multiple_of(values) {
            return Err(self.damaged(format_args!("gives {name} the shape {shape:?}, but blocks of {values}")));
        }
        let count = shape.iter().fold(1, |count: u64, &size| count.saturating_mul(size as u64));
        if count == 0 {
            return Err(self.damaged(format_args!("gives {name} the shape {shape:?}, which is empty")));
        }
        let end = start.saturating_add((count / values as u64).saturating_mul(bytes as u64));
        Ok(Tensor::new(name, (0, start..end), shape, stored))
    }

    /// Sorts the tensors, and counts their bytes from the start of the file.
    fn place(&self, tensors: &mut [Tensor], alignment: usize) -> Result {
        if !alignment.is_power_of_two() || alignment > LARGEST_HEADER {
            return Err(self.damaged(format_args!("has a general.alignment of {alignment}")));
        }
        let data_start = self.position.next_multiple_of(alignment) as u64;
        tensors.sort_unstable_by_key(|tensor| tensor.bytes.start);
        if let Some([first, second]) = tensors.windows(2).find(|pair| pair[0].bytes.end > pair[1].bytes.start) {
            return Err(self.damaged(format_args!("has tensors that overlap: {} and {}", first.name, second.name)));
        }
        let (length, expected) = (
            self.file.length,
            tensors.last().map_or(self.position as u64, |last| data_start.saturating_add(last.bytes.end)),
        );
        if length < expected || length > expected.next_multiple_of(alignment as u64) {
            let fault = if length < expected { "is truncated" } else { "is too long" };
            return Err(
                self.damaged(format_args!("{fault}: it has {length} bytes, and its header describes {expected}"))
            );
        }
        for Tensor { name, bytes, .. } in tensors {
            if !bytes.start.is_multiple_of(alignment as u64) {
                return Err(self.damaged(format_args!("has {name} at an offset that is no multiple of {alignment}")));
            }
            *bytes = data_start + bytes.start..data_start + bytes.end;
        }
        Ok(())
    }

    fn name(&mut self, what: &str) -> Result<String> {
        let length = self.count(format_args!("the length of {what}"), LONGEST_NAME)?;
        let bytes = self.take(length)?;
        let name = str::from_utf8(&self.bytes[bytes]).map(str::to_owned);
        name.map_err(|_| self.damaged(format_args!("has {what} that is not UTF-8")))
    }

    fn count(&mut self, what: impl Display, most: usize) -> Result<usize> {
        let count = u64::from_le_bytes(self.array()?);
        match count <= most as u64 {
            true => Ok(count as usize),
            false => Err(self.damaged(format_args!("gives {what} as {count}, and the limit is {most}"))),
        }
    }

    fn word(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn array<const SIZE: usize>(&mut self) -> Result<[u8; SIZE]> {
        let bytes = self.take(SIZE)?;
        Ok(self.bytes[bytes].try_into().expect("it has that size"))
    }

    /// Where the next bytes are in `self.bytes`.
    fn take(&mut self, count: usize) -> Result<Range<usize>> {
        let (wanted, held, length) = (self.position..self.position + count, self.bytes.len(), self.file.length);
        if wanted.end > held {
            if wanted.end as u64 > length {
                return Err(self.damaged(format_args!("is truncated: its {length} bytes end within its header")));
            }
            if wanted.end > LARGEST_HEADER {
                return Err(self.damaged(format_args!("has a header beyond the limit of {LARGEST_HEADER} bytes")));
            }
            let end = length.min((wanted.end + READ_AHEAD.max(held / 4)).min(LARGEST_HEADER) as u64) as usize;
            let reserved = self.bytes.try_reserve_exact(end - held);
            reserved.map_err(|_| unreadable(&self.file.path, std::io::ErrorKind::OutOfMemory.into()))?;
            self.bytes.resize(end, 0);
            self.file.read_at(held as u64, &mut self.bytes[held..])?;
        }
        self.position = wanted.end;
        Ok(wanted)
    }

    fn damaged(&self, fault: std::fmt::Arguments) -> Error {
        error!(BadFile, "{} {fault}; download it again", self.file.path.display())
    }
}
