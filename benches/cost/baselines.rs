//! Builds and loads `baselines.c`. That happens at run time, so the crate needs no C compiler.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int, c_void};
use std::path::Path;
use std::process::Command;

use mlx5_direct::Device;

use crate::{BATCH, Contender, DEPTH, Payloads, RKEY, ROUND, Result};

type Post = unsafe extern "C" fn(*mut c_void, c_int, u64, *const u64);
type Poll = unsafe extern "C" fn(*mut c_void) -> u64;

pub(crate) struct Library(*mut c_void);

impl Library {
    pub(crate) fn build() -> Result<Self> {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/cost/baselines.c");
        let output = format!("{}/baselines-{}.so", env!("CARGO_TARGET_TMPDIR"), std::process::id());
        let status = Command::new("cc")
            .args([
                "-O2",
                "-march=native",
                "-Wall",
                "-Wextra",
                "-Werror",
                "-shared",
                "-fPIC",
                "-fno-plt",
            ])
            .args([format!("-DROUND={ROUND}"), format!("-DDEPTH={DEPTH}")])
            .args([format!("-DBATCH={BATCH}"), format!("-DRKEY={RKEY}")])
            .arg(source)
            .args(["-o", &output, "-libverbs", "-lmlx5"])
            .status();
        if !status.is_ok_and(|status| status.success()) {
            return Err("cannot build the C baselines: install gcc and libibverbs-dev".into());
        }
        // SAFETY: the library is ours, and has no initialiser.
        let library = unsafe { libc::dlopen(CString::new(&*output)?.as_ptr(), libc::RTLD_NOW) };
        std::fs::remove_file(&output)?;
        if library.is_null() {
            Err("cannot load the C baselines".into())
        } else {
            Ok(Self(library))
        }
    }

    /// # Safety
    /// `F` must be the function's type.
    unsafe fn function<F: Copy>(&self, name: &CStr) -> F {
        // SAFETY: the library stays loaded, and the caller vouches for the type.
        unsafe {
            let function = libc::dlsym(self.0, name.as_ptr());
            assert!(!function.is_null(), "baselines.c has no {name:?}");
            std::mem::transmute_copy(&function)
        }
    }

    /// The baseline of this name, on a context of its own.
    pub(crate) fn baseline(&self, name: &str, payloads: &'static Payloads) -> Result<Baseline> {
        type New = unsafe extern "C" fn(*mut c_void, *const u64) -> *mut c_void;
        type Qp = unsafe extern "C" fn(*mut c_void) -> *mut c_void;
        let device = Device::open_default()?;
        let (post, poll) =
            (CString::new(format!("post_{name}"))?, CString::new(format!("poll_{name}"))?);
        // SAFETY: the types are those in baselines.c. The rig is used only while the device lives.
        unsafe {
            let rig = self.function::<New>(c"rig_new")(device.as_raw(), payloads.as_ptr().cast());
            if rig.is_null() {
                return Err(
                    format!("cannot set up {name}: {}", std::io::Error::last_os_error()).into()
                );
            }
            let qp = self.function::<Qp>(c"rig_qp")(rig);
            Ok(Baseline {
                rig,
                qp,
                post: self.function(&post),
                poll: self.function(&poll),
                _device: device,
            })
        }
    }

    /// Plays the NIC for the contender's last round, whose first message was number `first`.
    pub(crate) fn complete_round(&self, contender: &dyn Contender, first: u64) {
        type Complete = unsafe extern "C" fn(*mut c_void, u32);
        // SAFETY: the type is that in baselines.c, the QP is live, and the device writes no CQE.
        unsafe { self.function::<Complete>(c"complete_round")(contender.raw_qp(), first as u32) }
    }
}

pub(crate) struct Baseline {
    rig: *mut c_void,
    qp: *mut c_void,
    post: Post,
    poll: Poll,
    _device: Device,
}

impl Contender for Baseline {
    fn post(&mut self, batch: usize, first_id: u64, payloads: &Payloads) {
        // SAFETY: the rig is live, and there is a payload for each message.
        unsafe { (self.post)(self.rig, batch as c_int, first_id, payloads.as_ptr().cast()) }
    }

    fn poll(&mut self) -> u64 {
        // SAFETY: the rig is live.
        unsafe { (self.poll)(self.rig) }
    }

    fn raw_qp(&self) -> *mut c_void {
        self.qp
    }
}
