//! The host's file callbacks, as a file system.

use super::library::inlay_runtime_config;
use crate::abi::convert::flag;
use crate::abi::guard::call_host;
use crate::host::{FileSystem, Files, Fill, ReadAt, Result, unwritable};
use std::ffi::{CString, c_char, c_void};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

/// What `open_file` returns when no file has that path. It has the value of ENOENT and ERROR_FILE_NOT_FOUND.
pub const INLAY_FILE_NOT_FOUND: i32 = 2;

/// Of one read or write.
const MOST_BYTES: usize = 1 << 20;

/// Opens a file, stores anything that names it in `*file`, and returns 0. To read, it also stores the length in `*size`.
/// If `for_writing` is 1, it starts an empty file, best under a temporary name.
///
/// `path` is one that you gave, or that with `/` and a name added, or with its last name replaced. Many files are
/// optional, so return `INLAY_FILE_NOT_FOUND` for one that is absent, and for a folder. Any other value fails the call,
/// and is in its message. Several files may be open at once, and one file several times.
pub type inlay_open_callback = Option<
    unsafe extern "C-unwind" fn(
        user: *mut c_void,
        path: *const c_char,
        for_writing: i32,
        file: *mut *mut c_void,
        size: *mut u64,
    ) -> i32,
>;

/// Reads `size` bytes from `offset`, and returns how many it read, or a negative number. They lie within the file and
/// are at most 1 MiB, and fewer than all are an error.
pub type inlay_read_callback = Option<
    unsafe extern "C-unwind" fn(
        user: *mut c_void,
        file: *mut c_void,
        offset: u64,
        bytes: *mut c_void,
        size: u64,
    ) -> i64,
>;

/// The same for writing. A file is written in order, and then its start once more.
pub type inlay_write_callback = Option<
    unsafe extern "C-unwind" fn(
        user: *mut c_void,
        file: *mut c_void,
        offset: u64,
        bytes: *const c_void,
        size: u64,
    ) -> i64,
>;

/// Ends a file, once for each open that returned 0. `commit` is 1 only for a file that has been written whole: put that
/// in the place of any old one, and return 0, or anything else to fail the call. With 0, discard what was written, and
/// the result is ignored.
pub type inlay_close_callback =
    Option<unsafe extern "C-unwind" fn(user: *mut c_void, file: *mut c_void, commit: i32) -> i32>;

/// Only `write` may be `None`.
#[derive(Clone, Copy)]
struct Callbacks {
    open: inlay_open_callback,
    read: inlay_read_callback,
    write: inlay_write_callback,
    close: inlay_close_callback,
    user: usize,
    is_concurrent: bool,
}

/// The config's files.
///
/// # Safety
/// Its callbacks must behave as their types say, for as long as the result or anything opened through it lasts.
pub unsafe fn files(config: &inlay_runtime_config) -> Result<Files> {
    let callbacks = Callbacks {
        open: config.open_file,
        read: config.read_file,
        write: config.write_file,
        close: config.close_file,
        user: config.file_user.expose_provenance(),
        is_concurrent: flag(named!(config.concurrent_reads))?,
    };
    let needed = [
        ("open_file", callbacks.open.is_some()),
        ("read_file", callbacks.read.is_some()),
        ("close_file", callbacks.close.is_some()),
    ];
    if callbacks.write.is_none() && needed.iter().all(|(_, is_set)| !is_set) {
        return Ok(Files::disk());
    }
    for (name, is_set) in needed {
        ensure!(
            is_set,
            InvalidArgument,
            "config.{name} is NULL; set open_file, read_file and close_file, or no file callback"
        );
    }
    Ok(Files::new(callbacks))
}

impl Callbacks {
    fn user(self) -> *mut c_void {
        self.user as *mut c_void
    }

    fn open_file(self, path: &Path, for_writing: bool) -> io::Result<(HostFile, u64)> {
        let (open, path) = (self.open.expect("it was checked"), CString::new(path.to_string_lossy().as_bytes())?);
        let (mut file, mut size) = (std::ptr::null_mut(), 0);
        // SAFETY: the promise made to `files`; the path and both results last for the callback.
        match call_host(|| unsafe { open(self.user(), path.as_ptr(), for_writing.into(), &mut file, &mut size) }) {
            0 => Ok((HostFile { callbacks: self, file: Some(file.expose_provenance()), position: 0 }, size)),
            INLAY_FILE_NOT_FOUND => Err(io::Error::new(io::ErrorKind::NotFound, "open_file did not find it")),
            code => Err(io::Error::other(format!("open_file returned {code}"))),
        }
    }
}

impl FileSystem for Callbacks {
    fn open(&self, path: &Path) -> io::Result<(Box<dyn ReadAt>, u64)> {
        let (file, size) = self.open_file(path, false)?;
        Ok((Box::new(file), size))
    }

    fn replace(&self, path: &Path, fill: Fill) -> Result {
        let (target, can_write) = (path.display(), self.write.is_some());
        ensure!(can_write, InvalidArgument, "cannot write {target}: the runtime's write_file is NULL; set it");
        let (mut file, _) = self.open_file(path, true).map_err(|cause| unwritable(&target, cause))?;
        fill(&mut file)?;
        match file.close(true) {
            0 => Ok(()),
            code => Err(unwritable(&target, io::Error::other(format!("close_file returned {code}")))),
        }
    }

    fn separator(&self) -> &'static str {
        "/"
    }

    fn is_concurrent(&self) -> bool {
        self.is_concurrent
    }
}

struct HostFile {
    callbacks: Callbacks,
    /// `None` once it is closed.
    file: Option<usize>,
    /// Of the next write.
    position: u64,
}

impl HostFile {
    fn file(&self) -> *mut c_void {
        self.file.expect("it is open") as *mut c_void
    }

    fn close(&mut self, commit: bool) -> i32 {
        let (close, user) = (self.callbacks.close.expect("it was checked"), self.callbacks.user());
        // SAFETY: the promise made to `files`; taking the file closes it only once.
        self.file.take().map_or(0, |file| call_host(|| unsafe { close(user, file as *mut c_void, commit.into()) }))
    }
}

impl Drop for HostFile {
    fn drop(&mut self) {
        self.close(false);
    }
}

fn check_count(callback: &str, count: i64, offset: u64, size: u64) -> io::Result<()> {
    match count == size as i64 {
        true => Ok(()),
        false => Err(io::Error::other(format!("{callback} returned {count} for {size} bytes at offset {offset}"))),
    }
}

impl ReadAt for HostFile {
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let (read, user) = (self.callbacks.read.expect("it was checked"), self.callbacks.user());
        bytes.chunks_mut(MOST_BYTES).zip((offset..).step_by(MOST_BYTES)).try_for_each(|(part, offset)| {
            let size = part.len() as u64;
            // SAFETY: the promise made to `files`; the file is open, and `part` has that size.
            let count = call_host(|| unsafe { read(user, self.file(), offset, part.as_mut_ptr().cast(), size) });
            check_count("read_file", count, offset, size)
        })
    }
}

impl Write for HostFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (write, user) = (self.callbacks.write.expect("`replace` checked it"), self.callbacks.user());
        let (offset, size) = (self.position, bytes.len().min(MOST_BYTES) as u64);
        // SAFETY: the promise made to `files`; the file is open, and `bytes` has at least that size.
        let count = call_host(|| unsafe { write(user, self.file(), offset, bytes.as_ptr().cast(), size) });
        check_count("write_file", count, offset, size)?;
        self.position += size;
        Ok(size as usize)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for HostFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Start(position) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.position = position;
        Ok(position)
    }
}
