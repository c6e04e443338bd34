//! GGUF files, whole or split. They hold keys beside their tensors, and may hold a tokenizer.

mod header;
mod keys;
mod types;
mod vocabulary;

pub use keys::Keys;
pub use vocabulary::Vocabulary;

use super::files::has_ending;
use super::tensors::MOST_SHARDS;
use super::{TensorFile, names_folder};
use crate::host::{Location, Result};
use header::Header;

pub struct Gguf {
    pub keys: Keys,
    pub tensors: TensorFile,
}

impl Gguf {
    /// Whether a checkpoint's path is meant as a GGUF file. Some tools store those without an extension.
    pub fn is_named_by(path: &Location) -> Result<bool> {
        Ok(!names_folder(path)? && (has_ending(path.path(), "gguf") || path.exists()?))
    }

    /// Tells a GGUF file from a safetensors one, whatever its name.
    pub fn is_at(path: &Location) -> Result<bool> {
        let (file, mut magic) = (path.open()?, [0; 4]);
        Ok(file.length >= 4 && file.read_at(0, &mut magic).map(|()| magic == *b"GGUF")?)
    }

    /// A repository of GGUF files has one for each quantisation, so its folder names no model.
    pub fn refuse_folder_of_files(folder: &Location) -> Result {
        let has = |name| folder.join(name).exists();
        match folder.list().into_iter().filter(|path| has_ending(path, "gguf")).min() {
            Some(file) if !has("model.safetensors")? && !has("model.safetensors.index.json")? => Err(error!(
                BadFile,
                "{} is a folder of GGUF files; name one, such as {}",
                folder.display(),
                file.display()
            )),
            _ => Ok(()),
        }
    }

    /// Checks the header against the file's length. Any part of a split file stands for all of them.
    pub fn open(path: &Location) -> Result<Self> {
        let (named, mut tensors) = (Header::read(path)?, TensorFile::empty(path.path().into()));
        let (index, count) = named.part()?;
        if count == 1 {
            return Ok(Self { keys: named.add_to(&mut tensors)?, tensors });
        }
        let (paths, total) = (paths_of_parts(path, index, count)?, named.keys.count("split.tensors.count")?);
        drop(named);
        let mut first_keys = None;
        for (index, part) in paths.into_iter().enumerate() {
            let (number, file) = (index + 1, part.display().to_string());
            ensure!(
                part.exists()?,
                BadFile,
                "{file}, part {number} of a GGUF file in {count} parts, is missing; download them all into one folder"
            );
            let header = Header::read(&part)?;
            ensure!(
                header.part()? == (index, count) && header.keys.count("split.tensors.count")? == total,
                BadFile,
                "{file} is not part {number} of {count} of {}; use the parts of one file",
                path.display()
            );
            first_keys.get_or_insert(header.add_to(&mut tensors)?);
        }
        let found = tensors.tensors.len();
        if let Some(total) = total.filter(|&total| total != found) {
            let file = path.display();
            return Err(error!(BadFile, "the parts of {file} have {found} of {total} tensors; download them again"));
        }
        Ok(Self { keys: first_keys.expect("there are parts"), tensors })
    }
}

/// As llama-gguf-split names them, given that of the part with this index.
fn paths_of_parts(path: &Location, index: usize, count: usize) -> Result<Vec<Location>> {
    let (file, ending) = (path.display(), |index: usize| format!("-{:05}-of-{count:05}.gguf", index + 1));
    ensure!(count <= MOST_SHARDS, Unsupported, "{file} is split into {count} parts; the limit is {MOST_SHARDS}");
    let stem = path.path().file_name().and_then(|name| name.to_str()?.strip_suffix(&ending(index)));
    let stem = stem.ok_or_else(|| {
        let (number, ending) = (index + 1, ending(index));
        error!(BadFile, "{file} is part {number} of {count}, so its name must end in {ending}, beside the other parts")
    })?;
    Ok((0..count).map(|index| path.folder().join(&format!("{stem}{}", ending(index)))).collect())
}
