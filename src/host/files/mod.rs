//! Where a runtime's files are: on the disk, or behind the host's callbacks.

mod disk;

use super::{Error, Result, try_zeroed};
use std::fmt::Display;
use std::io::{self, Seek, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

/// What the disk and the host's callbacks both do.
pub trait FileSystem: Send + Sync {
    /// A file and its length. `NotFound` means that nothing has this name, and never that something is broken.
    fn open(&self, path: &Path) -> io::Result<(Box<dyn ReadAt>, u64)>;

    /// Puts what `fill` writes at `path`, but only if all goes well.
    fn replace(&self, path: &Path, fill: Fill) -> Result;

    /// What joins a folder and a name.
    fn separator(&self) -> &'static str;

    /// Whether any threads may read at once. If not, only one that the host called us on may.
    fn is_concurrent(&self) -> bool;

    /// `None` where there are only files.
    fn is_folder(&self, _path: &Path) -> Option<bool> {
        None
    }

    /// A folder's entries, as far as they can be listed.
    fn list(&self, _folder: &Path) -> Vec<PathBuf> {
        Vec::new()
    }
}

/// An open file, which closes when it is dropped.
pub trait ReadAt: Send + Sync {
    /// Fills all of `bytes`. It relies on no position in the file, which threads and forked children share.
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
}

pub trait Output: Write + Seek {}
impl<T: Write + Seek> Output for T {}

pub type Fill<'a> = &'a mut dyn FnMut(&mut dyn Output) -> Result;

#[derive(Clone)]
pub struct Files(Arc<dyn FileSystem>);

impl Files {
    pub fn new(system: impl FileSystem + 'static) -> Self {
        Self(Arc::new(system))
    }

    pub fn disk() -> Self {
        Self::new(disk::Disk)
    }

    pub fn at(&self, path: impl Into<PathBuf>) -> Location {
        Location { files: self.clone(), path: path.into() }
    }

    /// See [`FileSystem::is_concurrent`].
    pub fn is_concurrent(&self) -> bool {
        self.0.is_concurrent()
    }
}

/// A path among some [`Files`]. What the host gave of it is never rewritten, so `res://` stays as it is.
#[derive(Clone)]
pub struct Location {
    files: Files,
    path: PathBuf,
}

impl Location {
    /// For messages, and for looking at the name.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn display(&self) -> std::path::Display<'_> {
        self.path.display()
    }

    /// `relative` must not leave this folder.
    pub fn join(&self, relative: &str) -> Self {
        let mut path = self.path.clone().into_os_string();
        for name in Path::new(relative).components().filter(|part| *part != Component::CurDir) {
            if path.as_encoded_bytes().last().is_some_and(|&last| !std::path::is_separator(last.into())) {
                path.push(self.files.0.separator());
            }
            path.push(name);
        }
        self.files.at(path)
    }

    /// Another path among the same files.
    pub fn with_path(&self, path: &Path) -> Self {
        self.files.at(path)
    }

    /// The one that holds this file.
    pub fn folder(&self) -> Self {
        let path = self.path.to_string_lossy();
        let start = path.trim_end_matches(|character| !std::path::is_separator(character));
        let bare = start.trim_end_matches(std::path::is_separator);
        let is_root = bare.is_empty() || bare.ends_with(':');
        self.files.at(if is_root { start } else { bare })
    }

    /// `None` among the host's files, which know no folders.
    pub fn is_folder(&self) -> Option<bool> {
        self.files.0.is_folder(&self.path)
    }

    /// Empty among the host's files.
    pub fn list(&self) -> Vec<PathBuf> {
        self.files.0.list(&self.path)
    }

    pub fn open(&self) -> Result<File> {
        self.try_open().map_err(|cause| unreadable(&self.path, cause))
    }

    /// `None` when there is no such file. One that cannot be opened is an error.
    pub fn open_optional(&self) -> Result<Option<File>> {
        match self.try_open() {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some).map_err(|cause| unreadable(&self.path, cause)),
        }
    }

    pub fn exists(&self) -> Result<bool> {
        Ok(self.open_optional()?.is_some())
    }

    /// Puts what `fill` writes here, all at once. If anything fails, an old file stays whole.
    pub fn replace(&self, mut fill: impl FnMut(&mut dyn Output) -> Result) -> Result {
        self.files.0.replace(&self.path, &mut fill)
    }

    fn try_open(&self) -> io::Result<File> {
        let (reader, length) = self.files.0.open(&self.path)?;
        Ok(File { path: self.path.clone(), length, reader })
    }
}

/// Open for reading. Its errors name it.
pub struct File {
    pub path: PathBuf,
    pub length: u64,
    reader: Box<dyn ReadAt>,
}

impl File {
    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result {
        self.reader.read_at(offset, bytes).map_err(|cause| unreadable(&self.path, cause))
    }

    /// Refuses a file of more than `limit` bytes.
    pub fn read_all(&self, limit: u64) -> Result<Vec<u8>> {
        let (file, length) = (self.path.display(), self.length);
        ensure!(length <= limit, BadFile, "{file} has {length} bytes; the limit is {limit}");
        let bytes = try_zeroed(length as usize);
        let mut bytes = bytes.map_err(|_| unreadable(&self.path, io::ErrorKind::OutOfMemory.into()))?;
        self.read_at(0, &mut bytes).map(|()| bytes)
    }
}

pub fn unreadable(path: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::OutOfMemory => {
            error!(OutOfMemory, "there is no host memory to read {}; free some", path.display())
        }
        _ => error!(BadFile, "cannot read {}: {cause}", path.display()),
    }
}

pub fn unwritable(target: &dyn Display, cause: io::Error) -> Error {
    error!(BadFile, "cannot write {target}: {cause}")
}
