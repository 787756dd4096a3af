//! UCX's side of the transport's cases.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Device, PortState};
use mlx5_transport::links::Link;

use crate::library::Library;
use crate::transport::{Case, PAYLOAD, Pair};

type Text = *const c_char;

pub(crate) fn version(library: Library) -> Option<String> {
    type Version = unsafe extern "C" fn() -> Text;
    // SAFETY: that is the function's type, and it returns a static string.
    let text = unsafe { CStr::from_ptr(library.get::<Version>("ucp_get_version_string").ok()?()) };
    Some(format!("UCX {}", text.to_string_lossy()))
}

pub(crate) struct Ucx {
    pair: *mut c_void,
    send: unsafe extern "C" fn(*mut c_void, u64) -> u32,
    progress: unsafe extern "C" fn(*mut c_void) -> c_int,
    take_sum: unsafe extern "C" fn(*mut c_void) -> u64,
}

impl Ucx {
    pub(crate) fn new(library: Library, case: &Case) -> Result<Self> {
        type New = unsafe extern "C" fn(Text, Text, Text, *const u8) -> *mut c_void;
        let (kind, transport) = match (case.tagged, case.link) {
            // The name for rc_mlx5 that lets ud_mlx5 connect it.
            (true, _) => ("tag", c"rc_x"),
            (false, Link::Ud) => ("am", c"ud_mlx5"),
            (false, _) => ("am", c"rc_mlx5"),
        };
        let device = Device::open_default()?;
        let port = device.ports()?.into_iter().find(|port| port.state == PortState::Active);
        let (name, port) = (&device.info().name, port.context("no port is active")?.number);
        let (name, port) = (CString::new(&**name)?, CString::new(format!("{name}:{port}"))?);
        // SAFETY: the types are those in c/ucx.c, which keeps only the payload.
        unsafe {
            let new = library.get::<New>(&format!("{kind}_new"))?;
            let pair = new(transport.as_ptr(), name.as_ptr(), port.as_ptr(), PAYLOAD.as_ptr());
            ensure!(!pair.is_null(), "UCX cannot open {transport:?} on {port:?}");
            Ok(Self {
                pair,
                send: library.get(&format!("{kind}_send"))?,
                progress: library.get(&format!("{kind}_progress"))?,
                take_sum: library.get("take_sum")?,
            })
        }
    }
}

impl Pair for Ucx {
    fn send(&mut self, first_id: u64) -> usize {
        // SAFETY: the pair is live.
        unsafe { (self.send)(self.pair, first_id) as usize }
    }

    fn progress(&mut self) -> Option<u64> {
        // SAFETY: the pair is live.
        unsafe { ((self.progress)(self.pair) != 0).then(|| (self.take_sum)(self.pair)) }
    }
}
