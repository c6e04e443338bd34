//! Device memory and streams in an entered context.

use super::{Entered, Stream};
use crate::error::Result;
use crate::memory::Buffer;
use cudarc::driver::sys::{self, CUpointer_attribute as Attribute};

impl Entered<'_> {
    /// Refuses a buffer that the driver does not know or that runs past its allocation, since one illegal address
    /// ends all CUDA work in the process. Memory allocated inside a capture has no address range yet, so a
    /// capturing stream is trusted.
    pub fn check_buffers(&self, buffers: &[(&str, Buffer<u8>)], stream: Stream) -> Result {
        if self.is_capturing(stream)? {
            return Ok(());
        }
        for (name, buffer) in buffers.iter().filter(|(_, buffer)| buffer.len > 0) {
            let (mut start, mut size, mut mapped) = (0u64, 0usize, 0u64);
            let mut attributes = [
                Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                Attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
            ];
            let mut values = [(&raw mut start).cast(), (&raw mut size).cast(), (&raw mut mapped).cast()];
            let address = buffer.address as u64;
            // SAFETY: each value has its attribute's type. The driver only looks the address up.
            unsafe { driver!(cuPointerGetAttributes(3, attributes.as_mut_ptr(), values.as_mut_ptr(), address)) }?;
            ensure!(
                mapped != 0,
                InvalidArgument,
                "{name} at {address:#x} is not memory of this GPU context; pass a device pointer, as from inlay_alloc"
            );
            let room = (start + size as u64).saturating_sub(address);
            ensure!(
                size == 0 || room >= buffer.len as u64,
                InvalidArgument,
                "{name} needs {} bytes, but its allocation ends after {room}; allocate more",
                buffer.len
            );
        }
        Ok(())
    }

    /// # Safety
    /// `target` must be device memory with room for `values`.
    pub unsafe fn upload<T>(&self, target: Buffer<T>, values: &[T], stream: Stream) -> Result {
        // SAFETY: the caller's promise; `values` outlives the copy, which is awaited.
        unsafe {
            driver!(cuMemcpyHtoDAsync_v2(
                target.address as u64,
                values.as_ptr().cast(),
                size_of_val(values),
                stream.raw()
            ))
        }?;
        self.wait(stream)
    }

    /// # Safety
    /// `source` must be device memory that holds as many valid values as `values`.
    pub unsafe fn download<T>(&self, source: Buffer<T>, values: &mut [T], stream: Stream) -> Result {
        let bytes = size_of_val(values);
        // SAFETY: the caller's promise; `values` outlives the copy, which is awaited.
        unsafe {
            driver!(cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), source.address as u64, bytes, stream.raw()))
        }?;
        self.wait(stream)
    }

    /// Only enqueues.
    ///
    /// # Safety
    /// `target` must be device memory that stays valid until the work is done.
    pub unsafe fn clear(&self, target: Buffer<f32>, stream: Stream) -> Result {
        // SAFETY: the caller's promise.
        unsafe { driver!(cuMemsetD32Async(target.address as u64, 0, target.len, stream.raw())) }
    }

    pub fn wait(&self, stream: Stream) -> Result {
        // SAFETY: a context is current, and the host vouches for its stream.
        unsafe { driver!(cuStreamSynchronize(stream.raw())) }
    }

    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        // SAFETY: a context is current.
        unsafe { driver_get!(cuMemAlloc_v2(bytes)) }.map(|address| address as usize)
    }

    /// # Safety
    /// `address` must come from [`Self::allocate`] and not be used again.
    pub unsafe fn free(&self, address: usize) -> Result {
        // SAFETY: the caller's promise.
        unsafe { driver!(cuMemFree_v2(address as u64)) }
    }

    pub fn create_stream(&self) -> Result<Stream> {
        // SAFETY: a context is current.
        unsafe { driver_get!(cuStreamCreate(sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }
            .map(|raw| Stream(raw as usize))
    }

    /// # Safety
    /// `stream` must come from [`Self::create_stream`] and not be used again.
    pub unsafe fn destroy_stream(&self, stream: Stream) -> Result {
        // SAFETY: the caller's promise.
        unsafe { driver!(cuStreamDestroy_v2(stream.raw())) }
    }
}
