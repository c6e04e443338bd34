//! Compiled kernels in a folder: the cache, or the one that a host ships. An entry is a cubin or PTX followed by a
//! SHA-256 of its key and itself, in a file named after the key. Entries appear by rename, so a reader sees a whole one
//! or none.

use super::code_target::Format;
use crate::host::{Location, Result, partial_file};
use sha2::{Digest, Sha256};
use std::io::{Read, Write};
use std::path::Path;

const LARGEST_ENTRY: u64 = 64 << 20;

/// A file in the cache that is removed unless it becomes an entry.
pub fn new_file(folder: &Path) -> std::io::Result<tempfile::NamedTempFile> {
    std::fs::create_dir_all(folder)?;
    partial_file(folder, false)
}

pub fn count_entries(folder: &Path) -> usize {
    let files = std::fs::read_dir(folder).into_iter().flatten().flatten();
    files.filter(|file| file.path().extension().is_some_and(|extension| extension == "cubin")).count()
}

pub struct Entry {
    key: [u8; 32],
    pub name: String,
}

impl Entry {
    /// The key covers `inputs` and nothing about the compiler, so that a hit needs no NVRTC.
    pub fn new<'a>(kernel: &str, format: Format, inputs: impl Iterator<Item = &'a str>) -> Self {
        let hash = inputs.fold(Sha256::new(), |hash, input| hash.chain_update(input).chain_update([0]));
        let key: [u8; 32] = hash.finalize().into();
        let short = key[..16].iter().fold(0u128, |number, &byte| number << 8 | u128::from(byte));
        let extension = if format == Format::Cubin { "cubin" } else { "ptx" };
        Self { key, name: format!("{kernel}-{short:032x}.{extension}") }
    }

    /// Anything but a whole entry is a miss, since it can be compiled again.
    pub fn read_cached(&self, folder: &Path) -> Option<Vec<u8>> {
        let path = folder.join(&self.name);
        // Opening a pipe would block the host.
        path.metadata().ok().filter(|facts| facts.is_file() && facts.len() <= LARGEST_ENTRY)?;
        let mut bytes = Vec::new();
        std::fs::File::open(path).ok()?.take(LARGEST_ENTRY).read_to_end(&mut bytes).ok()?;
        self.unseal(bytes)
    }

    /// Only an absent entry is a miss. A damaged one would otherwise go unnoticed on every machine that has NVRTC.
    pub fn read_shipped(&self, folder: &Location) -> Result<Option<Vec<u8>>> {
        let Some(file) = folder.join(&self.name).open_optional()? else { return Ok(None) };
        let image = self.unseal(file.read_all(LARGEST_ENTRY)?);
        let path = file.path.display();
        ensure!(image.is_some(), BadFile, "{path} is damaged; precompile it again, and ship it as a binary file");
        Ok(image)
    }

    pub fn write(&self, folder: &Path, image: &[u8]) -> std::io::Result<()> {
        let mut file = new_file(folder)?;
        file.write_all(image)?;
        file.write_all(&self.seal(image))?;
        file.persist(folder.join(&self.name))?;
        Ok(())
    }

    fn seal(&self, image: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update(self.key).chain_update(image).finalize().into()
    }

    fn unseal(&self, mut bytes: Vec<u8>) -> Option<Vec<u8>> {
        let seal = bytes.split_off(bytes.len().checked_sub(32)?);
        (seal == self.seal(&bytes)).then_some(bytes)
    }
}
