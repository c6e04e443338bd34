//! The host's memory as the library sees it: typed ranges of addresses, on either device.

use super::Result;
use smallvec::{SmallVec, smallvec};
use std::marker::PhantomData;

/// Of every workspace and weight buffer, and of each piece carved from one.
pub const ALIGNMENT: usize = 256;
/// In bytes: more than any machine has.
pub const LARGEST_BUFFER: usize = 1 << 46;

/// For a type that only names its `T`. Deriving would ask `T` to be `Copy` too.
macro_rules! always_copy {
    ($name:ident) => {
        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $name<T> {}
    };
}

/// `len` values at an address. It owns nothing, and only `unsafe` code can reach the values.
pub struct Buffer<T> {
    pub address: usize,
    pub len: usize,
    element: PhantomData<fn() -> T>,
}

always_copy!(Buffer);

impl<T> Buffer<T> {
    pub fn new(address: usize, len: usize) -> Self {
        Self { address, len, element: PhantomData }
    }

    pub fn bytes(self) -> Buffer<u8> {
        Buffer::new(self.address, self.len * size_of::<T>())
    }

    /// The same memory as values of another type.
    pub fn cast<U>(self) -> Buffer<U> {
        Buffer::new(self.address, self.bytes().len / size_of::<U>())
    }

    pub fn part(self, start: usize, len: usize) -> Self {
        assert!(start + len <= self.len, "{start} + {len} values do not fit in {}", self.len);
        Self::new(self.address + start * size_of::<T>(), len)
    }

    /// # Safety
    /// The buffer must be aligned host memory that nothing writes while the slice lives.
    pub unsafe fn as_slice<'a>(self) -> &'a [T] {
        // SAFETY: the caller's promise; an empty buffer may have any address.
        if self.len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.address as *const T, self.len) } }
    }

    /// # Safety
    /// The buffer must be aligned host memory that nothing else touches while the slice lives.
    pub unsafe fn as_mut_slice<'a>(self) -> &'a mut [T] {
        if self.len == 0 {
            return &mut [];
        }
        // SAFETY: the caller's promise. Only an empty buffer may have any address.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut T, self.len) }
    }
}

/// Hands out aligned pieces in order. A layout routine that runs on [`Arena::measure`] gives the size to ask for,
/// and on [`Arena::at`] the addresses, so the two cannot disagree.
pub struct Arena {
    base: usize,
    used: usize,
}

impl Arena {
    pub fn at(buffer: Buffer<u8>) -> Self {
        Self { base: buffer.address, used: 0 }
    }

    pub fn measure<T>(layout: impl FnOnce(&mut Self) -> T) -> usize {
        let mut arena = Self { base: 0, used: 0 };
        layout(&mut arena);
        arena.used
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn take<T>(&mut self, len: usize) -> Buffer<T> {
        let piece = Buffer::new(self.base + self.used, len);
        self.used += piece.bytes().len.next_multiple_of(ALIGNMENT);
        piece
    }
}

/// Checks that no two of the named buffers share a byte.
pub fn check_disjoint(buffers: &[(&str, Buffer<u8>)]) -> Result {
    for (index, (name, a)) in buffers.iter().enumerate() {
        for (other, b) in &buffers[..index] {
            let overlap = a.address.max(b.address) < (a.address + a.len).min(b.address + b.len);
            ensure!(
                !overlap,
                InvalidArgument,
                "{name} at {:#x} overlaps {other}; give it memory of its own",
                a.address
            );
        }
    }
    Ok(())
}

/// The named buffers of one call. Those that it only reads may overlap each other.
pub struct Uses {
    /// A step of FLUX.1 with a residual for every block still allocates nothing.
    read: SmallVec<[(&'static str, Buffer<u8>); 96]>,
    written: SmallVec<[(&'static str, Buffer<u8>); 24]>,
}

impl Uses {
    pub fn with_workspace(workspace: Buffer<u8>) -> Self {
        Self { read: SmallVec::new(), written: smallvec![("the workspace", workspace)] }
    }

    pub fn read<T>(&mut self, name: &'static str, buffer: Buffer<T>) -> Buffer<T> {
        self.read.push((name, buffer.bytes()));
        buffer
    }

    pub fn write<T>(&mut self, name: &'static str, buffer: Buffer<T>) -> Buffer<T> {
        self.written.push((name, buffer.bytes()));
        buffer
    }

    /// A written buffer that may also be exactly one of the read ones called `inputs`, for work in place.
    pub fn overwrite<T>(&mut self, name: &'static str, buffer: Buffer<T>, inputs: &[&str]) -> Buffer<T> {
        let bytes = buffer.bytes();
        self.read
            .retain(|(name, read)| !inputs.contains(&*name) || (read.address, read.len) != (bytes.address, bytes.len));
        self.write(name, buffer)
    }

    pub fn all(&self) -> Vec<(&'static str, Buffer<u8>)> {
        [&self.read[..], &self.written[..]].concat()
    }

    pub fn check_apart(&self) -> Result {
        for &written in &self.written {
            self.read.iter().try_for_each(|&read| check_disjoint(&[read, written]))?;
        }
        check_disjoint(&self.written)
    }
}

/// A vector with room for `len` values, or an error where Rust's own allocation would abort the host.
pub fn try_with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| {
        error!(OutOfMemory, "cannot allocate {} bytes of host memory", len.saturating_mul(size_of::<T>()))
    })?;
    Ok(values)
}

pub fn try_zeroed<T: Clone + Default>(len: usize) -> Result<Vec<T>> {
    let mut values = try_with_capacity(len)?;
    values.resize(len, T::default());
    Ok(values)
}

pub fn try_collect<T>(values: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut collected = try_with_capacity(values.len())?;
    collected.extend(values);
    Ok(collected)
}

pub fn try_joined<T: Copy>(first: &[T], second: &[T]) -> Result<Vec<T>> {
    let mut both = try_with_capacity(first.len() + second.len())?;
    both.extend_from_slice(first);
    both.extend_from_slice(second);
    Ok(both)
}
