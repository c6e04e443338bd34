//! A checkpoint's small files.

use super::json_room;
use crate::host::{Error, Result, Room};
use serde::de::DeserializeOwned;
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

/// The largest published tokenizer files are about 35 MiB.
const LARGEST_TEXT: u64 = 128 << 20;
/// Leaves room for label lists and the token tables of tokenizer_config.json.
const LARGEST_JSON: u64 = 16 << 20;

pub(super) fn unreadable(path: &Path, cause: std::io::Error) -> Error {
    match cause.kind() {
        std::io::ErrorKind::OutOfMemory => {
            error!(OutOfMemory, "there is no host memory to read {}; free some", path.display())
        }
        _ => error!(BadFile, "cannot read {}: {cause}", path.display()),
    }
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

/// A clone without Git LFS has a short text in place of each large file.
pub(super) fn refuse_pointer(path: &Path, start: &[u8; 8]) -> Result {
    ensure!(start != b"version ", BadFile, "{} is a Git LFS pointer; fetch it with `git lfs pull`", path.display());
    Ok(())
}

/// Fills `bytes` from an offset. It relies on no position in the file, which threads and forked children share.
pub(super) fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> std::io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset);
    #[cfg(windows)]
    {
        let mut done = 0;
        while done < bytes.len() {
            match std::os::windows::fs::FileExt::seek_read(file, &mut bytes[done..], offset + done as u64)? {
                0 => return Err(std::io::ErrorKind::UnexpectedEof.into()),
                count => done += count,
            }
        }
        Ok(())
    }
}

/// A text file, in the encoding that its byte-order mark names, else UTF-8.
pub(super) fn read_text(path: &Path, limit: Option<u64>) -> Result<String> {
    let ((file, length), limit) = (open(path)?, limit.unwrap_or(LARGEST_TEXT));
    ensure!(length <= limit, BadFile, "{} has {length} bytes; the limit is {limit}", path.display());
    // Decoding makes a byte at most three, and a growing text may be held twice while it moves.
    let _room = Room::reserve(format_args!("reading {}", path.display()), 9 * length as usize)?;
    let mut text = String::new();
    let mut decoded = encoding_rs_io::DecodeReaderBytes::new(file.take(limit));
    decoded.read_to_string(&mut text).map_err(|cause| unreadable(path, cause))?;
    Ok(text)
}

/// Errors name the field that is wrong.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(path, &read_text(path, Some(LARGEST_JSON))?)
}

/// The same for a file in which Python may have written a bare `Infinity`. That, like transformers' own
/// spelling of it, becomes 1e308.
pub fn read_python_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path, Some(LARGEST_JSON))?;
    let _room = Room::reserve(format_args!("reading {}", path.display()), 9 * text.len())?;
    let words = regex::Regex::new(r#"\{\s*"__float__"\s*:\s*"Infinity"\s*\}|("(?:[^"\\]|\\.)*")|Infinity"#);
    let kept_or_largest = |found: &regex::Captures| found.get(1).map_or("1e308", |string| string.as_str()).to_owned();
    parse_json(path, &words.expect("the pattern is valid").replace_all(&text, kept_or_largest))
}

fn parse_json<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    let _room = json_room::reserve(&path.display(), text.as_bytes(), 0)?;
    // By way of a `Value`, in which the last of two equal keys wins, as it does in Python.
    let value: serde_json::Value = serde_json::from_str(text).map_err(|cause| malformed(path, &cause))?;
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
