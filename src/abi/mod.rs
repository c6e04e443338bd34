//! The exports: check, convert, call. Their doc comments become include/inlay.h, and the calling rules at the top
//! of that header (in cbindgen.toml) are what every `unsafe` block here relies on.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

#[macro_use]
mod convert;
mod guard;
mod handles;
#[macro_use]
mod pools;

mod device;
mod flux;
mod flux_dll;
mod gdn;
mod gdn_calls;
mod gdn_parts;
mod library;
mod m3_calls;
mod m3_engine;
mod m3_mixer;
mod m3_model;
mod m3_trainer;
mod m3_training;
mod mbert;
mod mbert_model;
mod mbert_text;
mod ssd;
mod ssd_calls;
