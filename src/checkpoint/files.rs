//! A checkpoint's small files.

use super::json_room;
use crate::host::{Error, File, Location, Result, Room, unreadable};
use serde::de::DeserializeOwned;
use std::io::Read;
use std::path::{Component, Path};

/// The largest published tokenizer files are about 35 MiB.
const LARGEST_TEXT: u64 = 128 << 20;
/// Leaves room for label lists and the token tables of tokenizer_config.json.
const LARGEST_JSON: u64 = 16 << 20;

pub(super) fn malformed(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    error!(BadFile, "{} is malformed: {cause}", path.display())
}

/// Whether a checkpoint's path is a folder's. The host's callbacks know only files, and may stumble over the path of a
/// folder or one that leads through a file, so the usual names need neither.
pub fn names_folder(path: &Location) -> Result<bool> {
    const OF_FILES: [&str; 6] = ["safetensors", "sft", "gguf", "json", "bin", "bytes"];
    if let Some(is_folder) = path.is_folder() {
        return Ok(is_folder);
    }
    if OF_FILES.iter().any(|ending| has_ending(path.path(), ending)) {
        return Ok(false);
    }
    Ok(path.join("config.json").exists()? || path.join("transformer/config.json").exists()? || !path.exists()?)
}

pub(super) fn has_ending(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending))
}

/// A clone without Git LFS has a short text in place of each large file.
pub(super) fn refuse_pointer(path: &Path, start: &[u8; 8]) -> Result {
    ensure!(start != b"version ", BadFile, "{} is a Git LFS pointer; fetch it with `git lfs pull`", path.display());
    Ok(())
}

/// A text file, in the encoding that its byte-order mark names, else UTF-8.
pub(super) fn read_text(file: File, limit: Option<u64>) -> Result<String> {
    let bytes = file.read_all(limit.unwrap_or(LARGEST_TEXT))?;
    // Decoding makes a byte at most three, and a growing text may be held twice while it moves.
    let _room = Room::reserve(format_args!("reading {}", file.path.display()), 9 * bytes.len())?;
    let mut text = String::new();
    let mut decoded = encoding_rs_io::DecodeReaderBytes::new(&bytes[..]);
    decoded.read_to_string(&mut text).map_err(|cause| unreadable(&file.path, cause))?;
    Ok(text)
}

/// Errors name the field that is wrong.
pub fn read_json<T: DeserializeOwned>(path: &Location) -> Result<T> {
    parse_json(path.path(), &read_text(path.open()?, Some(LARGEST_JSON))?)
}

/// The same for a file in which Python may have written a bare `Infinity`. That, like transformers' own
/// spelling of it, becomes 1e308.
pub fn read_python_json<T: DeserializeOwned>(path: &Location) -> Result<T> {
    let text = read_text(path.open()?, Some(LARGEST_JSON))?;
    let _room = Room::reserve(format_args!("reading {}", path.display()), 9 * text.len())?;
    let words = regex::Regex::new(r#"\{\s*"__float__"\s*:\s*"Infinity"\s*\}|("(?:[^"\\]|\\.)*")|Infinity"#);
    let kept_or_largest = |found: &regex::Captures| found.get(1).map_or("1e308", |string| string.as_str()).to_owned();
    parse_json(path.path(), &words.expect("the pattern is valid").replace_all(&text, kept_or_largest))
}

fn parse_json<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    let _room = json_room::reserve(&path.display(), text.as_bytes(), 0)?;
    // By way of a `Value`, in which the last of two equal keys wins, as it does in Python.
    from_json(path, serde_json::from_str(text).map_err(|cause| malformed(path, &cause))?)
}

/// `value` is what the file at `path` holds.
pub fn from_json<T: DeserializeOwned>(path: &Path, value: serde_json::Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|cause| malformed(path, &cause))
}

/// `None` when there is no such file.
pub fn read_optional_json<T: DeserializeOwned>(path: &Location) -> Result<Option<T>> {
    path.open_optional()?.map(|file| parse_json(path.path(), &read_text(file, Some(LARGEST_JSON))?)).transpose()
}

/// Joins a path that a checkpoint's own file names, which must stay inside the checkpoint.
pub fn module_folder(folder: &Location, relative: &str) -> Result<Location> {
    inside(folder, "module", relative)
}

pub(super) fn inside(folder: &Location, kind: &str, relative: &str) -> Result<Location> {
    let inside = Path::new(relative).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(inside, BadFile, "the {kind} path {relative:?} leaves {}; use a path inside it", folder.display());
    Ok(folder.join(relative))
}
