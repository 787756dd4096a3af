//! Upstream libibverbs and libmlx5, through `shim.c` and `mirror.c`.

use std::ffi::c_void;
use std::sync::LazyLock;

use mlx5_direct::Sge;
use mlx5_testkit::c::{self, Library};

pub(crate) type Handle = *mut c_void;

pub(crate) const MAX_BATCH: usize = 8;
pub(crate) const MAX_SGES: usize = 4;

#[repr(C)]
pub(crate) struct Request {
    pub(crate) id: u64,
    pub(crate) remote_addr: u64,
    pub(crate) compare_add: u64,
    pub(crate) swap: u64,
    pub(crate) ah: Handle,
    pub(crate) opcode: u32,
    pub(crate) flags: u32,
    pub(crate) immediate: u32,
    pub(crate) rkey: u32,
    pub(crate) remote_qpn: u32,
    pub(crate) qkey: u32,
    pub(crate) count: u32,
    pub(crate) list: [Sge; MAX_SGES],
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Route {
    pub(crate) gid: [u8; 16],
    pub(crate) flow_label: u32,
    pub(crate) lid: u16,
    pub(crate) has_grh: bool,
    pub(crate) gid_index: u8,
    pub(crate) sl: u8,
    pub(crate) traffic_class: u8,
    pub(crate) hop_limit: u8,
}

/// Memory that stays valid as long as the rig that it came from.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Area {
    start: usize,
    pub(crate) len: usize,
}

impl Area {
    /// # Safety
    /// The entry must stay valid, with no reference into it, while the result is used.
    pub(crate) unsafe fn of(sge: &Sge) -> Self {
        Self { start: sge.addr as usize, len: sge.len as usize }
    }

    fn at(self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.len);
        std::ptr::with_exposed_provenance_mut(self.start + offset)
    }

    pub(crate) fn read(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        // SAFETY: the area is valid, and the paused device does not write it.
        unsafe { self.at(0, self.len).copy_to(bytes.as_mut_ptr(), self.len) };
        bytes
    }

    pub(crate) fn byte(self, offset: usize) -> u8 {
        // SAFETY: as above.
        unsafe { self.at(offset, 1).read() }
    }

    pub(crate) fn write(self, offset: usize, bytes: &[u8]) {
        // SAFETY: as above.
        unsafe { self.at(offset, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Rings {
    pub(crate) sq: Area,
    /// The SRQ's, if there is one.
    pub(crate) rq: Area,
    pub(crate) cq: Area,
    pub(crate) qp_record: Area,
    pub(crate) cq_record: Area,
    pub(crate) srq_record: Area,
    /// Both halves. Only an emulator's can be read.
    pub(crate) register: Area,
    pub(crate) rq_stride: usize,
    pub(crate) cq_stride: usize,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct Completion {
    pub(crate) id: u64,
    pub(crate) status: u32,
    pub(crate) opcode: u32,
    pub(crate) vendor: u32,
    pub(crate) len: u32,
    pub(crate) qpn: u32,
    pub(crate) has_immediate: u32,
    pub(crate) immediate: u32,
    /// The sender's QP and LID, the SL, the path bits and whether there is a GRH.
    pub(crate) sender: [u32; 5],
}

const SOURCES: &[&str] = &["tests/interop/oracle/shim.c", "tests/interop/oracle/mirror.c"];

macro_rules! shim {
    ($($name:ident($($argument:ty),+) -> $result:ty;)+) => {
        pub(crate) struct Shim {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),+) -> $result,)+
        }

        pub(crate) static SHIM: LazyLock<Shim> = LazyLock::new(|| {
            let library = Library::load(c::shared_library(SOURCES));
            Shim {$(
                // SAFETY: this is the function's type in C.
                $name: unsafe { library.function(concat!("oracle_", stringify!($name))) },
            )+}
        });
    };
}

shim! {
    domain(Handle) -> Handle;
    create_qp(Handle, Handle, Handle, u32, &[u32; 5]) -> Handle;
    reset_qp(Handle) -> i32;
    destroy_qp(Handle) -> i32;
    create_ah(Handle, &Route) -> Handle;
    export(Handle, &mut Rings) -> i32;
    post_send(Handle, *const Request, usize) -> i32;
    wr(Handle, *const Request, usize) -> i32;
    post_recv(Handle, u64, *const Sge, i32) -> i32;
    poll(Handle, &mut Completion) -> i32;
    mirror_open(&mut [Handle; 2], Handle, u32) -> i32;
    mirror_post(&mut [Handle; 2], &super::mirror::Request) -> i32;
}
