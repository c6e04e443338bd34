//! The keys of a GGUF file. Their values stay as the file has them until they are asked for.

use crate::host::{Error, Result, try_with_capacity};
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// Of a value, or of an array's elements.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// With their bytes.
    Unsigned(usize),
    Signed(usize),
    Float(usize),
    Flag,
    Text,
}

pub(super) struct Entry {
    pub kind: Kind,
    /// For an array.
    pub count: Option<usize>,
    /// In the header. Each text has its length before it.
    pub bytes: Range<usize>,
}

/// Each getter gives `None` for a key that is absent, and an error for one of another type.
pub struct Keys {
    pub(super) path: PathBuf,
    pub(super) header: Vec<u8>,
    pub(super) entries: HashMap<String, Entry>,
}

impl Keys {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn contains(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        let Some(entry) = self.entries.get(key) else { return Ok(None) };
        let is_text = entry.kind == Kind::Text && entry.count.is_none();
        let text = is_text.then(|| str::from_utf8(&self.header[entry.bytes.clone()][8..]).ok()).flatten();
        text.map(Some).ok_or_else(|| self.is_not(key, "text in UTF-8"))
    }

    pub fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        let Some(entry) = self.entries.get(key) else { return Ok(None) };
        let wrong = || self.is_not(key, "a list of texts in UTF-8");
        let count = entry.count.filter(|_| entry.kind == Kind::Text).ok_or_else(wrong)?;
        let (mut texts, mut rest) = (try_with_capacity(count)?, &self.header[entry.bytes.clone()]);
        while let Some((length, after)) = rest.split_first_chunk() {
            let text;
            (text, rest) = after.split_at(u64::from_le_bytes(*length) as usize);
            texts.push(str::from_utf8(text).map_err(|_| wrong())?);
        }
        Ok(Some(texts))
    }

    /// A single number counts as a list of one, and a flag as 0 or 1.
    pub fn numbers<'a>(&'a self, key: &str) -> Result<Option<impl ExactSizeIterator<Item = f64> + use<'a>>> {
        let Some(&Entry { kind, ref bytes, .. }) = self.entries.get(key) else { return Ok(None) };
        let size = kind.bytes().ok_or_else(|| self.is_not(key, "a number"))?;
        Ok(Some(self.header[bytes.clone()].chunks_exact(size).map(move |bytes| kind.number(bytes))))
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        let Some(mut numbers) = self.numbers(key)? else { return Ok(None) };
        let only = numbers.next().filter(|number| number.is_finite() && numbers.len() == 0);
        only.map(Some).ok_or_else(|| self.is_not(key, "one finite number"))
    }

    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        self.number(key)?.map(|number| self.whole(key, number)).transpose()
    }

    /// One of a key's numbers as a count.
    pub fn whole(&self, key: &str, number: f64) -> Result<usize> {
        let is_whole = number >= 0.0 && number.fract() == 0.0;
        is_whole.then_some(number as usize).ok_or_else(|| self.is_not(key, "a whole number from 0 on"))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        Ok(self.count(key)?.map(|number| number != 0))
    }

    /// The value that one of the getters gives.
    pub fn required<'a, T>(&'a self, key: &str, get: impl FnOnce(&'a Self, &str) -> Result<Option<T>>) -> Result<T> {
        get(self, key)?.ok_or_else(|| error!(BadFile, "{} has no key {key}; use another copy", self.path.display()))
    }

    pub fn is_not(&self, key: &str, wanted: &str) -> Error {
        error!(BadFile, "{key} in {} is not {wanted}; use another copy", self.path.display())
    }
}

impl Kind {
    /// `None` for an array, and for an id that GGUF does not have.
    pub fn of(id: u32) -> Option<Self> {
        Some(match id {
            0 | 2 | 4 => Self::Unsigned(1 << (id / 2)),
            1 | 3 | 5 => Self::Signed(1 << (id / 2)),
            6 => Self::Float(4),
            7 => Self::Flag,
            8 => Self::Text,
            10 => Self::Unsigned(8),
            11 => Self::Signed(8),
            12 => Self::Float(8),
            _ => return None,
        })
    }

    pub fn bytes(self) -> Option<usize> {
        match self {
            Self::Unsigned(bytes) | Self::Signed(bytes) | Self::Float(bytes) => Some(bytes),
            Self::Flag => Some(1),
            Self::Text => None,
        }
    }

    fn number(self, bytes: &[u8]) -> f64 {
        let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        match self {
            Self::Float(4) => f32::from_bits(bits as u32).into(),
            Self::Float(_) => f64::from_bits(bits),
            Self::Signed(size) => ((bits << (64 - 8 * size)) as i64 >> (64 - 8 * size)) as f64,
            _ => bits as f64,
        }
    }
}
