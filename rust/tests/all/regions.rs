use kiln::fuel::{Dim, Input, Node, Shape};
use kiln::{Compiler, DType, Program, Result, Tensor, shape};

use crate::recipes::{self, Recipe, X, apply, baked, on_last, op, open, relative, shaped, with};
use crate::support::{Server, assert_close, assert_invalid, load, local, run};

fn run_every_recipe(compiler: &Compiler) {
    let recipes = recipes::all();
    let programs: Vec<_> = recipes.iter().map(Recipe::program).collect();
    for (recipe, artifact) in recipes.iter().zip(compiler.compile_batch(&programs)) {
        let artifact = artifact.unwrap_or_else(|error| panic!("{}: {error}", recipe.name));
        let provenance = artifact.provenance().unwrap();
        assert_eq!((provenance.origin.as_str(), provenance.fallbacks), ("compiled", 0));
        recipe.check(&artifact.load().unwrap());
    }
}

#[test]
fn the_recipes_run_with_no_server() {
    run_every_recipe(&local().cache(false));
}

#[test]
fn the_recipes_run_from_a_server() {
    let server = Server::start("recipes");
    run_every_recipe(&local().server(&server.address).cache(false));
}

#[test]
fn the_recipes_compile_for_a_gpu_that_is_not_here() {
    let programs: Vec<_> = recipes::all().iter().map(Recipe::program).collect();
    for artifact in Compiler::new("cuda:sm_90").server("").compile_batch(&programs) {
        assert!(artifact.unwrap().cost().unwrap().launches > 0);
    }
}

#[test]
fn relative_attributes_follow_symbols() {
    let table = Input::new(DType::F32, &shape!["steps", "width"]);
    let inputs = [Input::new(DType::F32, &shape![2, 3, "steps", "width"]), table.clone(), table];
    let kernel = load(&recipes::rope(&[2, 3, 1, 2]).region.resolve(&inputs).unwrap());
    for shape in [[2, 3, 1, 2], [2, 3, 7, 36]] {
        recipes::rope(&shape).check(&kernel);
    }
}

fn on_a_pair(region: &Node) -> Result<Program> {
    region.resolve(&[Input::new(DType::F32, &[2])])
}

#[test]
fn leaves_take_the_first_inputs_type_and_each_gelu_is_its_own() {
    let half = op("Const", &[&u64::from(0.5f32.to_bits()).to_le_bytes()], []);
    let count = op("ReducedCount", &[&[0; 8]], []);
    let ramp = with(shaped("Iota", &[], []), |side| side.shape = Some(Shape::SameAs(0)));
    let tail = [&0u32.to_le_bytes()[..], &1u64.to_le_bytes(), &1u64.to_le_bytes()];
    for (region, wanted) in [
        (apply("Mul", [apply("Add", [X, half]), count]), &[3.0, 5.0][..]),
        (apply("Sub", [X, ramp]), &[1.0, 1.0]),
        (on_last(op("Slice", &tail, [X])), &[2.0]),
        (apply("GeluErf", [X]), &[0.841_344_7, 1.954_499_7]),
        (apply("GeluTanh", [X]), &[0.841_192, 1.954_597_7]),
    ] {
        let kernel = load(&on_a_pair(&region).unwrap());
        let result = run(&kernel, &[Tensor::new(&[1f32, 2.0], &[2]).unwrap()], &[]).unwrap();
        assert_close(&format!("{region:?}"), &result, wanted);
    }
}

#[test]
fn a_bad_region_names_its_op_and_the_cause() {
    let dims = |dim| relative("Reshape", Shape::Dims(vec![dim]), X);
    let both = with(baked("MulScalar", 2.0, X), |side| side.scalar = Some(Dim::Const(2)));
    for (region, cause) in [
        (apply("Neg", [apply("Gelu", [X])]), "node 'op1' (Gelu): Fuel's versions disagree"),
        (apply("Neg", [Node::Bind(1)]), "reads input 1, but has 1"),
        (on_last(apply("Neg", [X])), "'axis_last' is not a side field of Neg"),
        (on_last(op("Flip", &[&1i64.to_le_bytes()], [X])), "gives its axis"),
        (both, "gives its value"),
        (dims(Dim::Const(-1)), "an extent comes to -1"),
        (dims(Dim::Extent { operand: 0, axis: 1 }), "rank 1, and so no axis 1"),
        (apply("Slice", [X]), "not an axis, a start and a length"),
        (dims(Dim::Div(Dim::Const(2).into(), Dim::Const(0).into())), "node 'op0' (reshape)"),
        (apply("Neg", [apply("Sine", [X])]), "node 'op1': unknown tag 'Sine'"),
        (
            with(open("AddScalar", X), |side| side.shape = Some(Shape::SameAs(0))),
            "not a side field",
        ),
    ] {
        assert_invalid(on_a_pair(&region).and_then(|program| local().compile(&program)), cause);
    }
}
