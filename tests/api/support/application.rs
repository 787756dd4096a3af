//! The calls of `tests/fixtures/application.c`.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;

use mlx5_direct::{CompletionQueue, CqHandle, Device, QueuePair};

use super::{Rig, fixtures};

/// The values of `enum ibv_qp_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum State {
    Reset,
    Init,
    ReadyToReceive,
    ReadyToSend,
    Error = 6,
}

macro_rules! call {
    ($name:literal($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let symbol = symbol($name);
        // SAFETY: the types are those in the C source, and the handles are live.
        unsafe {
            std::mem::transmute::<NonNull<c_void>, extern "C" fn($($type),*) -> $result>(symbol)($($argument),*)
        }
    }};
}

pub(crate) mod dc_peer;

fn symbol(name: &CStr) -> NonNull<c_void> {
    symbol_in(fixtures::application(), name)
}

fn symbol_in(library: &std::path::Path, name: &CStr) -> NonNull<c_void> {
    let path = CString::new(library.as_os_str().as_bytes()).unwrap();
    // SAFETY: both are C strings, and the library has no initialiser.
    let symbol = unsafe {
        let library = NonNull::new(libc::dlopen(path.as_ptr(), libc::RTLD_NOW)).unwrap();
        libc::dlsym(library.as_ptr(), name.as_ptr())
    };
    NonNull::new(symbol).unwrap()
}

fn gid_index(rig: &Rig) -> u8 {
    rig.device.port(1).unwrap().default_gid().unwrap().index
}

/// One of each verbs object, made in C. The RC QP signals everything.
#[repr(C)]
pub(crate) struct Application {
    pub(crate) context: NonNull<c_void>,
    pub(crate) pd: NonNull<c_void>,
    pub(crate) channel: NonNull<c_void>,
    pub(crate) cq: NonNull<c_void>,
    pub(crate) srq: Option<NonNull<c_void>>,
    pub(crate) qp: NonNull<c_void>,
    pub(crate) mr: NonNull<c_void>,
    /// The 4096 bytes behind `mr`.
    pub(crate) memory: NonNull<u8>,
}

impl Application {
    /// Takes the QP as far as `state`, with itself as its peer.
    pub(crate) fn open(rig: &Rig, with_srq: bool, state: State) -> Self {
        let mut app = std::mem::MaybeUninit::<Self>::zeroed();
        assert!(
            call!(c"application_open"(app.as_mut_ptr() => *mut Self, with_srq => bool) -> bool)
        );
        // SAFETY: the call has filled it in.
        let (app, gid) = (unsafe { app.assume_init() }, gid_index(rig));
        assert!(call!(c"loop_back"(app.qp => NonNull<c_void>, gid => u8, state => State) -> bool));
        app
    }

    /// Asserts that every object is still alive, by destroying it.
    pub(crate) fn close(self) {
        assert!(call!(c"application_close"(&self => &Self) -> bool));
    }
}

/// What `ibv_query_qp` says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Path {
    pub(crate) state: u32,
    pub(crate) mtu: u32,
    pub(crate) psn: u32,
    pub(crate) service_level: u32,
    pub(crate) is_global: u32,
    pub(crate) gid_index: u32,
    pub(crate) traffic_class: u32,
    pub(crate) hop_limit: u32,
    pub(crate) flow_label: u32,
    pub(crate) ack_timeout: u32,
    pub(crate) retries: u32,
    pub(crate) rnr_retries: u32,
    pub(crate) rnr_timer: u32,
    pub(crate) read_depth: u32,
}

pub(crate) fn query_path<T>(qp: &QueuePair<T>) -> Path {
    let (mut path, qp) = (Path::default(), qp.as_raw());
    assert!(call!(c"query_path"(qp => *mut c_void, &mut path => &mut Path) -> bool));
    path
}

/// Makes the provider refuse work requests after `requests` more. The first call must come before
/// the queues are made.
pub(crate) fn ration_posts(device: &Device, requests: u32) {
    let context = device.as_raw();
    call!(c"ration_posts"(context => *mut c_void, requests => u32) -> ());
}

/// A QP that completes in a CQ whose owner does not know of it.
pub(crate) struct Intruder(NonNull<c_void>);

impl Intruder {
    pub(crate) fn new(rig: &Rig, cq: &CompletionQueue, completions: u32) -> Self {
        let (pd, cq, gid) = (rig.pd.as_raw(), cq.as_raw(), gid_index(rig));
        let qp = call!(c"intruder_open"(
            pd => *mut c_void, cq => *mut c_void, gid => u8, completions => u32
        ) -> *mut c_void);
        Self(NonNull::new(qp).unwrap())
    }

    pub(crate) fn close(self) {
        assert!(call!(c"qp_close"(self.0 => NonNull<c_void>) -> bool));
    }
}

/// A CQ that C made on the driver's context, and destroys when this is dropped.
pub(crate) struct BareCq(pub(crate) NonNull<c_void>);

impl BareCq {
    pub(crate) fn new(rig: &Rig, entries: usize) -> Self {
        let (context, entries) = (rig.device.as_raw(), entries as i32);
        let cq = call!(c"cq_open"(context => *mut c_void, entries => i32) -> *mut c_void);
        Self(NonNull::new(cq).unwrap())
    }
}

impl Drop for BareCq {
    fn drop(&mut self) {
        assert!(call!(c"cq_close"(self.0 => NonNull<c_void>) -> bool));
    }
}

/// An RC QP that C made on the driver's PD and CQs, and destroys when this is dropped.
pub(crate) struct BareQp {
    pub(crate) qp: NonNull<c_void>,
    _cqs: [CqHandle; 2],
}

impl BareQp {
    pub(crate) fn new(
        rig: &Rig,
        sends: &CompletionQueue,
        receives: &CompletionQueue,
        depths: [u32; 2],
        sges: u32,
    ) -> Self {
        let (pd, cqs) = (rig.pd.as_raw(), [sends, receives].map(CompletionQueue::as_raw));
        let qp = call!(c"bare_qp_open"(
            pd => *mut c_void, cqs[0] => *mut c_void, cqs[1] => *mut c_void,
            depths[0] => u32, depths[1] => u32, sges => u32
        ) -> *mut c_void);
        Self { qp: NonNull::new(qp).unwrap(), _cqs: [sends.handle(), receives.handle()] }
    }
}

impl Drop for BareQp {
    fn drop(&mut self) {
        assert!(call!(c"qp_close"(self.qp => NonNull<c_void>) -> bool));
    }
}
