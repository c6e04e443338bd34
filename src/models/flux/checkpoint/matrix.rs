//! Reading one module: its parts stacked, its scales applied and its LoRAs merged.

use super::forms::Found;
use super::lora::Update;
use super::rounding::{self, Dice};
use crate::checkpoint::{Blocks, TensorFile};
use crate::host::{Precision, Result, try_joined, try_with_capacity, try_zeroed};
use crate::ops::{fp8_scale, largest_magnitude, to_nearest_fp8};
use half::f16;
use safetensors::Dtype;
use std::ops::Range;
use std::sync::Arc;

pub struct Matrix {
    pub file: Arc<TensorFile>,
    pub name: String,
    pub outputs: usize,
    /// 1 for a norm.
    pub inputs: usize,
    pub parts: Vec<Found>,
    pub updates: Vec<Update>,
}

/// Adjacent rows of one stored tensor.
struct Run<'a> {
    found: &'a Found,
    stored: Range<usize>,
    /// The same in the module.
    rows: Range<usize>,
}

impl Matrix {
    /// The type that all its parts have in the file.
    pub fn stored_blocks(&self) -> Option<Blocks> {
        let of = |found: &Found| self.file.blocks(&found.weight).ok().flatten().filter(|_| found.scale.is_none());
        of(&self.parts[0]).filter(|&first| self.parts.iter().all(|found| of(found) == Some(first)))
    }

    pub fn floats(&self, rows: &Range<usize>) -> Result<Vec<f32>> {
        self.stacked(rows, |run| {
            let mut weights = self.scaled(run)?;
            self.merge(run, &mut weights).map(|()| weights)
        })
    }

    pub fn halves(&self, rows: &Range<usize>, precision: Precision) -> Result<Option<Vec<u16>>> {
        let is_plain =
            |found: &Found| found.scale.is_none() && self.file.precision(&found.weight).ok() == Some(precision);
        let read = |run: &Run| {
            self.check_copy(run, &run.found.weight, 0, self.inputs)?;
            self.file.read_halves(&run.found.weight, times(&run.stored, self.inputs))
        };
        let serves = precision.bytes() == 2 && self.parts.iter().all(is_plain) && !self.is_changed(rows);
        serves.then(|| self.stacked(rows, read)).transpose()
    }

    pub fn bias(&self) -> Result<Vec<f32>> {
        self.stacked(&(0..self.outputs), |run| {
            let name = run.found.bias.as_ref().expect("it is a linear");
            self.check_copy(run, name, 1, 1)?;
            self.file.read_part(name, run.stored.clone())
        })
    }

    /// Stored e4m3 that no LoRA changes keeps its bytes, so nothing is quantised twice.
    pub fn fp8(&self, rows: &Range<usize>) -> Result<(Vec<u8>, Vec<f32>)> {
        let mut scales = try_with_capacity(rows.len())?;
        let bytes = self.stacked(rows, |run| {
            let (weight, is_changed) = (&run.found.weight, self.is_changed(&run.rows));
            let is_e4m3 = self.file.dtype(weight)? == Some(Dtype::F8_E4M3);
            let stored_scales = self.scales(run)?;
            if is_e4m3 && !is_changed {
                scales.extend(stored_scales);
                return self.raw(run, self.inputs);
            }
            let was_fp8 = self.file.precision(weight)? == Precision::Fp8;
            let mut weights = self.scaled(run)?;
            let mut former_scales = try_with_capacity(run.rows.len())?;
            former_scales.extend(weights.chunks(self.inputs).zip(stored_scales).map(|(row, stored)| match was_fp8 {
                true => Some(stored),
                false => is_changed.then(|| rounding::former_fp8_scale(row)).flatten(),
            }));
            self.merge(run, &mut weights)?;
            let mut bytes = try_zeroed(weights.len())?;
            for (index, (bytes, row)) in bytes.chunks_mut(self.inputs).zip(weights.chunks(self.inputs)).enumerate() {
                let former = former_scales[index];
                let scale = former.map_or_else(|| fp8_scale(row), |old| rounding::fp8_scale_like(old, row));
                let dice = || Dice::new(&self.name, run.rows.start + index);
                match former.is_some() && is_changed {
                    true => rounding::to_fp8_stochastically(bytes, row, scale, dice()),
                    false => to_nearest_fp8(bytes, row, scale),
                }
                scales.push(scale);
            }
            Ok(bytes)
        })?;
        Ok((bytes, scales))
    }

    /// As stored. With a LoRA they are Q8_0, since a step of a narrower type is many times an update.
    pub fn blocks(&self, rows: &Range<usize>) -> Result<Vec<u8>> {
        let row_bytes = |blocks: Blocks| self.inputs / blocks.values() * blocks.bytes();
        if self.updates.is_empty() {
            let blocks = self.stored_blocks().expect("it is quantised");
            let bytes = self.stacked(rows, |run| self.raw(run, row_bytes(blocks)))?;
            ensure!(
                bytes.chunks(blocks.bytes()).all(|block| blocks.group(block, 0).is_finite()),
                BadFile,
                "{} in {} holds a scale that is an infinity or a NaN; the checkpoint is damaged",
                self.name,
                self.file.path().display()
            );
            return Ok(bytes);
        }
        let (weights, each) = (self.floats(rows)?, row_bytes(Blocks::Q8_0));
        self.check_range(&weights, 127.0 * f16::MAX.to_f32())?;
        let mut bytes = try_zeroed(rows.len() * each)?;
        for ((bytes, weights), row) in bytes.chunks_mut(each).zip(weights.chunks(self.inputs)).zip(rows.clone()) {
            rounding::to_q8_0_stochastically(bytes, weights, Dice::new(&self.name, row));
        }
        Ok(bytes)
    }

    /// Joins what `read` gives for each run of these rows.
    fn stacked<T: Copy>(&self, rows: &Range<usize>, mut read: impl FnMut(&Run) -> Result<Vec<T>>) -> Result<Vec<T>> {
        assert!(rows.end <= self.outputs, "{} has those rows", self.name);
        let mut runs = Vec::new();
        for found in &self.parts {
            runs.extend(found.part.overlaps(rows).map(|[stored, rows]| Run { found, stored, rows }));
        }
        runs.sort_unstable_by_key(|run| run.rows.start);
        runs.iter()
            .try_fold(Vec::new(), |all, run| if all.is_empty() { read(run) } else { try_joined(&all, &read(run)?) })
    }

    fn is_changed(&self, rows: &Range<usize>) -> bool {
        self.updates.iter().any(|update| update.changes(rows))
    }

    fn raw(&self, run: &Run, row_bytes: usize) -> Result<Vec<u8>> {
        self.check_copy(run, &run.found.weight, 0, self.inputs)?;
        self.file.read_raw(&run.found.weight, times(&run.stored, row_bytes))
    }

    fn scaled(&self, run: &Run) -> Result<Vec<f32>> {
        self.check_copy(run, &run.found.weight, 0, self.inputs)?;
        let mut weights = self.file.read_part(&run.found.weight, times(&run.stored, self.inputs))?;
        if run.found.scale.is_some() {
            for (row, scale) in weights.chunks_mut(self.inputs).zip(self.scales(run)?) {
                row.iter_mut().for_each(|weight| *weight *= scale);
            }
        }
        Ok(weights)
    }

    fn merge(&self, run: &Run, weights: &mut [f32]) -> Result {
        self.updates.iter().try_for_each(|update| update.add_to(weights, &run.rows))?;
        if run.found.scale.is_some() || self.is_changed(&run.rows) {
            self.check_range(weights, f32::MAX)?;
        }
        Ok(())
    }

    /// One for each row.
    fn scales(&self, run: &Run) -> Result<Vec<f32>> {
        let Some(name) = &run.found.scale else { return Ok(vec![1.0; run.rows.len()]) };
        match self.file.shape(name)?.iter().product() {
            1 => Ok(vec![self.file.read(name)?[0]; run.rows.len()]),
            _ => self.file.read_part(name, run.stored.clone()),
        }
    }

    /// diffusers computes with the fused copy, so a file in which the two differ has no one meaning.
    /// `which` is 0 for the weight, and 1 for the bias.
    fn check_copy(&self, run: &Run, name: &str, which: usize, width: usize) -> Result {
        let Some(copy) = run.found.copies.as_ref().map(|copies| &copies[which]) else { return Ok(()) };
        ensure!(
            self.file.read_part(copy, times(&run.rows, width))?
                == self.file.read_part(name, times(&run.stored, width))?,
            BadFile,
            "{copy} in {} differs from {name}, which it should repeat; save the model without fused projections",
            self.file.path().display()
        );
        Ok(())
    }

    fn check_range(&self, weights: &[f32], most: f32) -> Result {
        let largest = largest_magnitude(weights);
        ensure!(
            largest <= most,
            Unsupported,
            "{} in {} reaches {largest} with its scales and LoRAs; check those files and their strengths",
            self.name,
            self.file.path().display()
        );
        Ok(())
    }
}

fn times(rows: &Range<usize>, width: usize) -> Range<usize> {
    rows.start * width..rows.end * width
}
