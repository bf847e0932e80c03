//! Regions in the shape that the Fuel framework gives them: a tree of tags and blobs, with open
//! scalar slots and attributes that are relative to the inputs' shapes.

use crate::attribute::Attribute;
use crate::attributes;
use crate::dtype::DType;
use crate::error::{Result, invalid};
use crate::extent::Extent;
use crate::graph::{Graph, Value};
use crate::program::Program;

/// A region, by its root. It has one output.
#[derive(Clone, Debug, PartialEq)]
pub enum Node {
    /// The region's input of this number.
    Bind(u8),
    /// An op on its operands.
    Op(Box<Op>),
}

/// An op of a region.
#[derive(Clone, Debug, PartialEq)]
pub struct Op {
    /// The name of Fuel's tag, such as `SumDim`. Fuel's versions disagree on `Gelu`, so it is
    /// refused: say `GeluErf` or `GeluTanh`.
    pub tag: String,
    /// Its attributes as Fuel encodes them, with the length prefix.
    pub blob: Vec<u8>,
    /// Its attributes that Fuel leaves out of the blob.
    pub side: SideFields,
    /// In order.
    pub operands: Vec<Node>,
}

/// What a blob cannot hold. The blob must leave the same attribute unset.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SideFields {
    /// The axis is the operand's last. `Unsqueeze` appends one.
    pub axis_last: bool,
    /// The shape to make, or a `ScanPlaceholder`'s own.
    pub shape: Option<Shape>,
    /// Where a `Slice` starts.
    pub start: Option<Dim>,
    /// The length of a `Slice`.
    pub length: Option<Dim>,
    /// The number of an `AddScalar` or `MulScalar`, which then has no open slot.
    pub scalar: Option<Dim>,
    /// For `Scan`.
    pub scan: Option<Scan>,
    /// Which of a scan's results a `View` gives.
    pub slot: Option<u32>,
    /// The op that `Fused` stands for, such as `SoftmaxLastDim`.
    pub fused: Option<String>,
    /// Of a `Const`, `RuntimeScalar` or `ScanPlaceholder`, where the default is input 0's; or of an
    /// `Iota` or `ReducedCount`.
    pub dtype: Option<DType>,
}

/// The attributes of a `Scan`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scan {
    /// How many operands after the first are stepped through.
    pub n_xs: u32,
    /// The most steps.
    pub bound: u32,
    /// The node stands for the last carry, and not for the stacked results.
    pub emit_final: bool,
    /// The last operand says when to stop.
    pub early_exit: bool,
}

/// An extent, in terms of the region's inputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dim {
    /// Of an input along an axis, which may be [`LAST`].
    Extent {
        /// The input's number.
        operand: u8,
        /// Its axis.
        axis: u8,
    },
    /// A number.
    Const(i64),
    /// A sum.
    Add(Box<Dim>, Box<Dim>),
    /// A difference.
    Sub(Box<Dim>, Box<Dim>),
    /// A product.
    Mul(Box<Dim>, Box<Dim>),
    /// A quotient, rounded down. The divisor must be positive.
    Div(Box<Dim>, Box<Dim>),
}

/// The last axis, whatever the rank.
pub const LAST: u8 = 0xFF;

/// A shape, in terms of the region's inputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shape {
    /// That input's.
    SameAs(u8),
    /// An input's, with one extent replaced.
    WithDim {
        /// The input's number.
        operand: u8,
        /// Its axis, which may be [`LAST`].
        axis: u8,
        /// The new extent.
        dim: Dim,
    },
    /// These extents.
    Dims(Vec<Dim>),
}

/// The type of a region's input. With a symbol for an extent, one kernel serves every size.
#[derive(Clone, Debug)]
pub struct Input {
    /// Its elements' type.
    pub dtype: DType,
    /// Its extents.
    pub shape: Vec<Extent>,
}

impl Input {
    /// From numbers or extents.
    pub fn new<T: Into<Extent> + Clone>(dtype: DType, shape: &[T]) -> Self {
        Self { dtype, shape: shape.iter().cloned().map(Into::into).collect() }
    }
}

impl Node {
    /// The program for inputs of these types.
    ///
    /// Open slots become launch scalars, in Fuel's order: a node before its operands, those from
    /// left to right, and a repeated subtree afresh each time. Messages name the ops in that order
    /// too, from `op0` for the root.
    pub fn resolve(&self, inputs: &[Input]) -> Result<Program> {
        let graph = Graph::new();
        let declare = |(i, x): (usize, &Input)| graph.input(&format!("in{i}"), x.dtype, &x.shape);
        let binds = inputs.iter().enumerate().map(declare).collect();
        let root = Resolver { graph: &graph, inputs, binds, ops: 0, slots: 0 }.add(self)?;
        Ok(graph.build(&[root]))
    }
}

/// The blob of an op whose one attribute is a list, with no entries.
const EMPTY_LIST: [u8; 8] = [4, 0, 0, 0, 0, 0, 0, 0];

type Fields = Vec<(&'static str, Attribute)>;

struct Resolver<'g> {
    graph: &'g Graph,
    inputs: &'g [Input],
    binds: Vec<Value<'g>>,
    ops: usize,
    slots: u32,
}

impl<'g> Resolver<'g> {
    fn add(&mut self, node: &Node) -> Result<Value<'g>> {
        let op = match node {
            Node::Bind(index) => {
                return self.input(*index).map(|_| self.binds[usize::from(*index)]);
            }
            Node::Op(op) => op,
        };
        let name = format!("op{}", self.ops);
        self.ops += 1;
        let fields =
            self.fields(op).map_err(|why| invalid!("node '{name}' ({}): {why}", op.tag))?;
        let mut operands = op.operands.iter().map(|x| self.add(x)).collect::<Result<Vec<_>>>()?;
        if op.tag == "ReducedCount" && operands.is_empty() {
            operands.push(self.add(&Node::Bind(0))?);
        }
        Ok(self.graph.node(&name, &operands, fields))
    }

    /// A node travels as its tag and blob where it can, and else as a plain op: that may count axes
    /// from the end and hold symbols, so no shape has to be worked out here.
    fn fields(&mut self, op: &Op) -> Result<Fields> {
        let mut side = op.side.clone();
        let mut fields = match op.tag.as_str() {
            "Gelu" => {
                return Err(invalid!("Fuel's versions disagree on it: say GeluErf or GeluTanh"));
            }
            "GeluErf" => wire("Gelu", &op.blob),
            "AddScalar" | "MulScalar" => self.scalar_op(op, side.scalar.take())?,
            "Slice" => self.slice(op, &mut side)?,
            "Unsqueeze" | "Squeeze" if side.axis_last => {
                side.axis_last = false;
                plain(op, "axis", -1)?
            }
            "SumDim" | "MaxDim" | "MeanDim" | "CumSum" | "Concat" | "Flip" | "Roll"
            | "IndexSelect" | "Gather" | "IndexAdd" | "ScatterAdd"
                if side.axis_last =>
            {
                side.axis_last = false;
                let mut blob = op.blob.clone();
                let axis = blob.get_mut(4..12).filter(|axis| *axis == [0; 8]);
                axis.ok_or_else(|| set_twice("axis"))?.copy_from_slice(&(-1i64).to_le_bytes());
                wire(&op.tag, &blob)
            }
            "Reshape" | "BroadcastTo" | "ReduceSumTo" | "ReduceMaxTo" => match side.shape.take() {
                Some(shape) => plain(op, "shape", self.shape(&shape)?)?,
                None => wire(&op.tag, &op.blob),
            },
            "Iota" => {
                match side.shape.take().map(|shape| self.shape(&shape)).transpose()?.as_deref() {
                    Some([length]) => plain(op, "length", length.clone())?,
                    Some(shape) => {
                        return Err(invalid!("its shape has rank {}, not 1", shape.len()));
                    }
                    None => wire(&op.tag, &op.blob),
                }
            }
            "Const" | "RuntimeScalar" | "ScanPlaceholder" if side.dtype.is_none() => {
                side.dtype = Some(self.input(0)?.dtype);
                wire(&op.tag, &op.blob)
            }
            _ => wire(&op.tag, &op.blob),
        };

        let SideFields { axis_last, shape, start, length, scalar, scan, slot, fused, dtype } = side;
        let unused = [
            ("axis_last", axis_last),
            ("start", start.is_some()),
            ("length", length.is_some()),
            ("scalar", scalar.is_some()),
        ];
        if let Some((name, _)) = unused.iter().find(|(_, is_set)| *is_set) {
            return Err(invalid!("'{name}' is not a side field of {}", op.tag));
        }
        // The compiler knows which tags take the rest.
        if let Some(shape) = shape {
            fields.push(("shape", self.shape(&shape)?.into()));
        }
        if let Some(Scan { n_xs, bound, emit_final, early_exit }) = scan {
            let emit = if emit_final { "final" } else { "all" };
            fields
                .extend(attributes![n_xs: n_xs, bound: bound, emit: emit, early_exit: early_exit]);
        }
        fields.extend(slot.map(|slot| ("slot", slot.into())));
        fields.extend(fused.map(|name| ("kind", snake_case(&name).as_str().into())));
        fields.extend(dtype.map(|dtype| ("dtype", dtype.into())));
        Ok(fields)
    }

    fn scalar_op(&mut self, op: &Op, scalar: Option<Dim>) -> Result<Fields> {
        if let Some(dim) = scalar {
            let value = self.dim(&dim)?.as_constant();
            return plain(
                op,
                "value",
                value.ok_or_else(|| invalid!("its scalar is not a constant"))?,
            );
        }
        let mut fields = wire(&op.tag, &op.blob);
        if op.blob == EMPTY_LIST {
            fields.push(("slot", self.slots.into()));
            self.slots += 1;
        }
        Ok(fields)
    }

    fn slice(&self, op: &Op, side: &mut SideFields) -> Result<Fields> {
        if op.blob.len() != 24 || op.blob[..4] != [20, 0, 0, 0] {
            return Err(invalid!("its blob is not an axis, a start and a length"));
        }
        let axis = std::mem::take(&mut side.axis_last).then_some(Dim::Const(-1));
        let mut fields = Vec::from(attributes![op: "slice"]);
        for (name, bytes, relative) in [
            ("axis", 4..8, axis),
            ("start", 8..16, side.start.take()),
            ("length", 16..24, side.length.take()),
        ] {
            let given = op.blob[bytes].iter().rfold(0, |high, &byte| high << 8 | u64::from(byte));
            let value = match relative {
                None => given.into(),
                Some(_) if given != 0 => return Err(set_twice(name)),
                Some(dim) if name == "axis" => self.dim(&dim)?.into(),
                Some(dim) => self.extent(&dim)?.into(),
            };
            fields.push((name, value));
        }
        Ok(fields)
    }

    fn shape(&self, shape: &Shape) -> Result<Vec<Extent>> {
        match shape {
            Shape::SameAs(operand) => Ok(self.input(*operand)?.shape.clone()),
            Shape::WithDim { operand, axis, dim } => {
                let mut shape = self.input(*operand)?.shape.clone();
                shape[self.axis(*operand, *axis)?] = self.extent(dim)?;
                Ok(shape)
            }
            Shape::Dims(dims) => dims.iter().map(|dim| self.extent(dim)).collect(),
        }
    }

    /// A plain op would give a negative number a meaning of its own.
    fn extent(&self, dim: &Dim) -> Result<Extent> {
        let extent = self.dim(dim)?;
        match extent.as_constant() {
            Some(value @ ..0) => Err(invalid!("an extent comes to {value}")),
            _ => Ok(extent),
        }
    }

    fn dim(&self, dim: &Dim) -> Result<Extent> {
        Ok(match dim {
            Dim::Extent { operand, axis } => {
                self.input(*operand)?.shape[self.axis(*operand, *axis)?].clone()
            }
            Dim::Const(value) => (*value).into(),
            Dim::Add(a, b) => self.dim(a)? + self.dim(b)?,
            Dim::Sub(a, b) => self.dim(a)? - self.dim(b)?,
            Dim::Mul(a, b) => self.dim(a)? * self.dim(b)?,
            Dim::Div(a, b) => self.dim(a)? / self.dim(b)?,
        })
    }

    fn input(&self, index: u8) -> Result<&'g Input> {
        let lack =
            || invalid!("the region reads input {index}, but has {} inputs", self.inputs.len());
        self.inputs.get(usize::from(index)).ok_or_else(lack)
    }

    fn axis(&self, operand: u8, axis: u8) -> Result<usize> {
        let rank = self.input(operand)?.shape.len();
        let position = if axis == LAST { rank.saturating_sub(1) } else { axis.into() };
        if position >= rank {
            return Err(invalid!("input {operand} has rank {rank}, and so no axis {position}"));
        }
        Ok(position)
    }
}

fn wire(tag: &str, blob: &[u8]) -> Fields {
    let hex: String = blob.iter().map(|byte| format!("{byte:02x}")).collect();
    attributes![tag: tag, blob: &*hex].into()
}

/// For a tag whose blob is one list, which `value` stands in for.
fn plain(op: &Op, name: &'static str, value: impl Into<Attribute>) -> Result<Fields> {
    if op.blob != EMPTY_LIST {
        return Err(set_twice(name));
    }
    Ok(vec![("op", snake_case(&op.tag).as_str().into()), (name, value.into())])
}

fn set_twice(name: &str) -> crate::Error {
    invalid!("a side field gives its {name}, so its blob must hold that unset")
}

fn snake_case(name: &str) -> String {
    let mut words = String::new();
    for letter in name.chars() {
        if letter.is_ascii_uppercase() && !words.is_empty() {
            words.push('_');
        }
        words.push(letter.to_ascii_lowercase());
    }
    words
}
