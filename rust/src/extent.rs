use std::ops::{Add, Div, Mul, Sub};

use crate::attribute::Attribute;

/// The length of an axis: a number, a symbol that each launch binds, or arithmetic on these.
/// Division rounds down.
#[derive(Clone, Debug)]
pub struct Extent(Form);

#[derive(Clone, Debug)]
enum Form {
    Constant(i64),
    /// Also arithmetic that overflows or divides by 0, which the compiler refuses in its own words.
    Other(Attribute),
}

/// A shape of numbers, symbols and other [`Extent`]s, such as `shape!["rows", 4096]`.
#[macro_export]
macro_rules! shape {
    ($($extent:expr),* $(,)?) => { [$($crate::Extent::from($extent)),*] };
}

impl Extent {
    /// Launch scalar number `slot`.
    pub fn scalar(slot: u32) -> Self {
        Self(Form::Other(Attribute::object([("scalar", slot.into())])))
    }

    /// Its value, if no launch can change it.
    pub fn as_constant(&self) -> Option<i64> {
        match self.0 {
            Form::Constant(value) => Some(value),
            Form::Other(_) => None,
        }
    }

    fn combine(self, other: Self, name: &str, fold: fn(i64, i64) -> Option<i64>) -> Self {
        match self.as_constant().zip(other.as_constant()).and_then(|(a, b)| fold(a, b)) {
            Some(value) => value.into(),
            None => Self(Form::Other(Attribute::object([(name, [self, other].into())]))),
        }
    }
}

impl From<i64> for Extent {
    fn from(value: i64) -> Self {
        Self(Form::Constant(value))
    }
}

impl From<i32> for Extent {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}

impl From<usize> for Extent {
    fn from(value: usize) -> Self {
        i64::try_from(value).map_or_else(|_| Self(Form::Other(value.into())), Self::from)
    }
}

impl From<&str> for Extent {
    fn from(symbol: &str) -> Self {
        Self(Form::Other(symbol.into()))
    }
}

impl From<Extent> for Attribute {
    fn from(extent: Extent) -> Self {
        match extent.0 {
            Form::Constant(value) => value.into(),
            Form::Other(form) => form,
        }
    }
}

impl<T: Into<Self>> Add<T> for Extent {
    type Output = Self;

    fn add(self, other: T) -> Self {
        self.combine(other.into(), "add", i64::checked_add)
    }
}

impl<T: Into<Self>> Sub<T> for Extent {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self.add(other.into().mul(-1))
    }
}

impl<T: Into<Self>> Mul<T> for Extent {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        self.combine(other.into(), "mul", i64::checked_mul)
    }
}

impl<T: Into<Self>> Div<T> for Extent {
    type Output = Self;

    fn div(self, other: T) -> Self {
        self.combine(other.into(), "div", |a, b| (b > 0).then(|| a.div_euclid(b)))
    }
}
