//! The headers of safetensors files, and the index of a checkpoint in shards.

use super::files::{inside, read_json, refuse_pointer};
use super::json_room;
use super::tensors::{MOST_SHARDS, Stored, Tensor, TensorFile};
use crate::host::{Location, Result, try_zeroed};
use safetensors::tensor::Metadata;
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};

const LARGEST_HEADER: u64 = 16 << 20;

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl TensorFile {
    /// Opens a folder's `model.safetensors`, or else the shards of its `model.safetensors.index.json`.
    pub fn open_in(folder: &Location) -> Result<Self> {
        let (path, index) = (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
        ensure!(
            !folder.join("adapter_config.json").exists()?,
            Unsupported,
            "{} has an adapter (adapter_config.json), which would not be applied; merge it with peft's \
             merge_and_unload(), and save the result to a new folder",
            folder.display()
        );
        if path.exists()? {
            return Self::open(&path);
        }
        if index.exists()? {
            return Self::open_shards(&index);
        }
        for other in ["pytorch_model.bin", "pytorch_model.bin.index.json"] {
            ensure!(
                !folder.join(other).exists()?,
                Unsupported,
                "{} has {other} but no model.safetensors; convert it with `python -m inlay convert \"{0}\"`",
                folder.display()
            );
        }
        Self::open(&path)
    }

    /// Checks a safetensors file's header against its length.
    pub fn open(path: &Location) -> Result<Self> {
        let mut all = Self::empty(path.path().into());
        all.add_shard(path, |_| true)?;
        Ok(all)
    }

    /// The shards that the index at `path` lists, from its folder.
    pub fn open_shards(path: &Location) -> Result<Self> {
        let Index { weight_map } = read_json(path)?;
        let files = Vec::from_iter(weight_map.values().collect::<BTreeSet<_>>());
        let (count, index) = (files.len(), path.display());
        ensure!(count <= MOST_SHARDS, Unsupported, "{index} lists {count} shards; the limit is {MOST_SHARDS}");
        let paths = files.iter().map(|file| inside(&path.folder(), "shard", file)).collect::<Result<Vec<_>>>()?;
        let mut all = Self::empty(path.path().into());
        for (path, &file) in paths.iter().zip(&files) {
            all.add_shard(path, |name| weight_map.get(name) == Some(file))?;
        }
        let lacking = weight_map.iter().filter(|(name, _)| !all.tensors.contains_key(*name));
        all.lacking =
            lacking.map(|(name, file)| (name.clone(), files.partition_point(|other| *other < file))).collect();
        Ok(all)
    }

    fn add_shard(&mut self, path: &Location, is_listed: impl Fn(&str) -> bool) -> Result {
        let file = path.open()?;
        let length = file.length;
        let damaged = |why: String| error!(BadFile, "{} {why}; download it again", path.display());
        let mut start = [0; 8];
        if length < 8 {
            return Err(damaged(format!("is truncated: it has {length} bytes")));
        }
        file.read_at(0, &mut start)?;
        refuse_pointer(path.path(), &start)?;
        let header_length = u64::from_le_bytes(start);
        if header_length > LARGEST_HEADER.min(length.saturating_sub(8)) {
            return Err(damaged(format!("is truncated or not safetensors: {header_length} header bytes in {length}")));
        }
        let mut header = try_zeroed(header_length as usize)?;
        file.read_at(8, &mut header)?;
        let _room = json_room::reserve(&path.display(), &header, 0)?;
        let metadata: Metadata =
            serde_json::from_slice(&header).map_err(|cause| damaged(format!("has a malformed header ({cause})")))?;
        let expected = (8 + header_length).saturating_add(metadata.data_len() as u64);
        if length != expected {
            let fault = if length < expected { "is truncated" } else { "is too long" };
            return Err(damaged(format!("{fault}: it has {length} bytes, and its header describes {expected}")));
        }

        let shard = self.shards.len();
        for (name, info) in metadata.tensors().into_iter().filter(|(name, _)| is_listed(name)) {
            let [start, end] = <[usize; 2]>::from(info.data_offsets).map(|offset| 8 + header_length + offset as u64);
            let tensor = Tensor::new(name.clone(), (shard, start..end), info.shape.clone(), Stored::Plain(info.dtype));
            self.tensors.insert(name, tensor);
        }
        if shard == 0 {
            self.notes = metadata.metadata().clone().unwrap_or_default();
        }
        self.shards.push(file);
        Ok(())
    }
}
