use kiln::event::{EventKernel, Output, Reduce};
use kiln::{DType, Extent, Graph, LaunchOptions, Tensor, TensorMut, TensorType, attributes, shape};

use crate::support::{assert_invalid, load, local, run};

#[test]
fn extents_and_attributes_reach_the_compiler() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, &shape!["n"]);
    g.hint("n", 4);
    let half = Extent::from("n") / 2;
    let back = x.slice(0, half.clone(), Extent::from("n") - half);
    let padded = back.op(
        "pad",
        &[],
        &attributes![pads: [shape![0, Extent::scalar(1)]], value: f64::NEG_INFINITY],
    );
    let y = (2.0 * padded - 1.0) * g.scalar(0, DType::F32);
    let x = Tensor::new(&[1f32, 2.0, 3.0], &[3]).unwrap();
    assert_eq!(
        run(&load(&g.build(&[y])), &[x], &[10.0, 1.0]).unwrap(),
        [30.0, 50.0, f32::NEG_INFINITY]
    );
}

/// The compiler checks nodes that no output uses, too.
#[test]
fn every_method_is_an_op() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, &shape![2, 2]);
    let (row, mask) = (g.iota(2, DType::I64), x.lt(x));
    let index = row.broadcast_to(&shape![2, 2]);
    x.abs().sqr().sqrt().rsqrt().recip().exp().expm1().log().log1p().sin().cos().tanh().erf();
    x.sigmoid().silu().gelu().gelu_tanh().relu().sign().floor().ceil().trunc().round();
    x.pow_i(2)
        .clamp(0.0, 1.0)
        .pow(x)
        .maximum(x)
        .minimum(x)
        .atan2(x)
        .complex(x)
        .real()
        .complex(x)
        .imag();
    (x.equal(x) & x.ne(x) | x.le(x) ^ x.gt(x) & x.ge(x)).select(x, -x).cast(DType::F16);
    x.masked_fill(mask, f64::NAN).mat_mul(x).softmax_last_dim().log_softmax_last_dim().cum_sum(0);
    x.sum_all().max_all().min_all().mean_all();
    x.sum_dim(0, true).max_dim(0, true).mean_dim(0, true).argmax(0, false);
    x.transpose().permute(&[1, 0]).reshape(&shape![-1]).unsqueeze(0).squeeze(0).flip(0);
    x.index_select(row, 0).gather(index, 0).index_add(row, x, 0).scatter_add(index, x, 0);
    let y = g.concat(&[x + x.sqr() - x, x / g.constant(2.0, DType::F32)], 1);
    let x = Tensor::new(&[1f32, 2.0, 3.0, 4.0], &[2, 2]).unwrap();
    assert_eq!(
        run(&load(&g.build(&[y])), &[x], &[]).unwrap(),
        [1.0, 4.0, 0.5, 1.0, 9.0, 16.0, 1.5, 2.0]
    );
}

#[test]
fn every_dtype_is_the_librarys() {
    let g = Graph::new();
    let input = |&dtype: &DType| g.input(dtype.name(), dtype, &shape![2]).flip(0);
    let kernel = load(&g.build(&DType::ALL.iter().map(input).collect::<Vec<_>>()));
    let bytes = [0; 32];
    let view =
        |&dtype: &DType| Tensor::from_bytes(&bytes[..2 * dtype.size()], dtype, &[2]).unwrap();
    let sizes =
        kernel.sizes(&DType::ALL.iter().map(view).collect::<Vec<_>>(), &LaunchOptions::new());
    let wanted =
        |dtype: &DType| TensorType { dtype: dtype.name().parse().unwrap(), shape: vec![2] };
    assert_eq!(sizes.unwrap().outputs, DType::ALL.iter().map(wanted).collect::<Vec<_>>());
}

#[test]
fn a_mistake_is_named_by_its_line() {
    let g = Graph::new();
    let (x, y) = (g.input("x", DType::F32, &shape![2]), g.input("y", DType::F32, &shape![3]));
    let (sum, line) = (x + y, line!());
    assert_invalid(local().compile(&g.build(&[sum])), &format!("'v2_line{line}' (add)"));
    let g = Graph::new();
    assert_invalid(local().compile(&g.build(&[g.input("a\"\n", DType::F32, &[])])), "name");
}

#[test]
#[should_panic = "another graph"]
fn graphs_do_not_mix() {
    let (g, other) = (Graph::new(), Graph::new());
    g.build(&[other.iota(2, DType::I64)]);
}

#[test]
fn an_event_kernel_gives_a_likelihood_and_its_gradient() {
    let mut e = EventKernel::new(DType::F64);
    let (amplitudes, weights) = (e.column(DType::C128, &[]), e.column(DType::F64, &[]));
    let amplitude = e.push("cached", &attributes![slot: amplitudes]);
    let shift = e.push("parameter", &attributes![index: 0]);
    let sum = e.push("add", &attributes![terms: [amplitude, shift]]);
    let intensity = e.push("unary", &attributes![fn: "norm_sqr", input: sum]);
    for gradient in [None, Some(vec![0])] {
        e.output(intensity, Output { reduce: Some(Reduce::Nll), weights: Some(weights), gradient });
    }

    let inputs = [
        Tensor::new(&[[2f64, 4.0], [0.0, 1.0]], &[2]).unwrap(),
        Tensor::new(&[1f64, 3.0], &[2]).unwrap(),
    ];
    let (mut nll, mut slope) = ([0f64], [0f64]);
    let mut outputs =
        [TensorMut::new(&mut nll, &[]).unwrap(), TensorMut::new(&mut slope, &[1]).unwrap()];
    load(&e.build())
        .launch(&inputs, &mut outputs, &LaunchOptions::new().scalars(&[1.0.into()]))
        .unwrap();
    assert!((nll[0] + 25f64.ln() + 3.0 * 2f64.ln()).abs() < 1e-12);
    assert!((slope[0] + 6.0 / 25.0 + 3.0).abs() < 1e-12);
}
