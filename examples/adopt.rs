//! Drives a context, PD, MR, CQ and QP that plain C has made, and leaves them for C to destroy.
//!
//! An application would link its C. This loads it, so that building needs no C compiler:
//!
//! ```sh
//! cc -shared -fPIC -o target/adopt.so examples/adopt.c -libverbs
//! mlx5-direct emulate -- cargo run --example adopt target/adopt.so
//! ```

#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::{MaybeUninit, transmute};
use std::ptr::NonNull;
use std::time::Duration;

use mlx5_direct::Device;

/// `struct application` of `adopt.c`.
#[repr(C)]
struct Application {
    context: NonNull<c_void>,
    pd: NonNull<c_void>,
    mr: NonNull<c_void>,
    cq: NonNull<c_void>,
    qp: NonNull<c_void>,
    memory: *const c_char,
}

/// Copies the start of C's memory to offset 64, by RDMA, and adds to it.
///
/// # Safety
/// The objects must be alive, and the queues unused.
unsafe fn drive(app: &Application) -> Result<(), Box<dyn Error>> {
    // SAFETY: the objects outlive these handles, and meanwhile C leaves the queues alone.
    let (region, mut cq, mut qp) = unsafe {
        let device = Device::options().adopt(app.context)?;
        let pd = device.adopt_protection_domain(app.pd)?;
        let region = pd.adopt_region(app.mr, app.memory as u64)?;
        let cq = device.cq_builder().adopt(app.cq)?;
        let qp = pd.rc(&cq).adopt(app.qp)?;
        (region, cq, qp)
    };

    // From here on it is the safe API. C could as well have connected the QP itself.
    qp.connect(&qp.address())?;
    qp.write(region.remote().at(64)).gather(&[region.slice(..9)?])?;
    qp.write(region.remote().at(73)).inline(b", posted in Rust")?;
    Ok(qp.drain(&mut cq, Duration::from_secs(10), drop)?)
}

fn run(library: &str) -> Result<String, Box<dyn Error>> {
    let (open, close) = (load(library, c"application_open")?, load(library, c"application_close")?);
    let mut app = MaybeUninit::uninit();
    // SAFETY: a successful open fills `app` with live objects and unused queues. Its memory ends
    // in zeros, and `drive` has stopped the QP when it returns.
    unsafe {
        if open(app.as_mut_ptr()) != 0 {
            return Err("C could not make its objects: is there an RDMA device?".into());
        }
        let mut app = app.assume_init();
        drive(&app)?;
        let text = CStr::from_ptr(app.memory.add(64)).to_str()?.to_owned();
        if close(&mut app) != 0 {
            return Err("C could not destroy its objects".into());
        }
        Ok(text)
    }
}

type Entry = unsafe extern "C" fn(*mut Application) -> c_int;

fn load(library: &str, name: &CStr) -> Result<Entry, Box<dyn Error>> {
    // SAFETY: the strings are C strings, and both functions of `adopt.c` have the type `Entry`.
    let entry = unsafe {
        NonNull::new(libc::dlopen(CString::new(library)?.as_ptr(), libc::RTLD_NOW)).and_then(
            |handle| {
                transmute::<*mut c_void, Option<Entry>>(libc::dlsym(handle.as_ptr(), name.as_ptr()))
            },
        )
    };
    Ok(entry.ok_or_else(|| format!("cannot load {name:?} from {library}"))?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let library = std::env::args().nth(1).ok_or("give the path of the compiled adopt.c")?;
    println!("C's memory holds {:?}", run(&library)?);
    Ok(())
}

#[test]
fn it_runs_on_both_back_ends() {
    for backend in ["direct", "verbs"] {
        mlx5_emulator::Emulator::new().pedantic(true).env("MLX5_DIRECT_BACKEND", backend).test(
            |nic| {
                let folder = tempfile::tempdir().unwrap();
                let library = format!("{}/adopt.so", folder.path().display());
                let mut cc = std::process::Command::new("cc");
                cc.args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o", &library]);
                cc.args([concat!(env!("CARGO_MANIFEST_DIR"), "/examples/adopt.c"), "-libverbs"]);
                assert!(cc.status().unwrap().success());
                assert_eq!(run(&library).unwrap(), "made in C, posted in Rust");
                assert_eq!(nic.stats().objects, mlx5_emulator::Objects::default());
            },
        );
    }
}
