//! Memory and streams that a host asks for through the `inlay_` helpers. Engines never come here.

use super::Device;
use crate::cuda::Stream;
use crate::host::{ALIGNMENT, LARGEST_BUFFER, Lock, Result, in_range};
use std::alloc::Layout;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::ManuallyDrop;
use std::sync::Mutex;

/// Keeps what it gave out, so that a wrong or repeated free is an error and nothing is left at the end.
pub struct Allocator {
    pub device: Device,
    lock: Lock,
    /// Taken only under `lock`, so it is found locked only if a fork interrupted a change. Then it is never dropped.
    given: ManuallyDrop<Mutex<Given>>,
}

#[derive(Default)]
struct Given {
    memory: BTreeMap<usize, Layout>,
    streams: BTreeSet<usize>,
}

impl Allocator {
    pub fn new(device: Device) -> Self {
        Self { device, lock: Lock::new(), given: ManuallyDrop::default() }
    }

    pub fn allocate(&self, size: usize) -> Result<usize> {
        let layout = Layout::from_size_align(in_range("size", size as u64, 1, LARGEST_BUFFER)?, ALIGNMENT)
            .expect("a bounded size");
        self.with_given(|_| ())?;
        let address = match &self.device {
            // SAFETY: the size is not zero.
            Device::Cpu => unsafe { std::alloc::alloc(layout) }.expose_provenance(),
            Device::Cuda(context) => context.enter_relaxed()?.allocate(size)?,
        };
        ensure!(address != 0, OutOfMemory, "cannot allocate {size} bytes of host memory");
        self.with_given(|given| given.memory.insert(address, layout))?;
        Ok(address)
    }

    /// # Safety
    /// Nothing may use the memory afterwards.
    pub unsafe fn free(&self, address: usize) -> Result {
        let Some(layout) = self.with_given(|given| given.memory.remove(&address))? else {
            ensure!(
                address == 0,
                InvalidArgument,
                "memory at {address:#x} is already freed or not from this device's inlay_alloc"
            );
            return Ok(());
        };
        // SAFETY: the caller's promise; the address and layout are those of a live allocation.
        unsafe {
            match &self.device {
                Device::Cpu => std::alloc::dealloc(address as *mut u8, layout),
                Device::Cuda(context) => context.enter_relaxed()?.free(address)?,
            }
        }
        Ok(())
    }

    pub fn create_stream(&self) -> Result<Stream> {
        let Device::Cuda(context) = &self.device else { return Ok(Stream(0)) };
        let stream = context.enter_relaxed()?.create_stream()?;
        self.with_given(|given| given.streams.insert(stream.0))?;
        Ok(stream)
    }

    /// # Safety
    /// Nothing may use the stream afterwards.
    pub unsafe fn destroy_stream(&self, stream: Stream) -> Result {
        let was_given = self.with_given(|given| given.streams.remove(&stream.0))?;
        ensure!(
            was_given || stream.0 == 0,
            InvalidArgument,
            "stream {:#x} is already destroyed or not this device's",
            stream.0
        );
        match &self.device {
            // SAFETY: the caller's promise; the stream is a live one of ours.
            Device::Cuda(context) if was_given => unsafe { context.enter_relaxed()?.destroy_stream(stream) },
            _ => Ok(()),
        }
    }

    fn with_given<T>(&self, work: impl FnOnce(&mut Given) -> T) -> Result<T> {
        let _held = self.lock.hold();
        let mut given = self.given.try_lock().map_err(|_| {
            error!(InvalidHandle, "device was in use when this process was forked; create one in the child")
        })?;
        Ok(work(&mut given))
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        let left = self.with_given(|given| (Vec::from_iter(given.memory.keys().copied()), given.streams.clone()));
        let Ok((memory, streams)) = left else { return };
        // SAFETY: destroying the handle is the host's word that it is done with them. Errors mean that the driver
        // has shut down and taken them along.
        unsafe {
            streams.into_iter().for_each(|stream| drop(self.destroy_stream(Stream(stream))));
            memory.into_iter().for_each(|address| drop(self.free(address)));
        }
        // SAFETY: it is whole, and this is its last use.
        unsafe { ManuallyDrop::drop(&mut self.given) };
    }
}
