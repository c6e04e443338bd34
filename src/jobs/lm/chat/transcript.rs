//! A reply's bytes on their way to the host: as whole characters, and never a part of a stop string.

use crate::host::Result;
use std::sync::Arc;

#[derive(Default)]
pub struct Transcript {
    /// None is empty.
    stops: Arc<[String]>,
    drops_first_space: bool,
    /// The start of a character.
    unfinished: Vec<u8>,
    /// What could be the start of a stop string.
    doubtful: String,
    /// What the host has yet to see.
    fresh: String,
    /// What it has seen, and a NUL.
    shown: String,
}

fn append(text: &mut String, more: &str) -> Result {
    let lacking = |_| error!(OutOfMemory, "there is no host memory for the text of a reply; free some");
    text.try_reserve(more.len() + 1).map_err(lacking).map(|()| text.push_str(more))
}

impl Transcript {
    pub fn new(stops: Vec<String>, drops_first_space: bool) -> Self {
        Self { stops: stops.into(), drops_first_space, ..Self::default() }
    }

    /// One that the same further bytes would stop, if any can.
    pub fn rehearsal(&self) -> Option<Self> {
        (!self.stops.is_empty()).then(|| Self {
            stops: self.stops.clone(),
            drops_first_space: self.drops_first_space,
            unfinished: self.unfinished.clone(),
            doubtful: self.doubtful.clone(),
            ..Self::default()
        })
    }

    /// Returns whether a stop string has ended the text. Of several, that is the one which was complete first.
    pub fn push(&mut self, bytes: &[u8]) -> Result<bool> {
        let is_first = !bytes.is_empty() && std::mem::take(&mut self.drops_first_space);
        let bytes = bytes.strip_prefix(b" ").filter(|_| is_first).unwrap_or(bytes);
        let bytes = [&self.unfinished, bytes].concat();
        let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(last).is_err_and(|cause| cause.error_len().is_none());
        let (whole, unfinished) = bytes.split_at(bytes.len() - if may_go_on { last.len() } else { 0 });
        self.unfinished = unfinished.into();
        self.doubtful += &String::from_utf8_lossy(whole);

        let (text, stops) = (&self.doubtful, &self.stops);
        let found = stops.iter().filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start))).min();
        let mut starts = text.char_indices().map(|(start, _)| start);
        let open = || starts.find(|&start| stops.iter().any(|stop| stop.starts_with(&text[start..])));
        let sure = found.map(|(_, start)| start).or_else(open).unwrap_or(text.len());
        append(&mut self.fresh, &text[..sure])?;
        self.doubtful.drain(..sure);
        if found.is_some() {
            (self.doubtful, self.unfinished) = Default::default();
        }
        Ok(found.is_some())
    }

    /// Releases what was held back. A character that was cut short becomes U+FFFD.
    pub fn finish(&mut self) -> Result {
        let rest = std::mem::take(&mut self.doubtful) + &String::from_utf8_lossy(&std::mem::take(&mut self.unfinished));
        append(&mut self.fresh, &rest)
    }

    /// All the text so far, which a NUL follows, and where its new part starts. It stays in place until the next call.
    pub fn show(&mut self) -> Result<(&str, usize)> {
        let seen = self.shown.len().saturating_sub(1);
        append(&mut self.shown, &self.fresh)?;
        self.shown.drain(seen..self.shown.len() - self.fresh.len());
        self.shown.push('\0');
        self.fresh.clear();
        Ok((&self.shown[..self.shown.len() - 1], seen))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARTS: [&[u8]; 10] =
        [b"a", b"b", b"ab", b" ", b"\0", "é".as_bytes(), "潮".as_bytes(), "🌊".as_bytes(), b"\xf0\x9f", b"\x80"];

    fn random(seed: u64, index: u64) -> usize {
        xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), seed) as usize
    }

    /// What is left of a text that is read a character at a time, and whether it was stopped.
    fn until_stop<'a>(text: &'a str, stops: &[String]) -> (&'a str, bool) {
        let mut prefixes = text.char_indices().map(|(start, last)| &text[..start + last.len_utf8()]);
        let cut = prefixes.find_map(|prefix| stops.iter().filter_map(|stop| prefix.strip_suffix(stop)).min());
        (cut.unwrap_or(text), cut.is_some())
    }

    #[test]
    fn the_text_does_not_depend_on_how_its_bytes_come() {
        for seed in 0..20_000 {
            let parts = |from: u64, count: u64, kinds: usize| {
                Vec::from_iter((from..from + count).flat_map(|at| PARTS[random(seed, at) % kinds]).copied())
            };
            let stop = |index| String::from_utf8(parts(100 + 10 * index, 1 + (seed + index) % 3, 8)).unwrap();
            let (bytes, stops) = (parts(0, seed % 23, PARTS.len()), Vec::from_iter((0..seed % 4).map(stop)));
            let whole = String::from_utf8_lossy(&bytes);
            let expected = until_stop(&whole, &stops);

            let (mut transcript, mut joined, mut stopped) = (Transcript::new(stops, false), String::new(), false);
            for piece in bytes.chunks(1 + random(seed, 99) % 5) {
                stopped = stopped || transcript.push(piece).unwrap();
                let (text, start) = transcript.show().unwrap();
                joined += &text[start..];
                assert!(joined == text && expected.0.starts_with(text), "{seed}");
            }
            transcript.finish().unwrap();
            assert_eq!((transcript.show().unwrap().0, stopped), expected, "{seed}");
        }
    }

    #[test]
    fn only_what_could_begin_a_stop_string_is_held_back() {
        let mut transcript = Transcript::new(vec!["\nUser:".into()], true);
        for (bytes, shown) in [(" Hi\nUs", "Hi"), ("ually \n", "Hi\nUsually "), ("\n", "Hi\nUsually \n")] {
            assert!(!transcript.push(bytes.as_bytes()).unwrap());
            assert_eq!(transcript.show().unwrap().0, shown);
        }
    }
}
