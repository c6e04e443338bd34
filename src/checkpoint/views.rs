//! Showing a file's tensors under other names, and with their rows in another order, so that a model's description need
//! not know which converter wrote them.

use super::TensorFile;
use crate::host::Result;
use std::ops::Range;
use std::sync::Arc;

type Reshape = fn(&[usize]) -> Vec<usize>;

pub struct View {
    pub name: String,
    /// The stored tensor. Several views may share one.
    pub source: String,
    pub layout: Layout,
    /// Of each value. Its results must be finite.
    pub convert: Option<fn(f32) -> f32>,
}

/// What a view makes of its source's shape.
#[derive(Clone, Default)]
pub struct Layout {
    pub rows: Option<Rows>,
    /// Must keep the number of values, and with `rows` the outermost size.
    pub reshape: Option<Reshape>,
}

/// Some of the `stored` indices of the outermost axis, in any order.
#[derive(Clone)]
pub struct Rows {
    pub count: usize,
    pub stored: usize,
    /// Gives the stored row of each of the view's.
    pub source: Arc<dyn Fn(usize) -> usize + Send + Sync>,
}

impl Rows {
    /// The stored values that make up a `part` of a view whose rows have this `width`.
    pub(super) fn runs(&self, part: Range<usize>, width: usize) -> Vec<Range<usize>> {
        let (mut runs, mut next) = (Vec::<Range<usize>>::new(), part.start);
        while next < part.end {
            let (row, column) = (next / width, next % width);
            let (start, count) = ((self.source)(row) * width + column, (width - column).min(part.end - next));
            match runs.last_mut() {
                Some(last) if last.end == start => last.end += count,
                _ => runs.push(start..start + count),
            }
            next += count;
        }
        runs
    }
}

impl TensorFile {
    /// Puts views in place of their sources, and leaves the other tensors. A view whose source is missing is missing too.
    pub fn viewed(mut self, views: Vec<View>) -> Result<Self> {
        let mut made = Vec::new();
        for View { name, source, layout: Layout { rows, reshape }, convert } in views {
            let Some(mut tensor) = self.tensors.get(&source).cloned() else {
                self.missing_sources.insert(name, source);
                continue;
            };
            if let Some(Rows { count, stored, .. }) = rows {
                if tensor.shape.first() != Some(&stored) {
                    return Err(self.has_other_shape(&tensor, format_args!("{stored} rows")));
                }
                tensor.shape[0] = count;
            }
            if let Some(reshape) = reshape {
                tensor.shape = reshape(&tensor.shape);
            }
            (tensor.rows, tensor.convert) = (rows, convert);
            made.push((name, tensor));
        }
        made.iter().for_each(|(_, tensor)| drop(self.tensors.remove(&tensor.name)));
        for (name, tensor) in made {
            let (source, path) = (tensor.name.clone(), self.path().to_owned());
            if let Some(other) = self.tensors.insert(name, tensor) {
                let (path, other) = (path.display(), other.name);
                return Err(error!(BadFile, "{path} has both {source} and {other}, which are the same weights"));
            }
        }
        Ok(self)
    }
}
