//! Creating and changing CQs and SRQs.

use mlx5_hwdefs::DS_BYTES;
use rustix::io::{Errno, Result};

use super::abi::{self, CORE_IN, CORE_OUT, UHW_IN, UHW_OUT};
use super::call::{Call, ensure};
use super::objects::{Kind, Object, pinned_by};
use super::{Host, Kernel, limits};
use crate::config::{Feature, trace};
use crate::nic::queue::Ring;
use crate::nic::queue::cq::{CqSpec, MiniFormat};
use crate::nic::queue::rq::{MAX_RQ_STRIDE, RecvQueue, Srq};
use crate::nic::queue::tag_list::{MAX_TAGS, TagList};

/// The SGEs of an SRQ entry follow its link segment.
fn srq_sges(ring: Ring) -> u32 {
    ring.stride / DS_BYTES as u32 - 1
}

impl<H: Host> Kernel<H> {
    fn cq_ring(&self, call: &Call, addr: u64, entries: u32, stride: u32) -> Result<Ring> {
        ensure(entries < limits::CQ_RING && matches!(stride, 64 | 128), Errno::INVAL)?;
        let ring = self.user_ring(call, addr, (entries + 1).next_power_of_two(), stride)?;
        self.user_memory(call, (addr, ring.memory.len), true).map(|_| ring)
    }

    pub(super) fn create_cq(&mut self, call: &mut Call, command: abi::ExCreateCq) -> Result<()> {
        const TIMESTAMP: u32 = 1;
        const IGNORE_OVERRUN: u32 = 2;
        const PAD_TO_128: u16 = 1;
        const UAR_PAGE_INDEX: u16 = 2;
        let abi::ExCreateCq { base: command, flags, .. } = command;
        let driver: abi::Mlx5CreateCq = call.input(UHW_IN)?;
        let (has, padded) =
            (|feature| self.nic.config.has(feature), driver.flags & PAD_TO_128 != 0);
        ensure(flags & !(TIMESTAMP | IGNORE_OVERRUN) == 0, Errno::OPNOTSUPP)?;
        ensure(flags & TIMESTAMP == 0 || has(Feature::Timestamps), Errno::OPNOTSUPP)?;
        ensure(driver.cqe_comp_en == 0 || has(Feature::CqeCompression), Errno::OPNOTSUPP)?;
        ensure(driver.flags & !(PAD_TO_128 | UAR_PAGE_INDEX) == 0, Errno::OPNOTSUPP)?;
        // libmlx5 names no page if there was none left when it opened the device.
        ensure(driver.flags & UAR_PAGE_INDEX != 0, Errno::INVAL)?;
        ensure(command.comp_vector < limits::COMP_VECTORS, Errno::INVAL)?;
        ensure(!padded || driver.cqe_size == 128, Errno::INVAL)?;
        let compression = match (driver.cqe_comp_en, driver.cqe_comp_res_format) {
            (0, _) => None,
            (_, 1) => Some(MiniFormat::Hash),
            (_, 2) => Some(MiniFormat::Checksum),
            (_, 4) => Some(MiniFormat::ChecksumAndIndex),
            _ => return Err(Errno::INVAL),
        };
        let channel = match command.comp_channel {
            ..0 => None,
            fd => {
                let channel = self.host.find_channel(fd);
                let own =
                    channel.filter(|channel| self.channels.get(channel) == Some(&call.context));
                Some(own.ok_or(Errno::BADF)?)
            }
        };
        let page = driver.uar_page_index.into();
        let uar = self.uar_handle(call, page)?;
        let ring = self.cq_ring(call, driver.buf_addr, command.cqe, driver.cqe_size)?;
        let (dbrec, pinned) = (self.user_dbrec(call, driver.db_addr)?, pinned_by(ring.memory));
        self.check_limits(call, Kind::Cq, pinned)?;

        let (ignore_overrun, has_channel) = (flags & IGNORE_OVERRUN != 0, channel.is_some());
        let spec = CqSpec { ring, dbrec, page, ignore_overrun, has_channel, padded, compression };
        let cqn = self.nic.create_cq(spec);
        trace!(self.nic.config, "CQ {cqn:#x}: {ring:x?}");
        let (object, user_handle) = (Object::new(Kind::Cq, call, cqn), command.user_handle);
        let handle = self.add(Object { uses: vec![uar], pinned, user_handle, channel, ..object });
        call.reply(CORE_OUT, [handle, ring.count - 1, 0, call.len(CORE_OUT) as u32]);
        call.reply(UHW_OUT, cqn);
        Ok(())
    }

    pub(super) fn resize_cq(&mut self, call: &mut Call) -> Result<()> {
        let abi::Handle { handle, argument: entries, .. } = call.input(CORE_IN)?;
        let driver: abi::Mlx5ResizeCq = call.input(UHW_IN)?;
        let cqn = self.lookup(call, Kind::Cq, handle)?;
        let ring = self.cq_ring(call, driver.buf_addr, entries, driver.cqe_size.into())?;
        self.check_memlock(call.space, pinned_by(ring.memory))?;
        ensure(entries > 0 && self.nic.resize_cq(cqn, ring), Errno::INVAL)?;
        self.repin(handle, pinned_by(ring.memory));
        call.reply(CORE_OUT, ring.count - 1);
        Ok(())
    }

    pub(super) fn create_srq(&mut self, call: &mut Call, command: abi::CreateXsrq) -> Result<()> {
        const BASIC: u32 = 0;
        const XRC: u32 = 1;
        const TAG_MATCHING: u32 = 2;
        let abi::CreateXsrq { user_handle, attr, max_num_tags, cq_handle, .. } = command;
        let (mut tags, mut xrc, mut uses) = (None, None, vec![attr.pd_handle]);
        match command.srq_type {
            BASIC => {}
            XRC => {
                xrc = Some(self.xrc_srq(call, &command)?);
                uses.extend([cq_handle, command.xrcd_handle]);
            }
            TAG_MATCHING if self.nic.config.has(Feature::TagMatching) => {
                let cqn = self.lookup(call, Kind::Cq, cq_handle)?;
                ensure((1..=MAX_TAGS).contains(&max_num_tags), Errno::INVAL)?;
                tags = Some(TagList::new(cqn, max_num_tags));
                uses.push(cq_handle);
            }
            _ => return Err(Errno::OPNOTSUPP),
        }
        let driver: abi::Mlx5CreateSrq = call.input(UHW_IN)?;
        let pd = self.lookup(call, Kind::Pd, attr.pd_handle)?;
        ensure(driver.flags == 0, Errno::OPNOTSUPP)?;
        ensure(attr.max_wr < limits::RING, Errno::INVAL)?;
        ensure(attr.max_sge < MAX_RQ_STRIDE / DS_BYTES as u32, Errno::INVAL)?;
        let count = (attr.max_wr + 1).next_power_of_two();
        let stride = (attr.max_sge.max(1) + 1).next_power_of_two() * DS_BYTES as u32;
        let ring = self.user_ring(call, driver.buf_addr, count, stride)?;
        let (dbrec, pinned) = (self.user_dbrec(call, driver.db_addr)?, pinned_by(ring.memory));
        self.check_limits(call, Kind::Srq, pinned)?;

        let queue = RecvQueue::shared(ring, dbrec);
        let srqn = self.nic.srqs.insert(|_| Srq { pd, queue, tags, xrc });
        trace!(self.nic.config, "SRQ {srqn:#x}: {ring:x?}");
        let object = Object::new(Kind::Srq, call, srqn);
        let handle = self.add(Object { uses, pinned, user_handle, ..object });
        call.reply(CORE_OUT, [handle, ring.count - 1, srq_sges(ring), srqn]);
        call.reply(UHW_OUT, srqn);
        Ok(())
    }

    pub(super) fn modify_srq(&mut self, call: &mut Call) -> Result<()> {
        const LIMIT: u32 = 2;
        let command: abi::ModifySrq = call.input(CORE_IN)?;
        let srqn = self.lookup(call, Kind::Srq, command.srq_handle)?;
        let queue = &mut self.nic.srqs[srqn].queue;
        // The only other attribute is the size, which mlx5 cannot change.
        ensure(command.attr_mask == LIMIT && command.srq_limit < queue.ring.count, Errno::INVAL)?;
        queue.limit = command.srq_limit;
        Ok(())
    }

    pub(super) fn query_srq(&mut self, call: &mut Call) -> Result<()> {
        let command: abi::Handle = call.input(CORE_IN)?;
        let queue = &self.nic.srqs[self.lookup(call, Kind::Srq, command.handle)?].queue;
        call.reply(CORE_OUT, [queue.ring.count - 1, srq_sges(queue.ring), queue.limit]);
        Ok(())
    }
}
