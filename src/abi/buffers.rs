//! From the host's pointers to buffers of a checked size and alignment.

use super::convert::Named;
use crate::host::{ALIGNMENT, Buffer, LARGEST_BUFFER, Result, Uses, in_range};
use std::ffi::c_void;
use std::fmt::Display;

/// Any pointer of the host's. What it leads to is for the call to say.
pub trait Pointer: Copy {
    fn address(self) -> usize;
}

impl<T> Pointer for *const T {
    fn address(self) -> usize {
        self.expose_provenance()
    }
}

impl<T> Pointer for *mut T {
    fn address(self) -> usize {
        self.expose_provenance()
    }
}

/// `len` values at an aligned pointer, which may be NULL only when there are none.
pub fn buffer<T>((name, pointer): (&str, impl Pointer), len: usize, alignment: usize) -> Result<Buffer<T>> {
    let address = pointer.address();
    ensure!(address != 0 || len == 0, InvalidArgument, "{name} is NULL; pass room for {len} values");
    ensure!(
        address.is_multiple_of(alignment),
        InvalidArgument,
        "{name} is at {address:#x}; align it to {alignment} bytes"
    );
    let end = len.checked_mul(size_of::<T>()).and_then(|bytes| address.checked_add(bytes));
    let fits = end.is_some_and(|end| end <= isize::MAX as usize);
    ensure!(fits, InvalidArgument, "{name} at {address:#x} cannot hold {len} values");
    Ok(Buffer::new(address, len))
}

pub fn optional_buffer<T>(given: (&str, impl Pointer), len: usize, alignment: usize) -> Result<Option<Buffer<T>>> {
    (given.1.address() != 0).then(|| buffer(given, len, alignment)).transpose()
}

/// The first `needed` bytes of a workspace or weight buffer whose size the function `query` gives.
pub fn sized_buffer(given: Named<*mut c_void>, size: usize, needed: usize, query: &str) -> Result<Buffer<u8>> {
    ensure!(size >= needed, InvalidArgument, "{} has {size} bytes, but {needed} are needed; ask {query}", given.0);
    buffer(given, needed, ALIGNMENT)
}

/// A number of bytes that only the host can vouch for. A negative number that was cast is still caught.
pub fn byte_count(name: impl Display, count: u64) -> Result<usize> {
    in_range(name, count, 0, LARGEST_BUFFER)
}

/// Checks the pointer arguments of one call, and collects them for the checks that need them all.
impl Uses {
    pub fn input<T>(&mut self, given: Named<impl Pointer>, len: usize, alignment: usize) -> Result<Buffer<T>> {
        Ok(self.read(given.0, buffer(given, len, alignment)?))
    }

    pub fn output<T>(&mut self, given: Named<impl Pointer>, len: usize, alignment: usize) -> Result<Buffer<T>> {
        Ok(self.write(given.0, buffer(given, len, alignment)?))
    }

    /// An input that may be NULL.
    pub fn optional_input<T>(
        &mut self,
        given: Named<impl Pointer>,
        len: usize,
        align: usize,
    ) -> Result<Option<Buffer<T>>> {
        Ok(optional_buffer(given, len, align)?.map(|buffer| self.read(given.0, buffer)))
    }

    pub fn optional_output<T>(
        &mut self,
        given: Named<impl Pointer>,
        len: usize,
        align: usize,
    ) -> Result<Option<Buffer<T>>> {
        Ok(optional_buffer(given, len, align)?.map(|buffer| self.write(given.0, buffer)))
    }
}
