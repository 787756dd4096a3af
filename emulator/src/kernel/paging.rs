//! On-demand paging: what the device offers, and prefetching.

use rustix::io::{Errno, Result};
use zerocopy::FromBytes;

use super::call::{Call, ensure};
use super::objects::Kind;
use super::{Host, Kernel, abi};
use crate::config::Feature;
use crate::nic::memory::access::{Access, offset_in};

/// Explicit and implicit MRs.
pub(super) const GENERAL_CAPS: u32 = 1 | 1 << 1;

/// The operations that may meet a page fault, by transport.
const SEND: u32 = 1;
const RECV: u32 = 1 << 1;
const WRITE_READ_AND_ATOMIC: u32 = 7 << 2;
const SRQ_RECV: u32 = 1 << 5;
pub(super) const UD_CAPS: u32 = SEND;
pub(super) const XRC_CAPS: u32 = SEND | WRITE_READ_AND_ATOMIC | SRQ_RECV;
pub(super) const RC_CAPS: u32 = XRC_CAPS | RECV;

impl<H: Host> Kernel<H> {
    /// The device keeps no page tables here, so a prefetch is little more than its checks.
    pub(super) fn advise_mr(&mut self, call: &mut Call) -> Result<()> {
        const PREFETCH_WRITE: u64 = 1;
        const PREFETCH_NO_FAULT: u64 = 2;
        const FLUSH: u64 = 1;
        let [pd, advice, flags, list] = [0, 1, 2, 3];
        ensure(self.nic.config.has(Feature::OnDemandPaging), Errno::OPNOTSUPP)?;
        let pd = call.handle(pd).and_then(|handle| self.lookup(call, Kind::Pd, handle))?;
        let (advice, flags) = (call.value(advice)?, call.value(flags)?);
        ensure(advice <= PREFETCH_NO_FAULT, Errno::OPNOTSUPP)?;
        let sge_bytes = size_of::<abi::Sge>();
        ensure(flags <= FLUSH && call.len(list).is_multiple_of(sge_bytes), Errno::INVAL)?;
        for bytes in call.input_bytes(list, call.len(list))?.chunks(sge_bytes) {
            let sge = abi::Sge::read_from_bytes(bytes).map_err(|_| Errno::INVAL)?;
            let handle = self.handle_of(Kind::Mr, sge.lkey).ok_or(Errno::NOENT)?;
            let mr = *self.nic.keys.mr(sge.lkey);
            let is_dmabuf = mr.memory.space != self.objects[handle].space;
            ensure(mr.access.contains(Access::ON_DEMAND) || is_dmabuf, Errno::NOENT)?;
            let (writes, len) = (advice == PREFETCH_WRITE, sge.length.into());
            ensure(
                mr.pd == pd && (!writes || mr.access.contains(Access::LOCAL_WRITE)),
                Errno::PERM,
            )?;
            if advice != PREFETCH_NO_FAULT {
                self.nic.keys.warm(sge.lkey);
            }
            // Nobody hears of the faults of a prefetch that does not wait.
            if flags == FLUSH {
                let offset = offset_in((mr.iova, mr.memory.len), (sge.addr, len));
                let memory = mr.memory.slice(offset.ok_or(Errno::FAULT)?, len);
                let faults = advice != PREFETCH_NO_FAULT;
                ensure(!faults || self.nic.dma.is_mapped(memory, writes), Errno::FAULT)?;
            }
        }
        Ok(())
    }
}
