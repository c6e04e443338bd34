//! How a description names a checkpoint's modules.

use super::Affine;
use crate::checkpoint::TensorFile;
use crate::host::{Error, Result};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

/// The modules under a prefix.
pub struct Modules {
    file: Arc<TensorFile>,
    prefix: String,
    /// All that were asked for, under any prefix, and whether each has a bias.
    used: Rc<RefCell<HashMap<String, bool>>>,
}

impl Modules {
    /// `prefix` is empty, or ends in a dot.
    pub fn new(file: &Arc<TensorFile>, prefix: &str) -> Self {
        Self { file: file.clone(), prefix: prefix.into(), used: Rc::default() }
    }

    pub fn under(&self, name: &str) -> Self {
        Self { file: self.file.clone(), prefix: format!("{}{name}.", self.prefix), used: self.used.clone() }
    }

    /// A matrix of `[outputs, inputs]`, or a norm of `[width]`.
    pub fn get(&self, name: &str, shape: &[usize], has_bias: bool) -> Result<Affine> {
        let module = Affine::new(&self.file, format!("{}{name}", self.prefix), shape, has_bias)?;
        self.used.borrow_mut().insert(module.name.clone(), has_bias);
        Ok(module)
    }

    /// A tensor under its whole name.
    pub fn bare(&self, name: &str, shape: &[usize]) -> Result<Affine> {
        let tensor = Affine::bare(&self.file, format!("{}{name}", self.prefix), shape)?;
        self.used.borrow_mut().insert(tensor.name.clone(), false);
        Ok(tensor)
    }

    /// The same as [`Self::check_none_is_left_out`] for all the file's tensors, but those that `has_no_effect`.
    pub fn check_all_are_used(&self, has_no_effect: impl Fn(&str) -> bool) -> Result {
        let used = self.used.borrow();
        let is_bias = |name: &str| name.strip_suffix(".bias").is_some_and(|module| used.get(module) == Some(&true));
        let is_used = |name: &str| {
            used.contains_key(name) || used.contains_key(name.trim_end_matches(".weight")) || is_bias(name)
        };
        let extra = self.file.names().into_iter().find(|name| !is_used(name) && !has_no_effect(name));
        extra.map_or(Ok(()), |name| Err(self.has_no_place_for(&name)))
    }

    /// Another tensor in one of the modules, such as an adapter's or a scale, would change what that computes.
    pub fn check_none_is_left_out(&self) -> Result {
        let used = self.used.borrow();
        for name in self.file.names() {
            let mut cuts = name.match_indices('.').map(|(at, _)| (&name[..at], &name[at + 1..]));
            let is_left_out = cuts.any(|(module, part)| {
                used.get(module).is_some_and(|&has_bias| part != "weight" && !(has_bias && part == "bias"))
            });
            if is_left_out {
                return Err(self.has_no_place_for(&name));
            }
        }
        Ok(())
    }

    fn has_no_place_for(&self, name: &str) -> Error {
        error!(
            Unsupported,
            "{} has a tensor {}, for which its config has no place; merge any adapter, and use files of one \
             checkpoint",
            self.file.path().display(),
            self.file.stored_name(name)
        )
    }
}
