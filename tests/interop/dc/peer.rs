//! The calls of `peer.c`.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::LazyLock;

use mlx5_direct::{Address, Mtu, RemoteRegion};
use mlx5_testkit::c::{self, Library};
use mlx5_testkit::call;
use mlx5_testkit::driver::{Rig, eventually};

const BYTES: usize = 4096;

static LIBRARY: LazyLock<Library> =
    LazyLock::new(|| Library::load(c::shared_library(&["tests/interop/dc/peer.c"])));

#[derive(Default)]
#[repr(C)]
struct Target {
    gid: [u8; 16],
    key: u64,
    dctn: u32,
    lid: u16,
}

/// An upstream initiator and an upstream target, on the last device, with 4 KiB of memory.
#[derive(Default)]
#[repr(C)]
pub(crate) struct DcPeer {
    target: Target,
    memory: *mut u8,
    rkey: u32,
    gid_index: i32,
    handles: [*mut c_void; 8],
}

/// The values of `enum ibv_wr_opcode`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Opcode {
    Write = 0,
    SendWithImmediate = 3,
    Read = 4,
    CompareSwap = 5,
    FetchAdd = 6,
}

#[repr(C)]
struct Request {
    remote_addr: u64,
    operands: [u64; 2],
    opcode: Opcode,
    rkey: u32,
    len: u32,
}

#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Outcome {
    /// A value of `enum ibv_wc_status`.
    pub(crate) status: u32,
    pub(crate) len: u32,
    pub(crate) immediate: u32,
}

impl DcPeer {
    pub(crate) fn open(rig: &Rig, key: u64) -> Self {
        let port = rig.device.port(1).unwrap();
        let gid_index = if port.needs_grh { port.default_gid().unwrap().index.into() } else { -1 };
        let mut peer = Self::default();
        (peer.target.key, peer.gid_index) = (key, gid_index);
        assert!(call!(LIBRARY.dc_peer_open(&mut peer => &mut Self) -> bool));
        peer
    }

    /// The target's, from the parts that verbs gave.
    pub(crate) fn address(&self) -> Address {
        let Target { gid, key, dctn, lid } = self.target;
        Address::new(dctn, 0)
            .with_lid(lid)
            .with_gid(gid.into())
            .with_mtu(Mtu::B1024)
            .with_dc_key(key)
    }

    pub(crate) fn remote(&self) -> RemoteRegion {
        RemoteRegion::new(self.memory.addr() as u64, BYTES as u64, self.rkey)
    }

    /// No request may be in flight.
    pub(crate) fn memory(&mut self) -> &mut [u8] {
        // SAFETY: the peer owns these bytes, and the device is not using them.
        unsafe { std::slice::from_raw_parts_mut(self.memory, BYTES) }
    }

    pub(crate) fn receive(&mut self) {
        assert!(call!(LIBRARY.dc_peer_receive(self => &mut Self) -> bool));
    }

    /// Runs a request whose local data is the first `remote.len()` bytes of the peer's memory.
    /// The first operand is also the immediate.
    pub(crate) fn run(
        &mut self,
        to: &Address,
        opcode: Opcode,
        remote: RemoteRegion,
        operands: [u64; 2],
    ) -> Outcome {
        let gid = to.gid().map_or([0; 16], |gid| gid.octets());
        let to = Target { gid, key: to.dc_key(), dctn: to.qpn(), lid: to.lid() };
        let (remote_addr, rkey, len) = (remote.addr(), remote.rkey(), remote.len() as u32);
        let request = Request { remote_addr, operands, opcode, rkey, len };
        assert!(
            call!(LIBRARY.dc_peer_post(self => &mut Self, &to => &Target, &request => &Request) -> bool)
        );
        self.outcome()
    }

    pub(crate) fn outcome(&mut self) -> Outcome {
        eventually(|| {
            let mut outcome = Outcome::default();
            let has_one = call!(LIBRARY.dc_peer_poll(self => &mut Self, &mut outcome => &mut Outcome) -> bool);
            has_one.then_some(outcome)
        })
    }

    /// Asserts that every object is still alive, by destroying it.
    pub(crate) fn close(self) {
        assert!(call!(LIBRARY.dc_peer_close(&self => &Self) -> bool));
    }
}
