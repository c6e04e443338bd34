//! `lm_`: language models.

mod chat;
mod draft;
mod engine;
mod model;
mod sample;
mod slots;
mod text;
mod verify;
