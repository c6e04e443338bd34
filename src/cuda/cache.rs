//! The kernel cache on disk. An entry is a cubin followed by a SHA-256 of its key and itself, in a file named
//! after the key. Entries appear by rename, so a reader sees a whole one or none; anything else reads as a miss.

use crate::host::partial_file;
use sha2::{Digest, Sha256};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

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
    pub path: PathBuf,
}

impl Entry {
    /// The key covers `inputs` and nothing about the compiler, so that a hit needs no NVRTC.
    pub fn new<'a>(folder: &Path, kernel: &str, inputs: impl Iterator<Item = &'a str>) -> Self {
        let hash = inputs.fold(Sha256::new(), |hash, input| hash.chain_update(input).chain_update([0]));
        let key: [u8; 32] = hash.finalize().into();
        let short = key[..16].iter().fold(0u128, |number, &byte| number << 8 | u128::from(byte));
        Self { key, path: folder.join(format!("{kernel}-{short:032x}.cubin")) }
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        // Opening a pipe would block the host.
        self.path.metadata().ok().filter(|facts| facts.is_file() && facts.len() <= LARGEST_ENTRY)?;
        let mut bytes = Vec::new();
        std::fs::File::open(&self.path).ok()?.take(LARGEST_ENTRY).read_to_end(&mut bytes).ok()?;
        let seal = bytes.split_off(bytes.len().checked_sub(32)?);
        (seal == self.seal(&bytes)).then_some(bytes)
    }

    pub fn write(&self, cubin: &[u8]) -> std::io::Result<()> {
        let mut file = new_file(self.path.parent().unwrap_or(Path::new(".")))?;
        file.write_all(cubin)?;
        file.write_all(&self.seal(cubin))?;
        file.persist(&self.path)?;
        Ok(())
    }

    fn seal(&self, cubin: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update(self.key).chain_update(cubin).finalize().into()
    }
}
