use std::fmt::Write;

use crate::dtype::DType;

/// The value of an op's attribute, as in the graph format: a flag, a number, a word, a dtype, an
/// extent, or a list of these.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attribute {
    pub(crate) json: String,
}

impl Attribute {
    pub(crate) fn list<T: Into<Self>>(items: impl IntoIterator<Item = T>) -> Self {
        let items: Vec<_> = items.into_iter().map(|item| item.into().json).collect();
        Self { json: format!("[{}]", items.join(",")) }
    }

    pub(crate) fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        let field = |(key, value): (&str, Self)| format!("{}:{}", Self::from(key).json, value.json);
        let fields: Vec<_> = fields.into_iter().map(field).collect();
        Self { json: format!("{{{}}}", fields.join(",")) }
    }
}

/// A list of attributes for [`Value::op`](crate::Value::op) or [`Graph::op`](crate::Graph::op),
/// such as `attributes![axis: -1, kind: "cumsum"]`.
#[macro_export]
macro_rules! attributes {
    ($($key:ident: $value:expr),* $(,)?) => {
        [$((stringify!($key), $crate::Attribute::from($value))),*]
    };
}

macro_rules! as_displayed {
    ($($type:ty),*) => {$(
        impl From<$type> for Attribute {
            fn from(value: $type) -> Self {
                Self { json: value.to_string() }
            }
        }
    )*};
}
as_displayed!(bool, i32, i64, u32, u64, usize);

impl From<f64> for Attribute {
    fn from(value: f64) -> Self {
        let text = format!("{value:?}");
        if value.is_finite() { Self { json: text } } else { text.to_lowercase().as_str().into() }
    }
}

impl From<&str> for Attribute {
    fn from(text: &str) -> Self {
        let mut json = String::from('"');
        for character in text.chars() {
            match character {
                '"' | '\\' | '\0'..' ' => _ = write!(json, "\\u{:04x}", u32::from(character)),
                _ => json.push(character),
            }
        }
        Self { json: json + "\"" }
    }
}

impl From<DType> for Attribute {
    fn from(dtype: DType) -> Self {
        dtype.name().into()
    }
}

impl<T: Into<Self>> From<Vec<T>> for Attribute {
    fn from(items: Vec<T>) -> Self {
        Self::list(items)
    }
}

impl<T: Into<Self>, const N: usize> From<[T; N]> for Attribute {
    fn from(items: [T; N]) -> Self {
        Self::list(items)
    }
}

impl<T: Into<Self> + Clone> From<&[T]> for Attribute {
    fn from(items: &[T]) -> Self {
        Self::list(items.iter().cloned())
    }
}
