use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::thread;

use kiln::{
    Allocator, DType, Device, Error, Graph, Kernel, LaunchOptions, Tensor, TensorMut, ThreadPool,
    shape,
};

use crate::support::{assert_invalid, load, run};

fn lookup() -> Kernel {
    let g = Graph::new();
    let table = g.input("table", DType::F32, &shape!["n"]);
    load(&g.build(&[table.index_select(g.input("index", DType::I32, &shape!["m"]), 0)]))
}

#[test]
fn a_view_never_leaves_its_slice() {
    let mut data = [0f32; 6];
    assert_invalid(Tensor::new(&data, &[7]), "24 bytes are not a tensor of f32 [7]");
    assert_invalid(Tensor::new(&data, &[(1 << 62) + 6]), "24 bytes");
    assert_invalid(TensorMut::new(&mut data, &[2, 2]), "24 bytes");
    assert_invalid(Tensor::from_bytes(&[0; 3], DType::BF16, &[2]), "3 bytes");
    for strides in [&[6][..], &[-1], &[isize::MAX]] {
        assert_invalid(Tensor::strided(&data, &[2], strides), "leaves the 6 elements");
    }
    assert_invalid(Tensor::strided(&data, &[2, 2], &[1]), "differ in rank");
    assert!(Tensor::strided(&data, &[2, 100], &[5, 0]).is_ok());
    assert!(Tensor::new(&data[..0], &[usize::MAX, 0]).is_ok());
}

#[test]
fn a_bad_launch_is_invalid_and_bad_data_is_a_fault() {
    let kernel = lookup();
    assert_eq!((kernel.input_count(), kernel.output_count(), kernel.scalar_count()), (2, 1, 0));
    let table = Tensor::new(&[5f32, 6.0], &[2]).unwrap();
    let at = |index| Tensor::new(index, &[1]).unwrap();
    assert_eq!(run(&kernel, &[table, at(&[1])], &[]).unwrap(), [6.0]);
    assert!(matches!(run(&kernel, &[table, at(&[2])], &[]), Err(Error::Fault(_))));
    assert_invalid(run(&kernel, &[table], &[]), "takes 2 inputs");
    assert_invalid(run(&kernel, &[table, table], &[]), "takes i32");
    assert_invalid(run(&kernel, &[table, at(&[1])], &[1.0]), "takes 0 scalars");
    assert_invalid(
        kernel.launch(&[table, at(&[1])], &mut [], &LaunchOptions::new()),
        "takes 1 output",
    );
}

#[test]
fn threads_share_a_kernel() {
    let kernel = &lookup();
    thread::scope(|scope| {
        for i in 0..4 {
            scope.spawn(move || {
                let (table, index) = ([0f32, 1.0, 2.0, 3.0], [i]);
                let inputs =
                    [Tensor::new(&table, &[4]).unwrap(), Tensor::new(&index, &[1]).unwrap()];
                assert_eq!(run(kernel, &inputs, &[]).unwrap(), [i as f32]);
            });
        }
    });
}

#[derive(Default)]
struct Framework {
    memory: RefCell<Vec<u8>>,
    releases: Cell<usize>,
    jobs: Cell<usize>,
}

// SAFETY: the test runs one launch at a time, on the host.
unsafe impl Allocator for Framework {
    fn allocate(&self, bytes: usize) -> *mut c_void {
        self.memory.replace(vec![0; bytes]);
        self.memory.borrow_mut().as_mut_ptr().cast()
    }

    unsafe fn release(&self, memory: *mut c_void) {
        assert_eq!(memory.addr(), self.memory.borrow().as_ptr().addr());
        self.releases.set(self.releases.get() + 1);
    }
}

// SAFETY: a scope waits for its threads.
unsafe impl ThreadPool for Framework {
    fn run(&self, count: usize, job: &(dyn Fn(usize) + Sync)) {
        self.jobs.set(self.jobs.get() + count);
        thread::scope(|scope| (0..count).for_each(|i| _ = scope.spawn(move || job(i))));
    }
}

/// Reversing in place needs a temporary copy.
#[test]
fn a_launch_works_in_place_with_the_callers_allocator_and_threads() {
    let g = Graph::new();
    let kernel = load(&g.build(&[g.input("x", DType::I32, &shape!["n"]).flip(0)]));
    let mut data: Vec<i32> = (0..1 << 21).collect();
    let (memory, shape) = (data.as_mut_ptr().cast::<c_void>(), [data.len()]);
    let framework = Framework::default();
    let options = LaunchOptions::new().allocator(&framework).thread_pool(&framework).threads(3);
    // SAFETY: both are views of `data`, which nothing else uses meanwhile.
    let (x, y) = unsafe {
        let x = Tensor::from_raw(memory, Device::Host, DType::I32, &shape, None).unwrap();
        (x, TensorMut::from_raw(memory, Device::Host, DType::I32, &shape))
    };
    kernel.launch(&[x], &mut [y], &options).unwrap();
    assert!(data.into_iter().eq((0..1 << 21).rev()));
    assert_eq!(framework.releases.get(), 1);
    assert!(framework.jobs.get() > 1);
}
