//! The calls of `c/application.c`, which makes verbs objects as a C program would.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::LazyLock;

use mlx5_direct::{CompletionQueue, CqHandle, Device, QueuePair};

use super::Rig;
use crate::c::{self, Library};
use crate::call;

static LIBRARY: LazyLock<Library> = LazyLock::new(|| Library::load(c::application()));

/// The values of `enum ibv_qp_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum State {
    Reset,
    Init,
    ReadyToReceive,
    ReadyToSend,
    Error = 6,
}

fn gid_index(rig: &Rig) -> u8 {
    rig.device.port(1).unwrap().default_gid().unwrap().index
}

/// One of each verbs object, made in C.
#[repr(C)]
pub struct Application {
    pub context: NonNull<c_void>,
    pub pd: NonNull<c_void>,
    pub channel: NonNull<c_void>,
    pub cq: NonNull<c_void>,
    pub srq: Option<NonNull<c_void>>,
    pub qp: NonNull<c_void>,
    pub mr: NonNull<c_void>,
    /// The 4096 bytes behind `mr`.
    pub memory: NonNull<u8>,
}

impl Application {
    /// Takes the QP as far as `state`, with itself as its peer.
    pub fn open(rig: &Rig, with_srq: bool, signals_all: bool, state: State) -> Self {
        let mut app = std::mem::MaybeUninit::<Self>::zeroed();
        assert!(call!(LIBRARY.application_open(
            app.as_mut_ptr() => *mut Self, with_srq => bool, signals_all => bool
        ) -> bool));
        // SAFETY: the call has filled it in.
        let (app, gid) = (unsafe { app.assume_init() }, gid_index(rig));
        assert!(
            call!(LIBRARY.loop_back(app.qp => NonNull<c_void>, gid => u8, state => State) -> bool)
        );
        app
    }

    /// Moves the QP to the error state.
    pub fn fail(&self) {
        assert!(call!(LIBRARY.qp_fail(self.qp => NonNull<c_void>) -> bool));
    }

    /// Asserts that every object is still alive, by destroying it.
    pub fn close(self) {
        assert!(call!(LIBRARY.application_close(&self => &Self) -> bool));
    }
}

/// What `ibv_query_qp` says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Path {
    pub state: u32,
    pub mtu: u32,
    pub psn: u32,
    pub service_level: u32,
    pub is_global: u32,
    pub gid_index: u32,
    pub traffic_class: u32,
    pub hop_limit: u32,
    pub flow_label: u32,
    pub ack_timeout: u32,
    pub retries: u32,
    pub rnr_retries: u32,
    pub rnr_timer: u32,
    pub read_depth: u32,
}

pub fn query_path<T>(qp: &QueuePair<T>) -> Path {
    let (mut path, qp) = (Path::default(), qp.as_raw());
    assert!(call!(LIBRARY.query_path(qp => *mut c_void, &mut path => &mut Path) -> bool));
    path
}

/// Makes the provider refuse work requests after `requests` more. The first call must come before
/// the queues are made.
pub fn limit_posts(device: &Device, requests: u32) {
    let context = device.as_raw();
    call!(LIBRARY.limit_posts(context => *mut c_void, requests => u32) -> ());
}

/// A QP that completes in a CQ whose owner does not know of it.
pub struct ForeignQp(NonNull<c_void>);

impl ForeignQp {
    pub fn new(rig: &Rig, cq: &CompletionQueue, completions: u32) -> Self {
        let (pd, cq, gid) = (rig.pd.as_raw(), cq.as_raw(), gid_index(rig));
        let qp = call!(LIBRARY.foreign_qp_open(
            pd => *mut c_void, cq => *mut c_void, gid => u8, completions => u32
        ) -> *mut c_void);
        Self(NonNull::new(qp).unwrap())
    }

    pub fn close(self) {
        assert!(call!(LIBRARY.qp_close(self.0 => NonNull<c_void>) -> bool));
    }
}

/// A CQ that C made on the driver's context, and destroys when this is dropped.
pub struct BareCq(pub NonNull<c_void>);

impl BareCq {
    pub fn new(rig: &Rig, entries: usize) -> Self {
        let (context, entries) = (rig.device.as_raw(), entries as i32);
        let cq = call!(LIBRARY.cq_open(context => *mut c_void, entries => i32) -> *mut c_void);
        Self(NonNull::new(cq).unwrap())
    }
}

impl Drop for BareCq {
    fn drop(&mut self) {
        assert!(call!(LIBRARY.cq_close(self.0 => NonNull<c_void>) -> bool));
    }
}

/// An RC QP that C made on the driver's PD and CQs, and destroys when this is dropped.
pub struct BareQp {
    pub qp: NonNull<c_void>,
    _cqs: [CqHandle; 2],
}

impl BareQp {
    pub fn new(
        rig: &Rig,
        sends: &CompletionQueue,
        receives: &CompletionQueue,
        depths: [u32; 2],
        sges: u32,
    ) -> Self {
        let (pd, cqs) = (rig.pd.as_raw(), [sends, receives].map(CompletionQueue::as_raw));
        let qp = call!(LIBRARY.bare_qp_open(
            pd => *mut c_void, cqs[0] => *mut c_void, cqs[1] => *mut c_void,
            depths[0] => u32, depths[1] => u32, sges => u32
        ) -> *mut c_void);
        Self { qp: NonNull::new(qp).unwrap(), _cqs: [sends.handle(), receives.handle()] }
    }
}

impl Drop for BareQp {
    fn drop(&mut self) {
        assert!(call!(LIBRARY.qp_close(self.qp => NonNull<c_void>) -> bool));
    }
}
