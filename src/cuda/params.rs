//! Structs that kernels receive. Each is declared once, in Rust, and its CUDA declaration is derived from that.

use crate::host::Buffer;
use std::marker::PhantomData;

/// A type with the same layout in Rust and in kernels/common/prelude.cuh.
pub trait DeviceType {
    /// The CUDA declaration of `name` as this type.
    fn declare(name: &str) -> String;
}

/// A struct from [`device_struct!`].
pub trait DeviceStruct {
    fn definition() -> String;
}

/// A 16-bit float in device memory: f16 or bf16, as the engine's precision says.
pub type Half = u16;

/// A byte of values that are f32 or 16-bit, as the engine's precision says.
pub struct Real(#[expect(dead_code, reason = "it gives the size")] u8);

/// A pointer to the memory of an engine's device. The default is null.
#[repr(transparent)]
pub struct Ptr<T>(usize, PhantomData<fn() -> T>);

always_copy!(Ptr);

impl<T> Default for Ptr<T> {
    fn default() -> Self {
        Self(0, PhantomData)
    }
}

impl<T> Ptr<T> {
    pub fn address(self) -> usize {
        self.0
    }

    pub fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0, PhantomData)
    }

    /// `count` values on. A null pointer stays null.
    pub fn offset(self, count: usize) -> Self {
        if self.is_null() { self } else { Self(self.0 + count * size_of::<T>(), PhantomData) }
    }

    pub fn buffer(self, start: usize, len: usize) -> Buffer<T> {
        Buffer::new(self.offset(start).0, len)
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    /// `None` for a null pointer.
    ///
    /// # Safety
    /// Any other must lead to aligned host memory that holds the value.
    pub unsafe fn get(self, index: usize) -> Option<T> {
        // SAFETY: the caller's promise.
        (!self.is_null()).then(|| unsafe { (self.0 as *const T).add(index).read() })
    }
}

impl<T> From<Buffer<T>> for Ptr<T> {
    fn from(buffer: Buffer<T>) -> Self {
        Self(buffer.address, PhantomData)
    }
}

impl<T> From<Option<Buffer<T>>> for Ptr<T> {
    fn from(buffer: Option<Buffer<T>>) -> Self {
        Self(buffer.map_or(0, |buffer| buffer.address), PhantomData)
    }
}

impl<T: DeviceType> DeviceType for Ptr<T> {
    fn declare(name: &str) -> String {
        T::declare(&format!("*{name}"))
    }
}

impl<T: DeviceType, const N: usize> DeviceType for [T; N] {
    fn declare(name: &str) -> String {
        T::declare(&format!("{name}[{N}]"))
    }
}

macro_rules! device_type {
    ($($rust:ty => $cuda:expr),*) => {
        $(impl $crate::cuda::DeviceType for $rust {
            fn declare(name: &str) -> String {
                format!("{} {name}", $cuda)
            }
        })*
    };
}

device_type!(u8 => "u8", Half => "Half", i32 => "i32", u32 => "u32", i64 => "i64", u64 => "u64");
device_type!(f32 => "float", f64 => "double", Real => "Real", super::TensorMap => "TensorMap");

/// Declares a `repr(C)` struct that kernels know by the same name and fields. Its default is zeros and nulls.
macro_rules! device_struct {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident { $($(#[$field_meta:meta])* $field_visibility:vis $field:ident: $type:ty,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default)]
        #[repr(C)]
        $visibility struct $name { $($(#[$field_meta])* $field_visibility $field: $type,)* }

        device_type!($name => stringify!($name));

        impl $crate::cuda::DeviceStruct for $name {
            fn definition() -> String {
                let fields = [$(<$type as $crate::cuda::DeviceType>::declare(stringify!($field))),*].join("; ");
                let (name, size) = (stringify!($name), size_of::<Self>());
                format!("struct {name} {{ {fields}; }};\nstatic_assert(sizeof({name}) == {size}, \"differs from Rust\");\n")
            }
        }
    };
}
