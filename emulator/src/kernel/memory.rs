//! Protection domains, MRs, windows and address handles.

use rustix::io::{Errno, Result};

use super::abi::{self, CORE_IN, CORE_OUT, UHW_OUT};
use super::call::{Call, ensure};
use super::objects::{Kind, Object, pinned_by};
use super::{Host, Kernel};
use crate::config::{Feature, trace};
use crate::nic::fabric::port::mac_of;
use crate::nic::memory::access::{Access, Span};
use crate::nic::memory::dma::{Extent, Space};
use crate::nic::memory::indirect::Indirect;
use crate::nic::memory::keys::Mr;

/// Access flags that a kernel may ignore.
const OPTIONAL_ACCESS: u32 = 0x3ff0_0000;

/// Whether the device may write the memory, and so needs it mapped for writing.
fn is_written(access: Access) -> bool {
    access.intersects(Access::LOCAL_WRITE | Access::MW_BIND)
}

impl<H: Host> Kernel<H> {
    pub(super) fn alloc_pd(&mut self, call: &mut Call) -> Result<()> {
        self.check_limits(call, Kind::Pd, 0)?;
        let handle = self.add(Object::new(Kind::Pd, call, 0));
        call.reply(CORE_OUT, handle);
        call.reply(UHW_OUT, handle);
        Ok(())
    }

    fn access(&self, flags: u32) -> Result<Access> {
        let access = Access::from_bits_truncate(flags);
        ensure(flags & !access.bits() & !OPTIONAL_ACCESS == 0, Errno::INVAL)?;
        let peer_writes = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        ensure(!peer_writes || access.contains(Access::LOCAL_WRITE), Errno::INVAL)?;
        let relaxed = access.contains(Access::RELAXED_ORDERING);
        ensure(!relaxed || self.nic.config.relaxed_ordering, Errno::INVAL)?;
        let pages = self.nic.config.has(Feature::OnDemandPaging);
        ensure(pages || !access.contains(Access::ON_DEMAND), Errno::OPNOTSUPP)?;
        Ok(access)
    }

    /// The memory of an MR, and the bytes that it pins. Memory on demand need not be mapped yet.
    fn mr_memory(&self, call: &Call, span: Span, access: Access) -> Result<(Extent, u64)> {
        if access.contains(Access::ON_DEMAND) {
            let (addr, len) = span;
            ensure(len > 0 && addr.checked_add(len).is_some(), Errno::INVAL)?;
            return Ok((Extent::new(call.space, addr, len), 0));
        }
        let memory = self.user_memory(call, span, is_written(access))?;
        Ok((memory, pinned_by(memory)))
    }

    fn new_mr(&self, pd: u32, access: Access, iova: u64, memory: Extent) -> Result<Mr> {
        // The device translates whole pages, so both addresses share their offset in one.
        ensure((iova ^ memory.addr).is_multiple_of(self.host.page_size()), Errno::INVAL)?;
        iova.checked_add(memory.len).ok_or(Errno::INVAL)?;
        Ok(Mr { pd, access, iova, memory, is_cold: access.contains(Access::ON_DEMAND) })
    }

    /// Returns the handle and the key.
    fn add_mr(&mut self, call: &Call, mr: Mr, pinned: u64) -> Result<(u32, u32)> {
        self.check_limits(call, Kind::Mr, pinned)?;
        let key = self.nic.keys.insert(mr);
        let Mr { pd, access, iova, memory: Extent { len, .. }, .. } = mr;
        trace!(self.nic.config, "key {key:#x}: {len} bytes at {iova:#x}, PD {pd:#x}, {access:?}");
        let object = Object { uses: vec![pd], pinned, ..Object::new(Kind::Mr, call, key) };
        Ok((self.add(object), key))
    }

    pub(super) fn reg_mr(&mut self, call: &mut Call) -> Result<()> {
        let command: abi::RegMr = call.input(CORE_IN)?;
        let (pd, access) =
            (self.lookup(call, Kind::Pd, command.pd_handle)?, self.access(command.access_flags)?);
        let (memory, pinned) = self.mr_memory(call, (command.start, command.length), access)?;
        let mr = self.new_mr(pd, access, command.hca_va, memory)?;
        let (handle, key) = self.add_mr(call, mr, pinned)?;
        call.reply(CORE_OUT, [handle, key, key]);
        Ok(())
    }

    pub(super) fn rereg_mr(&mut self, call: &mut Call) -> Result<()> {
        const TRANSLATION: u32 = 1;
        const PD: u32 = 2;
        const ACCESS: u32 = 4;
        let command: abi::ReregMr = call.input(CORE_IN)?;
        let key = self.lookup(call, Kind::Mr, command.mr_handle)?;
        let old = *self.nic.keys.mr(key);
        let known = TRANSLATION | PD | ACCESS;
        ensure(command.flags != 0 && command.flags & !known == 0, Errno::INVAL)?;
        ensure(old.memory.space == call.space, Errno::OPNOTSUPP)?;
        let changes = |flag| command.flags & flag != 0;
        let pd = if changes(PD) { self.lookup(call, Kind::Pd, command.pd_handle)? } else { old.pd };
        let access = if changes(ACCESS) { self.access(command.access_flags)? } else { old.access };
        let (range, iova) = if changes(TRANSLATION) {
            ((command.start, command.length), command.hca_va)
        } else {
            ((old.memory.addr, old.memory.len), old.iova)
        };
        let (memory, pinned) = self.mr_memory(call, range, access)?;
        let mr = self.new_mr(pd, access, iova, memory)?;
        let more = pinned.saturating_sub(self.objects[command.mr_handle].pinned);
        self.check_memlock(call.space, more)?;

        *self.nic.keys.mr(key) = mr;
        self.objects[old.pd].users -= 1;
        self.objects[pd].users += 1;
        self.objects[command.mr_handle].uses = vec![pd];
        self.repin(command.mr_handle, pinned);
        call.reply(CORE_OUT, [key, key]);
        Ok(())
    }

    pub(super) fn reg_dmabuf_mr(&mut self, call: &mut Call) -> Result<()> {
        let [handle_id, pd, offset, length, iova, fd, access, lkey, rkey] =
            std::array::from_fn(|id| id as u16);
        let pd = call.handle(pd).and_then(|handle| self.lookup(call, Kind::Pd, handle))?;
        let flags = call.value(access)?;
        let remote = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let allowed = Access::LOCAL_WRITE | remote | Access::RELAXED_ORDERING;
        ensure(flags & !u64::from(allowed.bits()) == 0, Errno::INVAL)?;
        let access = self.access(flags as u32)?;
        let (offset, length, iova) = (call.value(offset)?, call.value(length)?, call.value(iova)?);
        let (file, size) = self.host.open_file(call.value(fd)? as i32, is_written(access))?;
        let space = Space(self.nic.dma.spaces.insert(|_| file));
        let inside = length > 0 && offset.checked_add(length).is_some_and(|end| end <= size);
        let added = (inside.then(|| Extent::new(space, offset, length)).ok_or(Errno::INVAL))
            .and_then(|memory| self.new_mr(pd, access, iova, memory))
            .and_then(|mr| self.add_mr(call, mr, 0));
        let (handle, key) = added.inspect_err(|_| _ = self.nic.dma.spaces.remove(space.0))?;
        call.reply_handle(handle_id, handle.into());
        call.reply(lkey, key);
        call.reply(rkey, key);
        Ok(())
    }

    /// Returns the handle and the key.
    pub(super) fn add_indirect(
        &mut self,
        call: &Call,
        kind: Kind,
        pd: u32,
        key: Indirect,
    ) -> Result<(u32, u32)> {
        self.check_limits(call, kind, 0)?;
        let key = self.nic.keys.insert_indirect(key);
        trace!(self.nic.config, "key {key:#x}: a free {kind:?}, PD {pd:#x}");
        Ok((self.add(Object { uses: vec![pd], ..Object::new(kind, call, key) }), key))
    }

    pub(super) fn alloc_mw(&mut self, call: &mut Call) -> Result<()> {
        // One KLM, padded to a block.
        const LIST_DS: u32 = 4;
        // Not zero, so that a driver that forgets the low byte is caught.
        const LOW_BYTE: u8 = 0x5a;
        let command: abi::AllocMw = call.input(CORE_IN)?;
        let pd = self.lookup(call, Kind::Pd, command.pd_handle)?;
        ensure(self.nic.config.has(Feature::Windows), Errno::OPNOTSUPP)?;
        ensure(matches!(command.mw_type, 1 | 2), Errno::INVAL)?;
        let window = Indirect::new(pd, LOW_BYTE, LIST_DS, command.mw_type == 2);
        let (handle, key) = self.add_indirect(call, Kind::Mw, pd, window)?;
        call.reply(CORE_OUT, [handle, key]);
        Ok(())
    }

    pub(super) fn create_ah(&mut self, call: &mut Call) -> Result<()> {
        let command: abi::CreateAh = call.input(CORE_IN)?;
        let pd = self.lookup(call, Kind::Pd, command.pd_handle)?;
        let abi::CreateAh { dgid, sgid_index, is_global, port_num, .. } = command;
        let dest = abi::QpDest { dgid, sgid_index, is_global, port_num, ..Default::default() };
        self.path(call, &dest)?;
        self.resolve(call, &dest)?;
        self.check_limits(call, Kind::Ah, 0)?;
        let handle = self.add(Object { uses: vec![pd], dest, ..Object::new(Kind::Ah, call, 0) });
        call.reply(CORE_OUT, handle);
        let (response_length, dmac) =
            (size_of::<abi::Mlx5CreateAhResp>() as u32, mac_of(dgid.into()));
        call.reply(UHW_OUT, abi::Mlx5CreateAhResp { response_length, dmac, ..Default::default() });
        Ok(())
    }
}
