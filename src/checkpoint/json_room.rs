//! Whether there is memory to parse a file. The parsers abort the host when an allocation fails, and JSON can take a
//! hundred times its size, so the question is asked first.

use crate::host::{Result, Room};

/// The largest published tokenizers are estimated at less than half of this.
const MOST_BYTES: usize = 2 << 30;
/// Parsers that do not know a value's type in advance buffer it, and some do so twice.
const COPIES: usize = 3;

/// At least the bytes of this text's tree of values. Marks within strings count too, as they may be JSON themselves.
pub fn tree_bytes(json: &[u8]) -> usize {
    let cost = |byte: &u8| match byte {
        b'{' => 640,
        b'[' => 144,
        b',' | b':' => 80,
        _ => 2,
    };
    json.iter().map(cost).sum()
}

/// Room to parse `json`, and to build `more` bytes from it. `source` names it in errors.
pub fn reserve(source: &dyn std::fmt::Display, json: &[u8], more: usize) -> Result<Room> {
    let bytes = COPIES * tree_bytes(json) + more;
    ensure!(
        bytes <= MOST_BYTES,
        BadFile,
        "{source} holds so much that reading it could take {} MiB, and the limit is {}; use another copy",
        bytes >> 20,
        MOST_BYTES >> 20
    );
    Room::reserve(format_args!("reading {source}"), bytes)
}
