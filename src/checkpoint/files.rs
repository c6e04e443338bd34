//! A checkpoint's small files.

use super::room;
use crate::error::{Error, Result};
use serde::de::DeserializeOwned;
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

/// The largest published tokenizer files are about 35 MiB.
const LARGEST_TEXT: u64 = 128 << 20;
/// Leaves room for label lists and the token tables of tokenizer_config.json.
const LARGEST_JSON: u64 = 16 << 20;

pub(super) fn unreadable(path: &Path, cause: std::io::Error) -> Error {
    error!(BadFile, "cannot read {}: {cause}", path.display())
}

pub(super) fn malformed(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    error!(BadFile, "{} is malformed: {cause}", path.display())
}

/// Opens a regular file, following symbolic links, and gives its length. A pipe would block the host.
pub(super) fn open(path: &Path) -> Result<(File, u64)> {
    let facts = path.metadata().map_err(|cause| unreadable(path, cause))?;
    ensure!(facts.is_file(), BadFile, "{} is not a regular file", path.display());
    Ok((File::open(path).map_err(|cause| unreadable(path, cause))?, facts.len()))
}

/// A text file, in the encoding that its byte-order mark names, else UTF-8.
pub(super) fn read_text(path: &Path, limit: Option<u64>) -> Result<String> {
    let ((file, length), limit) = (open(path)?, limit.unwrap_or(LARGEST_TEXT));
    ensure!(length <= limit, BadFile, "{} has {length} bytes; the limit is {limit}", path.display());
    let mut text = String::new();
    let mut decoded = encoding_rs_io::DecodeReaderBytes::new(file.take(limit));
    decoded.read_to_string(&mut text).map_err(|cause| unreadable(path, cause))?;
    Ok(text)
}

/// Errors name the field that is wrong.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path, Some(LARGEST_JSON))?;
    room::check(&path.display(), text.as_bytes(), 0)?;
    // By way of a `Value`, in which the last of two equal keys wins, as it does in Python.
    let value: serde_json::Value = serde_json::from_str(&text).map_err(|cause| malformed(path, &cause))?;
    serde_path_to_error::deserialize(value).map_err(|cause| malformed(path, &cause))
}

/// `None` when there is no such file. A dangling link, as a broken download leaves, is an error.
pub fn read_optional_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    path.symlink_metadata().is_ok().then(|| read_json(path)).transpose()
}

/// Joins a path that a checkpoint's own file names, which must stay inside the checkpoint.
pub fn module_folder(folder: &Path, relative: &str) -> Result<PathBuf> {
    inside(folder, "module", relative)
}

pub(super) fn inside(folder: &Path, kind: &str, relative: &str) -> Result<PathBuf> {
    let inside = Path::new(relative).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(inside, BadFile, "the {kind} path {relative:?} leaves {}; use a path inside it", folder.display());
    Ok(folder.join(relative))
}
