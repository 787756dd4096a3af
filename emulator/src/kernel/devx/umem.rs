//! Memory that is registered to hold rings and doorbell records.

use rustix::io::{Errno, Result};

use super::HANDLE;
use super::format::{Answer, require};
use crate::kernel::abi::DRIVER_NS;
use crate::kernel::call::{Call, ensure};
use crate::kernel::objects::{Kind, Object, pinned_by};
use crate::kernel::{Host, Kernel};
use crate::nic::memory::access::Access;
use crate::nic::memory::dma::Extent;
use crate::nic::queue::Ring;

/// The id of a umem, which is its handle, and an offset in it.
pub(super) type Place = (u32, u64);

impl<H: Host> Kernel<H> {
    pub(super) fn reg_umem(&mut self, call: &mut Call) -> Result<()> {
        let [addr, len, access, id, dmabuf_fd] = [1, 2, 3, 4, 6].map(|id| DRIVER_NS + id);
        ensure(call.value(dmabuf_fd).is_err(), Errno::OPNOTSUPP)?;
        call.probe(id)?;
        let access = Access::from_bits_truncate(call.value(access).unwrap_or(0) as u32);
        let writes = access.contains(Access::LOCAL_WRITE);
        ensure(writes || !access.contains(Access::REMOTE_WRITE), Errno::INVAL)?;
        let memory = self.user_memory(call, (call.value(addr)?, call.value(len)?), writes)?;
        let pinned = pinned_by(memory);
        self.check_limits(call, Kind::Umem, pinned)?;
        let handle = self.add(Object { memory, pinned, ..Object::new(Kind::Umem, call, 0) });
        call.reply_handle(HANDLE, handle.into());
        call.reply(id, handle);
        Ok(())
    }

    fn umem(&self, call: &Call, (id, offset): Place, len: u64) -> Answer<Extent> {
        let memory = self.objects[self.numbered(call, Kind::Umem, id)?].memory;
        let fits = offset.checked_add(len).is_some_and(|end| end <= memory.len);
        require(fits, "a ring or a doorbell record runs past the end of its umem")?;
        Ok(Extent::new(memory.space, memory.addr + offset, len))
    }

    pub(super) fn umem_ring(
        &self,
        call: &Call,
        at: Place,
        count: u32,
        stride: u32,
    ) -> Answer<Ring> {
        let memory = self.umem(call, at, u64::from(count) * u64::from(stride))?;
        Ok(Ring { memory, count, stride })
    }

    pub(super) fn umem_dbrec(&self, call: &Call, at: Place) -> Answer<Extent> {
        let record = self.umem(call, at, 8)?;
        require(record.addr.is_multiple_of(4), "the doorbell record is misaligned")?;
        Ok(record)
    }
}
