//! A stream's matrices: their forms, how they are loaded, and where a call finds them.

use crate::checkpoint::{Blocks, GROUP};
use crate::cuda::Half;
use crate::host::{Buffer, Result, try_collect, try_with_capacity};
use crate::ops::linear::lent::{Block, HostMatrices, HostMatrix, LentMatrix};
use crate::ops::linear::records::{self, OCTET};
use crate::ops::linear::tiled;
use crate::ops::{Operand, widen_fp8};
use crate::program::{Argument, Builder, Frame, Home, Memory, Value};
use crate::weights::{Source, pieces};
use std::ops::Range;
use std::sync::Arc;

/// Threads take turns at the driver, which costs more than copying one piece.
const PIECES_IN_A_WRITE: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Plain,
    /// With one scale, or one for each row.
    Fp8,
    /// As the file has them on the CPU, and in records on CUDA.
    Quantised(Blocks),
}

#[derive(Clone, Copy)]
enum Place {
    /// The one at this index among those that a call gives.
    Lent(Argument<HostMatrices>, usize),
    /// At addresses that are known.
    Loaded(HostMatrix),
    /// A quantised matrix in 16 bits, and its bias.
    Widened(Value<Half>, Option<Buffer<Half>>),
}

#[derive(Clone, Copy)]
pub struct Matrix {
    /// `[outputs, inputs]`
    pub(super) shape: [usize; 2],
    pub(super) block: Block,
    /// Of plain weights, biases and norm scales: the block's 16-bit type, or on the CPU also f32.
    pub(super) plain: Operand,
    pub(super) form: Form,
    place: Place,
}

impl Memory for Matrix {
    fn homes(&self) -> Vec<Home> {
        match self.place {
            Place::Lent(given, _) => given.homes(),
            Place::Loaded(_) => Vec::new(),
            Place::Widened(room, _) => room.homes(),
        }
    }
}

impl Matrix {
    pub fn lent(
        (given, index): (Argument<HostMatrices>, usize),
        shape: [usize; 2],
        (block, plain): (Block, Operand),
        form: Form,
    ) -> Self {
        Self { shape, block, plain, form, place: Place::Lent(given, index) }
    }

    /// A lent block's matrix, in the form that this call gives it.
    pub(in crate::ops::linear) fn in_call(matrix: LentMatrix, frame: &Frame) -> Self {
        let (LentMatrix { shape, block, .. }, place) = (matrix, Place::Loaded(*matrix.of(frame)));
        let form = if matrix.is_fp8(frame) { Form::Fp8 } else { Form::Plain };
        Self { shape, block, plain: Operand::Half(block.half), form, place }
    }

    pub(super) fn of(&self, frame: &Frame) -> HostMatrix {
        match self.place {
            Place::Lent(given, index) => frame.argument(given)[index],
            Place::Loaded(matrix) => matrix,
            Place::Widened(room, bias) => {
                HostMatrix { rows: frame.get(room).bytes(), later_rows: None, scales: None, bias }
            }
        }
    }

    /// For CUDA's products, which take no records.
    pub(super) fn widened(self, b: &mut Builder) -> Self {
        let (Form::Quantised(blocks), Place::Loaded(loaded)) = (self.form, self.place) else { return self };
        let ([outputs, inputs], format) = (self.shape, records::Format(Some(blocks)));
        let room = b.value(outputs * inputs);
        tiled::dequantise(b, (loaded.rows, format), (inputs, self.plain), 0..outputs, room);
        Self { form: Form::Plain, place: Place::Widened(room, loaded.bias), ..self }
    }

    /// One output's weights in f32.
    ///
    /// # Safety
    /// `given` must be this matrix, in host memory that nothing writes.
    pub(super) unsafe fn read_row(&self, given: &HostMatrix, output: usize, row: &mut [f32]) {
        let stored = given.row(output, self.block.hidden, row_bytes(self.form, self.plain, self.shape[1]));
        // SAFETY: the caller's promise.
        unsafe {
            match (self.form, given.scales) {
                (Form::Quantised(blocks), _) => {
                    for (index, group) in row.chunks_mut(GROUP).enumerate() {
                        group.copy_from_slice(&blocks.group(stored.as_slice(), index).widen(blocks));
                    }
                }
                (_, Some(scales)) => {
                    let scale = scales.as_slice()[output % scales.len];
                    row.iter_mut().zip(stored.as_slice()).for_each(|(to, &byte)| *to = widen_fp8(byte) * scale);
                }
                (_, None) => self.read_plain(stored, 0, row),
            }
        }
    }

    /// The values from `first` on, of the type that plain weights have.
    ///
    /// # Safety
    /// They must be aligned host memory that nothing writes.
    pub(super) unsafe fn read_plain(&self, stored: Buffer<u8>, first: usize, values: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.plain {
                Operand::Half(half) => half.widen(values, stored.cast().part(first, values.len()).as_slice()),
                _ => values.copy_from_slice(stored.cast().part(first, values.len()).as_slice()),
            }
        }
    }
}

/// As a file has them.
fn row_bytes(form: Form, plain: Operand, inputs: usize) -> usize {
    match form {
        Form::Plain => inputs * plain.bytes(),
        Form::Fp8 => inputs,
        Form::Quantised(blocks) => inputs / blocks.values() * blocks.bytes(),
    }
}

/// Whole octets of a file's rows.
fn as_records(blocks: Blocks, block: Block, inputs: usize, stored: &[u8]) -> Result<Vec<u8>> {
    let count = stored.len() / blocks.bytes() * blocks.values() / GROUP;
    records::pack(blocks, block.half, &try_collect((0..count).map(|index| blocks.group(stored, index)))?, inputs)
}

impl Builder {
    pub fn load_vector(&mut self, source: &Arc<dyn Source>, name: String, len: usize, plain: Operand) -> Buffer<u8> {
        let (source, target) = (source.clone(), self.weight(len * plain.bytes()));
        self.load(move |loader| loader.write(target, &plain.round_checked(&name, &source.vector(&name)?)?));
        target
    }

    /// A module's weights and bias.
    pub fn load_matrix(
        &mut self,
        (source, name): (&Arc<dyn Source>, &str),
        shape @ [outputs, inputs]: [usize; 2],
        (block, plain): (Block, Operand),
        form: Form,
    ) -> Matrix {
        let in_records = match form {
            Form::Quantised(blocks) if !self.is_cpu() => Some(blocks),
            _ => None,
        };
        let bytes = move |rows: usize| match in_records {
            Some(_) => records::Format(in_records).bytes(rows, inputs),
            None => rows * row_bytes(form, plain, inputs),
        };
        let (rows, scales) = (self.weight(bytes(outputs)), (form == Form::Fp8).then(|| self.weight(outputs)));
        let bias = self.load_vector(source, format!("{name}.bias"), outputs, plain).cast();
        let (source, name) = (source.clone(), name.to_owned());
        let append = move |piece: Range<usize>, stored: &mut Vec<u8>, factors: &mut Vec<f32>| -> Result {
            match (form, in_records) {
                (Form::Plain, _) => match source.half_rows(&name, piece.clone(), plain.precision())? {
                    Some(halves) => stored.extend_from_slice(bytemuck::cast_slice(&halves)),
                    None => stored.extend(plain.round_checked(&name, &source.rows(&name, piece)?)?),
                },
                (Form::Fp8, _) => {
                    let (values, scales) = source.fp8_rows(&name, piece)?;
                    stored.extend(values);
                    factors.extend(scales);
                }
                (_, Some(blocks)) => {
                    stored.extend(as_records(blocks, block, inputs, &source.block_rows(&name, piece)?)?)
                }
                (_, None) => stored.extend(source.block_rows(&name, piece)?),
            }
            Ok(())
        };
        self.load(move |loader| {
            let runs = || pieces(0..outputs, inputs.div_ceil(PIECES_IN_A_WRITE), OCTET);
            let longest = runs().next().map_or(0, |run| run.len());
            let (mut stored, mut factors) = (try_with_capacity(bytes(longest))?, try_with_capacity(outputs)?);
            for run in runs() {
                stored.clear();
                pieces(run.clone(), inputs, OCTET).try_for_each(|piece| append(piece, &mut stored, &mut factors))?;
                loader.write(rows.part(bytes(run.start), bytes(run.len())), &stored)?;
            }
            scales.map_or(Ok(()), |scales| loader.write(scales, &factors))
        });
        let place = Place::Loaded(HostMatrix { rows, later_rows: None, scales, bias: Some(bias) });
        Matrix { shape, block, plain, form, place }
    }
}
