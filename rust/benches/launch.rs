//! Prints the microseconds that `Kernel::launch` takes to double a host vector of that many floats.
//! `bench/launch.c` is its twin.

use std::hint::black_box;
use std::time::{Duration, Instant};

use kiln::{Compiler, DType, Device, Graph, LaunchOptions, Tensor, TensorMut, shape};

fn main() -> kiln::Result<()> {
    let count: usize = std::env::args().find_map(|word| word.parse().ok()).unwrap_or(100);
    let g = Graph::new();
    let program = g.build(&[g.input("x", DType::F32, &shape!["n"]) * 2.0]);
    let kernel = Compiler::new(Device::Host).compile(&program)?.load()?;

    let padded = count.next_multiple_of(16);
    let mut memory = vec![1f32; 2 * padded + 16];
    let start = memory.as_ptr().align_offset(64);
    let (x, y) = memory[start..].split_at_mut(padded);
    let (x, y, shape) = (&x[..count], &mut y[..count], [count]);

    let calls = 1 + 50_000_000 / (count + 1000);
    let mut best = Duration::MAX;
    for _ in 0..25 {
        let start = Instant::now();
        for _ in 0..calls {
            // Hidden, so that each call checks its slices against the shape.
            let shape = black_box(&shape);
            let (x, y) = (Tensor::new(x, shape)?, TensorMut::new(y, shape)?);
            kernel.launch(&[x], &mut [y], &LaunchOptions::new())?;
        }
        best = best.min(start.elapsed());
    }
    println!("{}", best.as_secs_f64() * 1e6 / calls as f64);
    Ok(())
}
