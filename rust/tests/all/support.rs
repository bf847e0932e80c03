use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, process, thread};

use kiln::{
    Compiler, Device, Error, Kernel, LaunchOptions, Program, Result, Scalar, Tensor, TensorMut,
};

pub fn local() -> Compiler {
    Compiler::new(Device::Host).server("")
}

pub fn load(program: &Program) -> Kernel {
    local().compile(program).unwrap().load().unwrap()
}

/// Launches a kernel that has one output, of f32.
pub fn run(kernel: &Kernel, inputs: &[Tensor<'_>], scalars: &[f64]) -> Result<Vec<f32>> {
    let scalars: Vec<Scalar> = scalars.iter().map(|&x| x.into()).collect();
    let options = LaunchOptions::new().scalars(&scalars);
    let shape = kernel.sizes(inputs, &options)?.outputs.remove(0).shape;
    let mut output = vec![f32::NAN; shape.iter().product()];
    kernel.launch(inputs, &mut [TensorMut::new(&mut output, &shape)?], &options)?;
    Ok(output)
}

/// Repeatable numbers from -1 to 1.
pub fn numbers(seed: u32, count: usize) -> Vec<f32> {
    (0..count)
        .map(|i| (i as f64 * 12.9898 + f64::from(seed) * 78.233).powi(2).sin() as f32)
        .collect()
}

#[track_caller]
pub fn assert_close(name: &str, got: &[f32], wanted: &[f64]) {
    assert_eq!(got.len(), wanted.len(), "{name}");
    for (i, (&got, wanted)) in got.iter().zip(wanted).enumerate() {
        let error = (f64::from(got) - wanted).abs();
        assert!(error <= 1e-5 * (0.1 + wanted.abs()), "{name}[{i}] is {got}, not {wanted}");
    }
}

#[track_caller]
pub fn assert_invalid<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    match result {
        Err(Error::Invalid(message)) => assert!(message.contains(cause), "{message}"),
        other => panic!("{other:?} is not invalid"),
    }
}

/// A folder that is removed with its value. Its path is short enough for a socket's.
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn new(name: &str) -> Self {
        let path = env::temp_dir().join(format!("kiln-{}-{name}", process::id()));
        fs::create_dir(&path).unwrap();
        Self(path)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}

/// The prefix that `KILN_LIBRARY` is in.
pub fn prefix() -> PathBuf {
    let library = env::var_os("KILN_LIBRARY").expect("run cargo in rust/, or set KILN_LIBRARY");
    Path::new(&library).parent().unwrap().join("..")
}

pub struct Server {
    pub address: String,
    child: Child,
    _folder: Folder,
}

impl Server {
    pub fn start(name: &str) -> Self {
        let folder = Folder::new(name);
        let socket = folder.0.join("socket");
        let address = format!("unix:{}", socket.display());
        let mut child = Command::new(prefix().join("bin/kiln"))
            .args(["serve", "--listen", &address])
            .env("KILN_CACHE_DIR", folder.0.join("cache"))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while UnixStream::connect(&socket).is_err() {
            assert_eq!(child.try_wait().unwrap(), None, "the server has ended");
            thread::sleep(Duration::from_millis(10));
        }
        Self { address, child, _folder: folder }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
