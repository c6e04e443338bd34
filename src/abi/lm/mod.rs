//! `lm_`: language models.

mod model;

mod chat;
mod text;

mod engine;
mod sample;
mod slots;

mod draft;
mod verify;
