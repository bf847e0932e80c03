use std::fmt;
use std::str::FromStr;

use crate::error::{Error, invalid};
use crate::sys::DLDataType;

macro_rules! dtypes {
    ($($dtype:ident $name:literal $code:literal $bits:literal,)*) => {
        /// The type of a tensor's elements. A mask is `U8`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $dtype,)*
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[Self] = &[$(Self::$dtype),*];

            /// Its name in the graph format.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$dtype => $name,)*
                }
            }

            pub(crate) const fn to_dlpack(self) -> DLDataType {
                match self {
                    $(Self::$dtype => DLDataType { code: $code, bits: $bits, lanes: 1 },)*
                }
            }
        }
    };
}

// With DLPack's code and bits.
dtypes! {
    F64 "f64" 2 64,
    F32 "f32" 2 32,
    F16 "f16" 2 16,
    BF16 "bf16" 4 16,
    F8E4M3FN "f8e4m3fn" 10 8,
    F8E5M2 "f8e5m2" 12 8,
    I8 "i8" 0 8,
    I16 "i16" 0 16,
    I32 "i32" 0 32,
    I64 "i64" 0 64,
    U8 "u8" 1 8,
    U16 "u16" 1 16,
    U32 "u32" 1 32,
    U64 "u64" 1 64,
    C64 "c64" 5 64,
    C128 "c128" 5 128,
}

impl DType {
    /// The bytes of one element.
    pub const fn size(self) -> usize {
        self.to_dlpack().bits as usize / 8
    }

    pub(crate) fn from_dlpack(dtype: DLDataType) -> Result<Self, Error> {
        let found = Self::ALL.iter().find(|known| known.to_dlpack() == dtype);
        found.copied().ok_or_else(|| Error::Incompatible(format!("this crate lacks {dtype:?}")))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().find(|known| known.name() == name);
        found.copied().ok_or_else(|| invalid!("unknown dtype {name:?}"))
    }
}

/// A Rust type that is one element of a dtype. A complex number is `[re, im]`.
///
/// # Safety
///
/// The type must have no padding, and any bits must be a value of it.
pub unsafe trait Element: Copy {
    /// The dtype of a slice of this type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        // SAFETY: these are plain numbers.
        unsafe impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f64 => F64, f32 => F32, [f32; 2] => C64, [f64; 2] => C128);
elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64);
