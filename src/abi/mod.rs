//! The exports: check, convert, call. Their doc comments become include/inlay.h, and the calling rules at the top
//! of that header (in cbindgen.toml) are what every `unsafe` block here relies on.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod buffers;
#[macro_use]
mod convert;
#[macro_use]
mod declare;
mod guard;
mod handles;
#[macro_use]
mod pools;

// The header has the calls in the order of these modules and of theirs, so blank lines keep rustfmt from sorting them.
mod inlay;

mod lm;
mod mbert;

mod flux;
mod m3;

mod ssb;

mod gdn;
mod ssd;
