//! A file that gets its name only once it is whole.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::Path;
use tempfile::{NamedTempFile, TempPath};

/// A new `.inlay-*.partial` in the folder, which is deleted unless it is persisted. Its permissions are the ordinary
/// ones, or if it is `private`, only its owner's.
///
/// tempfile's own names would ask for the current thread. That leaves a destructor on the host's thread, which crashes
/// when the thread ends after the library was unloaded.
pub fn partial_file(folder: &Path, private: bool) -> io::Result<NamedTempFile> {
    let name = format!(".inlay-{:016x}.partial", RandomState::new().hash_one(std::process::id()));
    let path = std::path::absolute(folder.join(name))?;
    let mut options = File::options();
    if private {
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    Ok(NamedTempFile::from_parts(options.write(true).create_new(true).open(&path)?, TempPath::try_from_path(path)?))
}
