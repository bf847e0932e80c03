use std::cell::RefCell;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Sub};
use std::panic::Location;

use crate::attribute::Attribute;
use crate::attributes;
use crate::dtype::DType;
use crate::extent::Extent;
use crate::program::Program;

/// Builds a tensor graph. Each call adds one op of the graph format as it is: operands broadcast,
/// and nothing is promoted.
///
/// The compiler checks the graph. Its messages name a node by the line that made it, as in
/// `v7_line42`.
#[derive(Debug, Default)]
pub struct Graph(RefCell<Lists>);

#[derive(Debug, Default)]
struct Lists {
    names: Vec<Attribute>,
    inputs: Vec<Attribute>,
    nodes: Vec<Attribute>,
    hints: Vec<(String, usize)>,
}

/// An input or a node of a [`Graph`]. To use it in another graph panics.
#[derive(Clone, Copy, Debug)]
pub struct Value<'g> {
    graph: &'g Graph,
    number: usize,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// The next input. Launches pass the inputs in this order.
    pub fn input(&self, name: &str, dtype: DType, shape: &[Extent]) -> Value<'_> {
        let input = Attribute::object(attributes![name: name, dtype: dtype, shape: shape]);
        self.0.borrow_mut().inputs.push(input);
        self.named(name)
    }

    /// Says what size a symbol usually has. Any other size is still right.
    pub fn hint(&self, symbol: &str, size: usize) {
        self.0.borrow_mut().hints.push((symbol.into(), size));
    }

    /// A constant of rank 0.
    #[track_caller]
    pub fn constant(&self, value: impl Into<Attribute>, dtype: DType) -> Value<'_> {
        self.op("const", &[], &attributes![value: value.into(), dtype: dtype])
    }

    /// Launch scalar number `slot`, of rank 0. Its value is not part of the kernel.
    #[track_caller]
    pub fn scalar(&self, slot: u32, dtype: DType) -> Value<'_> {
        self.op("runtime_scalar", &[], &attributes![slot: slot, dtype: dtype])
    }

    /// 0, 1, 2 and so on.
    #[track_caller]
    pub fn iota(&self, length: impl Into<Extent>, dtype: DType) -> Value<'_> {
        self.op("iota", &[], &attributes![length: length.into(), dtype: dtype])
    }

    /// Joins values along an axis.
    #[track_caller]
    pub fn concat(&self, parts: &[Value<'_>], axis: i64) -> Value<'_> {
        self.op("concat", parts, &attributes![axis: axis])
    }

    /// Any op, by its name in the graph format.
    #[track_caller]
    pub fn op(
        &self,
        op: &str,
        operands: &[Value<'_>],
        attributes: &[(&str, Attribute)],
    ) -> Value<'_> {
        let name = format!("v{}_line{}", self.0.borrow().names.len(), Location::caller().line());
        self.node(&name, operands, [&attributes![op: op], attributes].concat())
    }

    /// The program that computes these outputs, in this order.
    #[track_caller]
    pub fn build(&self, outputs: &[Value<'_>]) -> Program {
        let lists = self.0.borrow();
        let hints = lists.hints.iter().map(|(symbol, size)| (symbol.as_str(), (*size).into()));
        let graph = Attribute::object(attributes![
            inputs: &lists.inputs[..],
            nodes: &lists.nodes[..],
            outputs: self.names_of(outputs),
            hints: Attribute::object(hints),
        ]);
        Program::json(graph.json)
    }

    #[track_caller]
    pub(crate) fn node(
        &self,
        name: &str,
        operands: &[Value<'_>],
        mut fields: Vec<(&str, Attribute)>,
    ) -> Value<'_> {
        fields.extend(attributes![name: name, inputs: self.names_of(operands)]);
        self.0.borrow_mut().nodes.push(Attribute::object(fields));
        self.named(name)
    }

    fn named(&self, name: &str) -> Value<'_> {
        let names = &mut self.0.borrow_mut().names;
        names.push(name.into());
        Value { graph: self, number: names.len() - 1 }
    }

    #[track_caller]
    fn names_of(&self, values: &[Value<'_>]) -> Attribute {
        let is_ours = |value: &Value<'_>| std::ptr::eq(value.graph, self);
        assert!(values.iter().all(is_ours), "the value belongs to another graph");
        Attribute::list(values.iter().map(|value| self.0.borrow().names[value.number].clone()))
    }
}

/// Each method is the op of the same name. Its operands follow `self`, and then come its attributes.
macro_rules! ops {
    ($($op:ident($($operand:ident),* $(; $($key:ident: $type:ty),*)?))*) => {$(
        #[doc = concat!("The op `", stringify!($op), "`.")]
        #[track_caller]
        pub fn $op(self $(, $operand: Self)* $($(, $key: $type)*)?) -> Self {
            self.op(stringify!($op), &[$($operand),*], &attributes![$($($key: $key),*)?])
        }
    )*};
}

impl Value<'_> {
    /// Any op, by its name in the graph format, on `self` and then `others`.
    #[track_caller]
    pub fn op(self, op: &str, others: &[Self], attributes: &[(&str, Attribute)]) -> Self {
        self.graph.op(op, &[&[self], others].concat(), attributes)
    }

    /// The op `where`: `a` where this mask is true, else `b`.
    #[track_caller]
    pub fn select(self, a: Self, b: Self) -> Self {
        self.op("where", &[a, b], &[])
    }

    /// The softmax along the last axis.
    #[track_caller]
    pub fn softmax_last_dim(self) -> Self {
        self.op("fused", &[], &attributes![kind: "softmax_last_dim"])
    }

    ops! {
        abs() sqr() sqrt() rsqrt() recip() exp() expm1() log() log1p() sin() cos() tanh() erf()
        sigmoid() silu() gelu() gelu_tanh() relu() sign() floor() ceil() trunc() round() real() imag()
        pow_i(; exponent: i32) clamp(; min: f64, max: f64) cast(; dtype: DType)
        pow(b) maximum(b) minimum(b) atan2(b) complex(b) equal(b) ne(b) lt(b) le(b) gt(b) ge(b)
        masked_fill(mask; value: f64) mat_mul(b) grouped_mat_mul(b, offsets)
        scaled_mat_mul(b, scales, b_scales)
        sum_all() max_all() min_all() mean_all() log_softmax_last_dim() cum_sum(; axis: i64)
        sum_dim(; axis: i64, keepdim: bool) max_dim(; axis: i64, keepdim: bool)
        mean_dim(; axis: i64, keepdim: bool) argmax(; axis: i64, keepdim: bool)
        transpose() permute(; perm: &[i64]) reshape(; shape: &[Extent]) broadcast_to(; shape: &[Extent])
        unsqueeze(; axis: i64) squeeze(; axis: i64) flip(; axis: i64)
        slice(; axis: i64, start: Extent, length: Extent)
        index_select(index; axis: i64) gather(index; axis: i64)
        index_add(index, src; axis: i64) scatter_add(index, src; axis: i64)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:literal)*) => {$(
        impl $trait for Value<'_> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: Self) -> Self {
                self.op($op, &[other], &[])
            }
        }
    )*};
}

operators! {
    Add add "add" Sub sub "sub" Mul mul "mul" Div div "div"
    BitAnd bitand "bit_and" BitOr bitor "bit_or" BitXor bitxor "bit_xor"
}

macro_rules! with_numbers {
    ($($trait:ident $method:ident $op:literal)*) => {$(
        impl $trait<f64> for Value<'_> {
            type Output = Self;

            #[track_caller]
            fn $method(self, number: f64) -> Self {
                self.op($op, &[], &attributes![value: number])
            }
        }

        impl<'g> $trait<Value<'g>> for f64 {
            type Output = Value<'g>;

            #[track_caller]
            fn $method(self, value: Value<'g>) -> Value<'g> {
                value.$method(self)
            }
        }
    )*};
}

with_numbers!(Add add "add_scalar" Mul mul "mul_scalar");

impl Sub<f64> for Value<'_> {
    type Output = Self;

    #[track_caller]
    fn sub(self, number: f64) -> Self {
        self + -number
    }
}

impl Neg for Value<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.op("neg", &[], &[])
    }
}
