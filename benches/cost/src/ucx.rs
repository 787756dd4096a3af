//! UCX's side of the transport's cases.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_void};

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Device, PortState};

use crate::library::Library;
use crate::transport::{Burst, Case, Pair};

type Text = *const c_char;

pub(crate) fn version(library: Library) -> Option<String> {
    type Version = unsafe extern "C" fn() -> Text;
    // SAFETY: that is the function's type, and it returns a static string.
    let text = unsafe { CStr::from_ptr(library.get::<Version>("ucp_get_version_string").ok()?()) };
    Some(format!("UCX {}", text.to_string_lossy()))
}

type Step = unsafe extern "C" fn(*mut c_void, *mut Burst, *const u8);

pub(crate) struct Ucx {
    pair: *mut c_void,
    bytes: usize,
    receive: Option<unsafe extern "C" fn(*mut c_void, *const Burst)>,
    send: Step,
    progress: Step,
    idle: unsafe extern "C" fn(*mut c_void),
}

impl Ucx {
    pub(crate) fn new(library: Library, case: &Case) -> Result<Self> {
        type New = unsafe extern "C" fn(Text, Text, Text, usize) -> *mut c_void;
        // To UCP, `rc_x` is `rc_mlx5` with the `ud_mlx5` that connects it.
        let (kind, suffix) = if case.tagged { ("tag", "x") } else { ("am", "mlx5") };
        let transport = CString::new(format!("{}_{suffix}", case.link))?;
        let device = Device::open_default()?;
        let port = device.ports()?.into_iter().find(|port| port.state == PortState::Active);
        let (name, port) = (&device.info().name, port.context("no port is active")?.number);
        let (name, port) = (CString::new(&**name)?, CString::new(format!("{name}:{port}"))?);
        // SAFETY: the types are those in c/ucx.c, which keeps none of the strings.
        unsafe {
            let new = library.get::<New>(&format!("{kind}_new"))?;
            let pair = new(transport.as_ptr(), name.as_ptr(), port.as_ptr(), case.bytes);
            ensure!(!pair.is_null(), "UCX cannot open {transport:?} on {port:?}");
            Ok(Self {
                pair,
                bytes: case.bytes,
                receive: case.tagged.then(|| library.get("tag_receive")).transpose()?,
                send: library.get(&format!("{kind}_send"))?,
                progress: library.get(&format!("{kind}_progress"))?,
                idle: library.get(&format!("{kind}_idle"))?,
            })
        }
    }
}

impl Pair for Ucx {
    fn receive(&mut self, burst: &Burst) {
        let Some(receive) = self.receive else { return };
        // SAFETY: the pair is live.
        unsafe { receive(self.pair, burst) }
    }

    fn send(&mut self, burst: &mut Burst, payload: &[u8]) {
        // SAFETY: the pair is live, and the rig keeps the payload until the burst has arrived.
        unsafe { (self.send)(self.pair, burst, payload[..self.bytes].as_ptr()) }
    }

    fn progress(&mut self, burst: &mut Burst, payload: &[u8]) {
        // SAFETY: the pair is live, and uses both pointers only during the call.
        unsafe { (self.progress)(self.pair, burst, payload[..self.bytes].as_ptr()) }
    }

    fn idle(&mut self) {
        // SAFETY: the pair is live.
        unsafe { (self.idle)(self.pair) }
    }
}
