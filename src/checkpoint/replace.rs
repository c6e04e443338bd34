//! Saving over a file without ever leaving half of one.

use crate::host::{Error, Result, partial_file};
use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

pub(super) fn unwritable(target: &dyn std::fmt::Display, cause: io::Error) -> Error {
    error!(BadFile, "cannot write {target}: {cause}")
}

/// Puts what `fill` writes at `path`, all at once and only when it is on the disk. Until then the old file is whole.
/// As with writing in place, a symbolic link is followed, and the file must be writable and keeps its permissions.
pub fn replace_file(path: &Path, fill: impl FnOnce(&mut File) -> Result) -> Result {
    let failed = |cause| unwritable(&path.display(), cause);
    let old = match path.metadata() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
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
