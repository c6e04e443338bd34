//! Inlay runs models inside a host's process, in its GPU memory, on its stream.
//!
//! The only public surface is the C ABI in [`abi`]. Imports point one way: `abi` → family → `ops` → `cuda`.

#[macro_use]
mod error;
#[macro_use]
mod cuda;

mod abi;
mod allocator;
mod checkpoint;
mod device;
mod executor;
mod flux;
mod gdn;
mod mamba3;
mod mbert;
mod memory;
mod ops;
mod partial_file;
mod process;
mod runtime;
mod ssd;
mod threads;
