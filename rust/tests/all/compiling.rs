use std::os::unix::net::UnixListener;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use kiln::{Artifact, DType, Error, Example, Graph, Program, Tensor, shape};

use crate::recipes;
use crate::support::{Folder, assert_invalid, load, local, prefix, run};

fn negation() -> Program {
    let g = Graph::new();
    g.build(&[-g.input("x", DType::F32, &shape!["n"])])
}

#[test]
fn a_cost_counts_launches_bytes_and_flops() {
    let cost_of = |program| local().compile(&program).unwrap().cost();
    let small = cost_of(recipes::rms_norm(&[8, 256]).program()).unwrap();
    assert_eq!((small.launches, small.bytes, small.flops), (1, 2 * 8 * 256 * 4, 0));
    let large = cost_of(recipes::rms_norm(&[512, 256]).program()).unwrap();
    assert!(small.time.unwrap() < large.time.unwrap());
    assert_eq!(cost_of(recipes::fused_linear().program()).unwrap().flops, 2 * 7 * 12 * 20);

    assert_invalid(cost_of(negation()), "symbols");
    assert_eq!(
        cost_of(negation().specialized([Example::new(DType::F32, &[10])])).unwrap().bytes,
        80
    );
}

#[test]
fn a_deadline_ends_the_wait() {
    let folder = Folder::new("deadline");
    let socket = folder.0.join("socket");
    let _silent = UnixListener::bind(&socket).unwrap();
    let compiler = local().server(format!("unix:{}", socket.display())).cache(false);
    for timeout in [Duration::ZERO, Duration::from_millis(50)] {
        let result = compiler.clone().timeout(timeout).compile(&negation());
        assert!(matches!(result, Err(Error::DeadlineExceeded(_))), "{result:?}");
    }
    assert!(local().timeout(Duration::MAX).compile(&negation()).is_ok());
}

#[test]
fn a_bad_program_fails_alone() {
    let outcomes = local().compile_batch(&[Program::json("{"), negation(), Program::protobuf([])]);
    let [json, good, protobuf] = outcomes.try_into().unwrap();
    assert_invalid(json, "JSON");
    assert!(good.is_ok());
    assert_invalid(protobuf, "the program is empty");
    assert_invalid(
        local().compile(&Program::region(*b"KGRM", [Example::new(DType::F32, &[])])),
        "version",
    );
    assert_invalid(kiln::Compiler::new("tpu").compile(&negation()), "unknown target");
}

#[test]
fn strides_are_compiled_in() {
    let example = Example { strides: Some(vec![2]), ..Example::new(DType::F32, &[2]) };
    let kernel = load(&negation().strided_like([example]));
    let data = [1f32, 2.0, 3.0, 4.0, 5.0];
    let every_other = Tensor::strided(&data, &[3], &[2]).unwrap();
    assert_eq!(run(&kernel, &[every_other], &[]).unwrap(), [-1.0, -3.0, -5.0]);
    assert_invalid(run(&kernel, &[Tensor::new(&data, &[5]).unwrap()], &[]), "strides [2]");
}

#[test]
fn the_commands_artifact_is_the_crates() {
    let folder = Folder::new("command");
    fs::write(folder.0.join("graph.json"), negation().as_bytes()).unwrap();
    let mut command = Command::new(prefix().join("bin/kiln"));
    command.args(["compile", "graph.json", "--output", "artifact"]).current_dir(&folder.0);
    assert!(command.output().unwrap().status.success());
    // SAFETY: the compiler has just written it.
    let artifact = unsafe { Artifact::from_bytes(fs::read(folder.0.join("artifact")).unwrap()) };
    assert_eq!(artifact.as_bytes(), local().compile(&negation()).unwrap().as_bytes());
    let x = Tensor::new(&[2f32], &[1]).unwrap();
    assert_eq!(run(&artifact.load().unwrap(), &[x], &[]).unwrap(), [-2.0]);
}

/// A process opens the library once, so each case runs another test in a new one.
#[test]
fn the_library_is_found_by_its_program_or_is_unavailable() {
    let rerun = |variable, value| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.arg("strides_are_compiled_in").env_remove("KILN_LIBRARY").env(variable, value);
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    assert!(rerun("PATH", prefix().join("bin")).contains("1 passed"));
    assert!(rerun("KILN_LIBRARY", "/no/such.so".into()).contains("Unavailable(\"/no/such.so"));
    assert!(rerun("KILN_LIBRARY", "libm.so.6".into()).contains("Incompatible("));
}
