//! Everyday functions as Fuel spells them, each with inputs and a result worked out in plain loops.

use kiln::fuel::{Dim, Input, LAST, Node, Op, Scan, Shape, SideFields};
use kiln::{DType, Kernel, Program, Tensor};

use crate::support::{assert_close, numbers, run};

/// An op whose blob holds these fields.
pub fn op<const N: usize>(tag: &str, fields: &[&[u8]], operands: [Node; N]) -> Node {
    let body = fields.concat();
    let blob = [&(body.len() as u32).to_le_bytes(), &body[..]].concat();
    Node::Op(Box::new(Op {
        tag: tag.into(),
        blob,
        side: SideFields::default(),
        operands: operands.into(),
    }))
}

pub fn with(mut node: Node, set: impl FnOnce(&mut SideFields)) -> Node {
    let Node::Op(op) = &mut node else { unreachable!() };
    set(&mut op.side);
    node
}

fn list<const BYTES: usize>(entries: impl ExactSizeIterator<Item = [u8; BYTES]>) -> Vec<u8> {
    (entries.len() as u32).to_le_bytes().into_iter().chain(entries.flatten()).collect()
}

// How Fuel encodes what is not set.
pub const NO_ENTRIES: &[u8] = &[0; 4];
const NO_AXIS: &[u8] = &[0; 8];

pub const X: Node = Node::Bind(0);
const WIDTH: Dim = Dim::Extent { operand: 0, axis: LAST };

pub fn apply<const N: usize>(tag: &str, operands: [Node; N]) -> Node {
    op(tag, &[], operands)
}

pub fn open(tag: &str, x: Node) -> Node {
    op(tag, &[NO_ENTRIES], [x])
}

pub fn baked(tag: &str, value: f64, x: Node) -> Node {
    op(tag, &[&list([value.to_le_bytes()].into_iter())], [x])
}

pub fn shaped<const N: usize>(tag: &str, shape: &[usize], operands: [Node; N]) -> Node {
    op(tag, &[&list(shape.iter().map(|extent| extent.to_le_bytes()))], operands)
}

pub fn relative(tag: &str, shape: Shape, x: Node) -> Node {
    with(op(tag, &[NO_ENTRIES], [x]), |side| side.shape = Some(shape))
}

pub fn on_last(node: Node) -> Node {
    with(node, |side| side.axis_last = true)
}

fn like_x(x: Node) -> Node {
    relative("BroadcastTo", Shape::SameAs(0), x)
}

/// A fold that keeps its axis.
fn fold(tag: &str, x: Node) -> Node {
    on_last(op("Unsqueeze", &[NO_ENTRIES], [on_last(op(tag, &[NO_AXIS, &[0]], [x]))]))
}

fn permuted(order: &[u32], x: Node) -> Node {
    op("Permute", &[&list(order.iter().map(|axis| axis.to_le_bytes()))], [x])
}

fn normalized(x: Node) -> Node {
    let mean_square = fold("MeanDim", apply("Sqr", [x.clone()]));
    apply("Div", [x, like_x(apply("Sqrt", [open("AddScalar", mean_square)]))])
}

pub enum Data {
    F32(Vec<f32>),
    U32(Vec<u32>),
}

pub struct Operand {
    pub shape: Vec<usize>,
    pub data: Data,
}

impl Operand {
    fn random(seed: u32, shape: &[usize]) -> Self {
        Self { shape: shape.into(), data: Data::F32(numbers(seed, shape.iter().product())) }
    }

    pub fn dtype(&self) -> DType {
        match self.data {
            Data::F32(_) => DType::F32,
            Data::U32(_) => DType::U32,
        }
    }

    fn values(&self) -> Vec<f64> {
        match &self.data {
            Data::F32(data) => data.iter().map(|&x| x.into()).collect(),
            Data::U32(data) => data.iter().map(|&x| x.into()).collect(),
        }
    }

    fn view(&self) -> Tensor<'_> {
        match &self.data {
            Data::F32(data) => Tensor::new(data, &self.shape).unwrap(),
            Data::U32(data) => Tensor::new(data, &self.shape).unwrap(),
        }
    }
}

pub struct Recipe {
    pub name: &'static str,
    pub region: Node,
    pub inputs: Vec<Operand>,
    pub scalars: Vec<f64>,
    pub result: Vec<f64>,
}

impl Recipe {
    pub fn program(&self) -> Program {
        let inputs: Vec<_> = self.inputs.iter().map(|x| Input::new(x.dtype(), &x.shape)).collect();
        self.region.resolve(&inputs).unwrap()
    }

    pub fn check(&self, kernel: &Kernel) {
        let inputs: Vec<_> = self.inputs.iter().map(Operand::view).collect();
        assert_close(self.name, &run(kernel, &inputs, &self.scalars).unwrap(), &self.result);
    }

    /// Of tensors of one shape, with `formula` giving a row of the result from a row of each.
    fn by_rows<const N: usize>(
        name: &'static str,
        region: Node,
        shape: &[usize],
        scalars: &[f64],
        formula: impl Fn([&[f64]; N]) -> Vec<f64>,
    ) -> Self {
        let inputs: [_; N] = std::array::from_fn(|i| Operand::random(i as u32, shape));
        let (values, width) = (inputs.each_ref().map(Operand::values), shape[shape.len() - 1]);
        let row = |start| formula(values.each_ref().map(|x| &x[start..][..width]));
        let result = (0..values[0].len()).step_by(width).flat_map(row).collect();
        Self { name, region, inputs: inputs.into(), scalars: scalars.into(), result }
    }
}

const SHAPE: &[usize] = &[2, 5, 70];
const EPSILON: f64 = 0.25;

pub fn all() -> Vec<Recipe> {
    vec![
        rms_norm(SHAPE),
        softmax(),
        softmax_backward(),
        layer_norm(),
        rope(&[2, 3, 5, 16]),
        fused_linear(),
        paged_attention(),
        affine(),
        centered_times_width(),
        decay_scan(),
    ]
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn over_root_mean_square(x: &[f64]) -> Vec<f64> {
    let root = (dot(x, x) / x.len() as f64 + EPSILON).sqrt();
    x.iter().map(|x| x / root).collect()
}

fn centered(x: &[f64]) -> Vec<f64> {
    let mean = x.iter().sum::<f64>() / x.len() as f64;
    x.iter().map(|x| x - mean).collect()
}

fn weights(scores: &[f64]) -> Vec<f64> {
    let total: f64 = scores.iter().map(|x| x.exp()).sum();
    scores.iter().map(|x| x.exp() / total).collect()
}

pub fn rms_norm(shape: &[usize]) -> Recipe {
    Recipe::by_rows("RMS norm", normalized(X), shape, &[EPSILON], |[x]| over_root_mean_square(x))
}

fn layer_norm() -> Recipe {
    let region = normalized(apply("Sub", [X, like_x(fold("MeanDim", X))]));
    Recipe::by_rows("layer norm", region, SHAPE, &[EPSILON], |[x]| {
        over_root_mean_square(&centered(x))
    })
}

fn softmax() -> Recipe {
    let powers = apply("Exp", [apply("Sub", [X, like_x(fold("MaxDim", X))])]);
    let region = apply("Div", [powers.clone(), like_x(fold("SumDim", powers))]);
    Recipe::by_rows("softmax", region, SHAPE, &[], |[x]| weights(x))
}

fn softmax_backward() -> Recipe {
    let inner = like_x(fold("SumDim", apply("Mul", [Node::Bind(1), X])));
    let region = apply("Mul", [X, apply("Sub", [Node::Bind(1), inner])]);
    Recipe::by_rows("softmax backward", region, &[3, 9], &[], |[y, g]| {
        y.iter().zip(g).map(|(each_y, each_g)| each_y * (each_g - dot(g, y))).collect()
    })
}

/// The outer op has the first slot.
fn affine() -> Recipe {
    let region = open("AddScalar", open("MulScalar", X));
    Recipe::by_rows("affine", region, SHAPE, &[3.0, 0.5], |[x]| {
        x.iter().map(|x| 0.5 * x + 3.0).collect()
    })
}

/// As in the norms' backward passes: a scalar from a shape, which takes no slot, and a repeated
/// subtree, which takes one each time.
fn centered_times_width() -> Recipe {
    let scaled = || open("MulScalar", X);
    let times_width = with(open("MulScalar", scaled()), |side| side.scalar = Some(WIDTH));
    let region = apply("Sub", [times_width, like_x(fold("SumDim", scaled()))]);
    Recipe::by_rows("centered times width", region, &[3, 4], &[2.0, 1.0], |[x]| {
        x.iter().zip(centered(x)).map(|(x, centered)| 4.0 * (x + centered)).collect()
    })
}

pub fn rope(shape: &[usize; 4]) -> Recipe {
    let half = Dim::Div(WIDTH.into(), Dim::Const(2).into());
    let slice = |start, length| {
        with(on_last(op("Slice", &[&[0; 20]], [X])), |side| {
            (side.start, side.length) = (Some(start), Some(length))
        })
    };
    let back = slice(half.clone(), Dim::Sub(WIDTH.into(), half.clone().into()));
    let turned =
        on_last(op("Concat", &[NO_AXIS], [apply("Neg", [back]), slice(Dim::Const(0), half)]));
    let times = |x, table| apply("Mul", [x, like_x(Node::Bind(table))]);
    let region = apply("Add", [times(X, 1), times(turned, 2)]);

    let inputs = [
        Operand::random(0, shape),
        Operand::random(1, &shape[2..]),
        Operand::random(2, &shape[2..]),
    ];
    let ([x, cos, sin], half) = (inputs.each_ref().map(Operand::values), shape[3] / 2);
    let element = |i: usize| {
        let turned = if i % shape[3] < half { -x[i + half] } else { x[i - half] };
        x[i] * cos[i % cos.len()] + turned * sin[i % sin.len()]
    };
    let result = (0..x.len()).map(element).collect();
    Recipe { name: "RoPE", region, inputs: inputs.into(), scalars: vec![], result }
}

pub fn fused_linear() -> Recipe {
    let (m, k, n) = (7, 12, 20);
    let shape =
        Shape::WithDim { operand: 0, axis: LAST, dim: Dim::Extent { operand: 1, axis: LAST } };
    let bias = relative("BroadcastTo", shape, Node::Bind(2));
    let region = apply("Add", [apply("MatMul", [X, Node::Bind(1)]), bias]);

    let inputs =
        [Operand::random(0, &[m, k]), Operand::random(1, &[k, n]), Operand::random(2, &[n])];
    let [a, b, bias] = inputs.each_ref().map(Operand::values);
    let element =
        |i: usize| bias[i % n] + (0..k).map(|j| a[i / n * k + j] * b[j * n + i % n]).sum::<f64>();
    let result = (0..m * n).map(element).collect();
    Recipe { name: "fused linear", region, inputs: inputs.into(), scalars: vec![], result }
}

/// One query for each of four heads, which share two heads of keys and values.
fn paged_attention() -> Recipe {
    let (batch, heads, kv_heads, width, pages, page) = (2, 4, 2, 16, 3, 4);
    let (keys, group, scale) = (pages * page, heads / kv_heads, 0.25);
    let (table, lengths) = (vec![5, 0, 3, 1, 6, 2], vec![7, 12]);

    let gathered = |cache| {
        let table = shaped("Reshape", &[batch * pages], [Node::Bind(3)]);
        let pages = op("IndexSelect", &[&0i64.to_le_bytes()], [Node::Bind(cache), table]);
        let x =
            permuted(&[0, 2, 1, 3], shaped("Reshape", &[batch, keys, kv_heads, width], [pages]));
        let x = shaped("Reshape", &[batch, kv_heads, 1, keys, width], [x]);
        let x = shaped("BroadcastTo", &[batch, kv_heads, group, keys, width], [x]);
        shaped("Reshape", &[batch, heads, keys, width], [x])
    };
    let like_scores =
        |shape, x| shaped("BroadcastTo", &[batch, heads, 1, keys], [shaped("Reshape", shape, [x])]);
    let scores =
        baked("MulScalar", scale, apply("MatMul", [X, permuted(&[0, 1, 3, 2], gathered(1))]));
    let (along_keys, along_batch) = ([1, 1, 1, keys], [batch, 1, 1, 1]);
    let position = like_scores(&along_keys, shaped("Iota", &[keys], []));
    let length =
        like_scores(&along_batch, op("Cast", &[&3u32.to_le_bytes(), b"f32"], [Node::Bind(4)]));
    let fill = list([f64::NEG_INFINITY.to_le_bytes()].into_iter());
    let masked = op("MaskedFill", &[&fill, NO_ENTRIES], [scores, apply("Ge", [position, length])]);
    let shares = with(apply("Fused", [masked]), |side| side.fused = Some("SoftmaxLastDim".into()));
    let region = apply("MatMul", [shares, gathered(2)]);

    let cache = [7, page, kv_heads, width];
    let floats = [
        Operand::random(0, &[batch, heads, 1, width]),
        Operand::random(1, &cache),
        Operand::random(2, &cache),
    ];
    let [q, k, v] = floats.each_ref().map(Operand::values);
    let mut result = Vec::new();
    for (row, query) in q.chunks(width).enumerate() {
        let (b, head) = (row / heads, row % heads / group);
        let start = |t: usize| {
            ((table[b * pages + t / page] as usize * page + t % page) * kv_heads + head) * width
        };
        let starts: Vec<_> = (0..lengths[b] as usize).map(start).collect();
        let scores: Vec<_> = starts.iter().map(|&at| scale * dot(query, &k[at..])).collect();
        let column = |i| starts.iter().map(|at| v[at + i]).collect::<Vec<_>>();
        result.extend((0..width).map(|i| dot(&weights(&scores), &column(i))));
    }
    let mut inputs = Vec::from(floats);
    inputs.push(Operand { shape: vec![batch, pages], data: Data::U32(table) });
    inputs.push(Operand { shape: vec![batch], data: Data::U32(lengths) });
    Recipe { name: "paged attention", region, inputs, scalars: vec![], result }
}

/// As in the selective scan: placeholders whose shapes are relative, and a view of the result.
fn decay_scan() -> Recipe {
    let (steps, width) = (6, 5);
    let hole = |role| {
        with(op("ScanPlaceholder", &[&[role], &[0; 4]], []), |side| {
            side.shape = Some(Shape::Dims(vec![WIDTH]))
        })
    };
    let next = apply("Add", [baked("MulScalar", 0.5, hole(0)), hole(1)]);
    let scan = with(apply("Scan", [Node::Bind(1), X, next.clone(), next]), |side| {
        side.scan =
            Some(Scan { n_xs: 1, bound: steps as u32, emit_final: false, early_exit: false });
    });
    let region = with(apply("View", [scan]), |side| side.slot = Some(0));

    let inputs = [Operand::random(0, &[steps, width]), Operand::random(1, &[width])];
    let [mut result, first] = inputs.each_ref().map(Operand::values);
    for i in 0..result.len() {
        result[i] += 0.5 * if i < width { first[i] } else { result[i - width] };
    }
    Recipe { name: "decay scan", region, inputs: inputs.into(), scalars: vec![], result }
}
