//! Event kernels: one formula at each of many events, with its sums and their gradients.

use crate::attribute::Attribute;
use crate::attributes;
use crate::dtype::DType;
use crate::program::Program;

/// Builds an event kernel. Instruction i defines value i from earlier values, so an IR of that
/// form keeps its numbers. The compiler checks the kernel.
#[derive(Clone, Debug)]
pub struct EventKernel {
    precision: DType,
    inputs: Vec<Attribute>,
    instructions: Vec<Attribute>,
    outputs: Vec<Attribute>,
}

/// What a launch gives of a value.
#[derive(Clone, Debug, Default)]
pub struct Output {
    /// Folds the events. `None` gives the value at each.
    pub reduce: Option<Reduce>,
    /// The slot of a real input that weighs each event of a fold.
    pub weights: Option<usize>,
    /// Gives the derivatives by these parameters instead, along a new last axis.
    pub gradient: Option<Vec<usize>>,
}

/// A weighted fold of the real parts, in f64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduce {
    /// Their sum.
    Sum,
    /// Their sum. One that is not positive is a fault.
    PositiveSum,
    /// Minus the sum of their logarithms. One that is not positive is a fault.
    Nll,
}

impl EventKernel {
    /// Work on each event is done in `precision`, which is `F32` or `F64`.
    pub fn new(precision: DType) -> Self {
        Self { precision, inputs: Vec::new(), instructions: Vec::new(), outputs: Vec::new() }
    }

    /// Adds an input, and gives its slot. `shape` is one event's: empty, `[n]` or `[rows, cols]`.
    pub fn column(&mut self, dtype: DType, shape: &[usize]) -> usize {
        let slot = self.inputs.len();
        let extents = shape.iter().map(|&extent| Attribute::from(extent));
        let shape = Attribute::list(std::iter::once("events".into()).chain(extents));
        let name = format!("in{slot}");
        self.inputs.push(Attribute::object(attributes![name: &*name, dtype: dtype, shape: shape]));
        slot
    }

    /// Adds an instruction with the fields of the file format, and gives its value's number.
    pub fn push(&mut self, op: &str, fields: &[(&str, Attribute)]) -> usize {
        self.instructions.push(Attribute::object([&attributes![op: op], fields].concat()));
        self.instructions.len() - 1
    }

    /// Adds the next output.
    pub fn output(&mut self, value: usize, output: Output) {
        let name = format!("out{}", self.outputs.len());
        let reduce = output.reduce.map(|reduce| match reduce {
            Reduce::Sum => "sum",
            Reduce::PositiveSum => "positive_sum",
            Reduce::Nll => "nll",
        });
        let mut fields = Vec::from(attributes![name: &*name, value: value]);
        fields.extend(reduce.map(|word| ("reduce", word.into())));
        fields.extend(output.weights.map(|slot| ("weights", slot.into())));
        fields.extend(output.gradient.map(|parameters| ("gradient", parameters.into())));
        self.outputs.push(Attribute::object(fields));
    }

    /// The program, which serves any number of events. Its launch scalars are the parameters.
    pub fn build(&self) -> Program {
        let kernel = Attribute::object(attributes![
            precision: self.precision,
            inputs: &self.inputs[..],
            instructions: &self.instructions[..],
            outputs: &self.outputs[..],
        ]);
        Program::json(kernel.json)
    }
}
