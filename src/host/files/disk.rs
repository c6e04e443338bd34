//! The operating system's files, and saving over one without ever leaving half of it.

use super::{FileSystem, Fill, ReadAt, unwritable};
use crate::host::{Result, partial_file};
use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

pub struct Disk;

impl FileSystem for Disk {
    /// Follows symbolic links. One that dangles, as a broken download leaves, is more than a missing file.
    fn open(&self, path: &Path) -> io::Result<(Box<dyn ReadAt>, u64)> {
        let facts = path.metadata().map_err(|cause| match cause.kind() {
            ErrorKind::NotFound if path.is_symlink() => io::Error::other(cause),
            ErrorKind::NotADirectory => io::Error::new(ErrorKind::NotFound, cause),
            _ => cause,
        })?;
        // A pipe would block the host.
        if !facts.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok((Box::new(File::open(path)?), facts.len()))
    }

    fn replace(&self, path: &Path, fill: Fill) -> Result {
        replace_file(path, fill)
    }

    fn separator(&self) -> &'static str {
        std::path::MAIN_SEPARATOR_STR
    }

    fn is_concurrent(&self) -> bool {
        true
    }

    fn is_folder(&self, path: &Path) -> Option<bool> {
        Some(path.is_dir())
    }

    fn list(&self, folder: &Path) -> Vec<PathBuf> {
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect()
    }
}

impl ReadAt for File {
    #[cfg(unix)]
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        std::os::unix::fs::FileExt::read_exact_at(self, bytes, offset)
    }

    #[cfg(windows)]
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            match std::os::windows::fs::FileExt::seek_read(self, &mut bytes[done..], offset + done as u64)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                count => done += count,
            }
        }
        Ok(())
    }
}

/// Puts what `fill` writes at `path`, all at once and only when it is on the disk. Until then the old file is whole.
/// As with writing in place, a symbolic link is followed, and the file must be writable and keeps its permissions.
fn replace_file(path: &Path, fill: Fill) -> Result {
    let failed = |cause| unwritable(&path.display(), cause);
    let old = match path.metadata() {
        Err(cause) if cause.kind() == ErrorKind::NotFound => None,
        facts => Some(facts.map_err(failed)?),
    };
    if let Some(old) = &old {
        ensure!(old.is_file(), BadFile, "cannot write {}: it is not a regular file; name one", path.display());
        OpenOptions::new().write(true).open(path).map_err(failed)?;
    }
    let target = end_of_links(path);
    let folder = target.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let mut partial = partial_file(folder, old.is_some()).map_err(failed)?;
    fill(partial.as_file_mut())?;
    old.map_or(Ok(()), |old| inherit(partial.as_file(), &old)).map_err(failed)?;
    partial.as_file().sync_all().map_err(failed)?;
    partial.persist(&target).map_err(|cause| failed(cause.error))?;
    // This makes the new name last. Not every system can sync a folder, and either file is whole without it.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

/// Unlike `canonicalize`, this also follows a link to a file that does not exist yet.
fn end_of_links(path: &Path) -> PathBuf {
    let next = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(Some(path.into()), next).take(MOST_LINKS + 1).last().unwrap_or_default()
}

fn inherit(file: &File, old: &Metadata) -> io::Result<()> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
        // Only root can give a file away, and only a member can give it to a group.
        let keeps_group =
            fchown(file, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(file, None, Some(old.gid()))).is_ok();
        if !keeps_group {
            // The old group's rights must not pass to another.
            return file.set_permissions(PermissionsExt::from_mode(old.mode() & !0o070 | (old.mode() & 0o007) << 3));
        }
    }
    file.set_permissions(old.permissions())
}
