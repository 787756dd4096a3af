//! Handles, what they stand for, and the memory that they pin.

use std::collections::BTreeMap;

use rustix::io::{Errno, Result};

use super::abi::{QpCap, QpDest};
use super::call::{Call, ensure};
use super::devx::Subscription;
use super::{ChannelId, Host, Kernel, limits};
use crate::config::trace;
use crate::nic::memory::access::{Access, Span};
use crate::nic::memory::dma::{Extent, Space};
use crate::nic::queue::Ring;
use crate::nic::stats::Objects;

/// Each kind comes before the kinds that it can use, so this is the order of destruction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Flow,
    Qp,
    RwqIndTable,
    Wq,
    Srq,
    Xrcd,
    Cq,
    Mw,
    Mkey,
    Mr,
    Ah,
    Umem,
    #[default]
    Pd,
    Uar,
}

#[derive(Debug, Default)]
pub(super) struct Object {
    pub kind: Kind,
    pub context: u32,
    /// The NIC's number for the object: a queue number, a key or a page. A PD's is its handle.
    pub number: u32,
    /// The handles that cannot be destroyed while this one lives.
    pub uses: Vec<u32>,
    /// How many objects use this one.
    pub users: u32,
    /// The process against whose memlock limit `pinned` counts.
    pub space: Space,
    /// Once the object is added, only `repin` changes this.
    pub pinned: u64,
    /// The value by which events name the object to the library.
    pub user_handle: u64,
    pub channel: Option<ChannelId>,
    pub completion_events: u32,
    pub async_events: u32,
    /// What `ibv_query_qp` returns of a QP, and the NIC has no use for.
    pub cap: QpCap,
    pub sq_sig_all: u8,
    /// The address of a QP or an address handle. It holds its source GID's index.
    pub dest: QpDest,
    /// Whether a DEVX command made the object. Its events then go to its subscribers alone.
    pub devx: bool,
    pub subscriptions: Vec<Subscription>,
    /// The memory of a umem.
    pub memory: Extent,
}

impl Object {
    pub(super) fn new(kind: Kind, call: &Call, number: u32) -> Self {
        Self { kind, context: call.context, number, space: call.space, ..Self::default() }
    }
}

/// The page size by which pinned memory is counted.
const PAGE: u64 = 4096;
const DBREC_BYTES: u64 = 8;

/// The bytes in the pages that `extent` touches.
pub(super) fn pinned_by(extent: Extent) -> u64 {
    ((extent.addr + extent.len).div_ceil(PAGE) - extent.addr / PAGE) * PAGE
}

impl<H: Host> Kernel<H> {
    /// The NIC's number for a handle, if the caller owns it and it is of this kind.
    pub(super) fn lookup(&self, call: &Call, kind: Kind, handle: u32) -> Result<u32> {
        let object = self.objects.get(handle);
        let object = object.filter(|object| object.kind == kind && object.context == call.context);
        object.map(|object| object.number).ok_or(Errno::INVAL)
    }

    /// The handle of what the NIC calls `number`.
    pub(super) fn handle_of(&self, kind: Kind, number: u32) -> Option<u32> {
        self.handles[kind as usize].get(&number).copied()
    }

    /// The handle of a UAR page that the caller owns.
    pub(super) fn uar_handle(&self, call: &Call, page: u32) -> Result<u32> {
        let handle = self.handle_of(Kind::Uar, page).ok_or(Errno::INVAL)?;
        self.lookup(call, Kind::Uar, handle).map(|_| handle)
    }

    /// Checks that one more object, which pins `pinned` more bytes, is within the limits.
    pub(super) fn check_limits(&self, call: &Call, kind: Kind, pinned: u64) -> Result<()> {
        let most = if kind == Kind::Uar { limits::UARS } else { limits::OBJECTS };
        ensure(self.handles[kind as usize].len() < most as usize, Errno::NOMEM)?;
        self.check_memlock(call.space, pinned)
    }

    pub(super) fn check_memlock(&self, space: Space, more: u64) -> Result<()> {
        let limits = [self.nic.config.memlock_limit, self.host.lowered_memlock_limit()];
        let Some(limit) = limits.into_iter().flatten().min().filter(|_| more > 0) else {
            return Ok(());
        };
        let locked = self.locked.get(&space.0).copied().unwrap_or(0);
        ensure(locked.saturating_add(more) <= limit, Errno::NOMEM)
    }

    /// Changes how many bytes an object pins.
    pub(super) fn repin(&mut self, handle: u32, pinned: u64) {
        let object = &mut self.objects[handle];
        let old = std::mem::replace(&mut object.pinned, pinned);
        let locked = self.locked.remove(&object.space.0).unwrap_or(0);
        let locked = locked.wrapping_sub(old).wrapping_add(pinned);
        self.locked.extend((locked != 0).then_some((object.space.0, locked)));
    }

    /// A range of the caller's memory, if it is mapped as the device needs it.
    pub(super) fn user_memory(&self, call: &Call, span: Span, write: bool) -> Result<Extent> {
        let (addr, len) = span;
        let fits = addr.checked_add(len).and_then(|end| end.checked_add(PAGE)).is_some();
        ensure(fits && len > 0, Errno::INVAL)?;
        ensure(self.host.is_mapped(addr..addr + len, write), Errno::FAULT)?;
        Ok(Extent::new(call.space, addr, len))
    }

    /// As in Linux, a work queue and a doorbell record need only be readable.
    pub(super) fn user_ring(
        &self,
        call: &Call,
        addr: u64,
        count: u32,
        stride: u32,
    ) -> Result<Ring> {
        ensure(count.is_power_of_two(), Errno::INVAL)?;
        let memory = self.user_memory(call, (addr, u64::from(count) * u64::from(stride)), false)?;
        Ok(Ring { memory, count, stride })
    }

    pub(super) fn user_dbrec(&self, call: &Call, addr: u64) -> Result<Extent> {
        ensure(addr.is_multiple_of(4), Errno::INVAL)?;
        self.user_memory(call, (addr, DBREC_BYTES), false)
    }

    /// Adds an object that has passed `check_limits`, and returns its handle.
    pub(super) fn add(&mut self, object: Object) -> u32 {
        object.uses.iter().for_each(|used| self.objects[*used].users += 1);
        let kind = object.kind;
        let goes_by_handle =
            matches!(kind, Kind::Pd | Kind::Ah | Kind::Umem | Kind::Xrcd | Kind::RwqIndTable);
        let number = |handle| if goes_by_handle { handle } else { object.number };
        let handle =
            self.objects.insert(|handle| Object { number: number(handle), pinned: 0, ..object });
        self.repin(handle, object.pinned);
        self.handles[kind as usize].insert(number(handle), handle);
        handle
    }

    /// Destroys an object. Returns how many completion and asynchronous events were read for it.
    pub(super) fn remove(&mut self, handle: u32) -> [u32; 2] {
        self.repin(handle, 0);
        let Some(object) = self.objects.remove(handle) else { return [0; 2] };
        object.uses.iter().for_each(|used| self.objects[*used].users -= 1);
        trace!(self.nic.config, "{:?} {:#x} is destroyed", object.kind, object.number);
        self.handles[object.kind as usize].remove(&object.number);
        match object.kind {
            Kind::Qp if self.close_shared_qp(object.number, handle) => {}
            Kind::Qp | Kind::Wq => self.nic.destroy_qp(object.number),
            Kind::Xrcd => self.close_xrcd(handle),
            Kind::Cq => self.nic.destroy_cq(object.number),
            Kind::Srq => _ = self.nic.srqs.remove(object.number),
            Kind::Uar => _ = self.nic.uars.remove(object.number),
            Kind::Flow => _ = self.nic.flows.remove(object.number),
            Kind::Mw | Kind::Mkey => self.nic.keys.remove(object.number),
            Kind::Mr => {
                let space = self.nic.keys.mr(object.number).memory.space;
                self.nic.keys.remove(object.number);
                // A dma-buf is an address space of its own.
                if space != object.space {
                    self.nic.dma.spaces.remove(space.0);
                }
            }
            Kind::Ah | Kind::Pd | Kind::Umem | Kind::RwqIndTable => {}
        }
        self.withdraw_events(&object)
    }

    /// Destroys all of a context's objects, and returns what `remove` does for each.
    pub(super) fn remove_all(&mut self, context: u32) -> BTreeMap<(Kind, u32), [u32; 2]> {
        let own = self.objects.iter().filter(|(_, object)| object.context == context);
        let mut handles: Vec<_> = own.map(|(handle, object)| (object.kind, handle)).collect();
        handles.sort();
        handles.into_iter().map(|(kind, handle)| ((kind, handle), self.remove(handle))).collect()
    }

    pub(super) fn live_objects(&self) -> Objects {
        let count = |kind: Kind| self.handles[kind as usize].len();
        Objects {
            contexts: self.contexts.iter().filter(|(_, context)| context.open).count(),
            pds: count(Kind::Pd),
            mrs: count(Kind::Mr),
            relaxed_mrs: self.nic.keys.count_mrs(Access::RELAXED_ORDERING),
            mws: count(Kind::Mw),
            mkeys: count(Kind::Mkey),
            flows: count(Kind::Flow),
            cqs: count(Kind::Cq),
            qps: count(Kind::Qp),
            wqs: count(Kind::Wq),
            rwq_ind_tables: count(Kind::RwqIndTable),
            xrcds: count(Kind::Xrcd),
            multicast_attachments: self.nic.groups.len(),
            srqs: count(Kind::Srq),
            ahs: count(Kind::Ah),
            channels: self.channels.len(),
            uars: count(Kind::Uar),
            locked_bytes: self.locked.values().sum(),
        }
    }
}
