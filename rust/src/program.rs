use std::ffi::c_int;

use crate::dtype::DType;

/// What kiln compiles: a tensor graph or an event kernel, in any of its formats.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    pub(crate) bytes: Vec<u8>,
    pub(crate) format: c_int,
    pub(crate) examples: Vec<Example>,
    pub(crate) keep_symbols: bool,
}

/// An input as launches will pass it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Example {
    /// Its elements' type.
    pub dtype: DType,
    /// Its extents.
    pub shape: Vec<usize>,
    /// In elements, one for each axis; 0 broadcasts. `None` is row-major.
    pub strides: Option<Vec<isize>>,
}

impl Example {
    /// A row-major input.
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into(), strides: None }
    }
}

impl Program {
    /// The text of a JSON graph or event kernel.
    pub fn json(text: impl Into<Vec<u8>>) -> Self {
        Self::new(text.into(), 0)
    }

    /// A KGRM region, which holds no types of its own.
    pub fn region(bytes: impl Into<Vec<u8>>, inputs: impl Into<Vec<Example>>) -> Self {
        Self::new(bytes.into(), 1).specialized(inputs)
    }

    /// A serialized `kiln.v1.Program`.
    pub fn protobuf(bytes: impl Into<Vec<u8>>) -> Self {
        Self::new(bytes.into(), 2)
    }

    /// For the extents and strides of these inputs alone.
    pub fn specialized(self, inputs: impl Into<Vec<Example>>) -> Self {
        Self { examples: inputs.into(), keep_symbols: false, ..self }
    }

    /// For inputs that are laid out as these are, at any value of the symbols.
    pub fn strided_like(self, inputs: impl Into<Vec<Example>>) -> Self {
        Self { examples: inputs.into(), keep_symbols: true, ..self }
    }

    /// The graph in its format. A builder's is JSON, which the `kiln` command reads.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn new(bytes: Vec<u8>, format: c_int) -> Self {
        Self { bytes, format, examples: Vec::new(), keep_symbols: false }
    }
}
