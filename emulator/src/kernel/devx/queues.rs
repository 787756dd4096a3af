//! Creating CQs, and the two kinds of shared receive queue: RMPs, and XRQs that match tags.

use mlx5_hwdefs::DS_BYTES;

use super::format::{Answer, Field, Fields, require, supported};
use crate::config::{Feature, trace};
use crate::kernel::call::Call;
use crate::kernel::objects::{Kind, Object};
use crate::kernel::{Host, Kernel, limits};
use crate::nic::queue::cq::{CqSpec, MiniFormat};
use crate::nic::queue::rq::{MAX_RQ_STRIDE, RecvQueue, Srq};
use crate::nic::queue::tag_list::{MAX_TAGS, TagList};

impl<H: Host> Kernel<H> {
    pub(super) fn create_devx_cq(&mut self, call: &Call, command: Fields) -> Answer<u32> {
        const CQ_UMEM_OFFSET: usize = 0x280;
        const CQ_UMEM_ID: Field = Field(0x2c0, 32);
        const CQE_SZ: Field = Field(0x8, 3);
        const CC: Field = Field(0xb, 1);
        const OI: Field = Field(0xe, 1);
        const CQE_COMP_EN: Field = Field(0x11, 1);
        const MINI_CQE_RES_FORMAT: Field = Field(0x12, 2);
        const CQE_COMP_LAYOUT: Field = Field(0x19, 7);
        const DBR_UMEM_ID: Field = Field(0x20, 32);
        const LOG_CQ_SIZE: Field = Field(0x63, 5);
        const UAR_PAGE: Field = Field(0x68, 24);
        const C_EQN: Field = Field(0xb8, 8);
        const DBR_ADDR: usize = 0x1c0;

        let cqc = command.at(0x80);
        supported(!cqc.has(CC) && !cqc.has(CQE_COMP_LAYOUT))?;
        supported(!cqc.has(CQE_COMP_EN) || self.nic.config.has(Feature::CqeCompression))?;
        let (count, size) = (1 << cqc.get(LOG_CQ_SIZE), cqc.get(CQE_SZ));
        require(count <= limits::CQ_RING && size <= 2, "the CQ or its entries are too large")?;
        require(super::events::is_eqn(cqc.get(C_EQN)), "there is no such EQ")?;
        let at = (command.get(CQ_UMEM_ID), command.wide(CQ_UMEM_OFFSET));
        let (record_at, page) = ((cqc.get(DBR_UMEM_ID), cqc.wide(DBR_ADDR)), cqc.get(UAR_PAGE));
        let spec = CqSpec {
            ring: self.umem_ring(call, at, count, 64 << size.min(1))?,
            dbrec: self.umem_dbrec(call, record_at)?,
            page,
            ignore_overrun: cqc.has(OI),
            has_channel: true,
            padded: size == 2,
            compression: cqc.has(CQE_COMP_EN).then(|| match cqc.get(MINI_CQE_RES_FORMAT) {
                0 => MiniFormat::Hash,
                1 => MiniFormat::Checksum,
                _ => MiniFormat::ChecksumAndIndex,
            }),
        };
        let uses = vec![self.numbered(call, Kind::Uar, page)?, at.0, record_at.0];
        self.check_limits(call, Kind::Cq, 0)?;
        let ring = spec.ring;
        let cqn = self.nic.create_cq(spec);
        trace!(self.nic.config, "CQ {cqn:#x}: {ring:x?}");
        Ok(self.add(Object { uses, ..Object::new(Kind::Cq, call, cqn) }))
    }

    pub(super) fn create_rmp(&mut self, call: &Call, command: Fields) -> Answer<u32> {
        const STATE: Field = Field(0x8, 4);
        const BASIC_CYCLIC_RCV_WQE: Field = Field(0x20, 1);
        const READY: u32 = 1;
        let rmpc = command.at(0x100);
        require(rmpc.get(STATE) == READY, "an RMP starts ready")?;
        supported(!rmpc.has(BASIC_CYCLIC_RCV_WQE))?;
        self.create_shared_queue(call, rmpc.at(0x180), None)
    }

    pub(super) fn create_xrq(&mut self, call: &Call, command: Fields) -> Answer<u32> {
        const TOPOLOGY: Field = Field(0x14, 4);
        const CQN: Field = Field(0x48, 24);
        const DC: Field = Field(0x7f, 1);
        const LOG_MATCHING_LIST_SZ: Field = Field(0x100, 4);
        const TAG_MATCHING: u32 = 1;
        let xrqc = command.at(0x80);
        supported(xrqc.get(TOPOLOGY) == TAG_MATCHING && !xrqc.has(DC))?;
        supported(self.nic.config.has(Feature::TagMatching))?;
        let tags = (1 << xrqc.get(LOG_MATCHING_LIST_SZ)) - 1;
        require((1..=MAX_TAGS).contains(&tags), "the list of tags is empty or too long")?;
        self.create_shared_queue(call, xrqc.at(0x400), Some(TagList::new(xrqc.get(CQN), tags)))
    }

    fn create_shared_queue(
        &mut self,
        call: &Call,
        wq: Fields,
        tags: Option<TagList>,
    ) -> Answer<u32> {
        const WQ_TYPE: Field = Field(0, 4);
        const WQ_SIGNATURE: Field = Field(0x4, 1);
        const PD: Field = Field(0x48, 24);
        const DBR_ADDR: usize = 0x80;
        const LOG_WQ_STRIDE: Field = Field(0x10c, 4);
        const LOG_WQ_SZ: Field = Field(0x11b, 5);
        const DBR_UMEM_ID: Field = Field(0x140, 32);
        const WQ_UMEM_ID: Field = Field(0x160, 32);
        const WQ_UMEM_OFFSET: usize = 0x180;
        const CYCLIC: u32 = 1;

        // The other types are for multi-packet receives.
        supported(wq.get(WQ_TYPE) <= CYCLIC && !wq.has(WQ_SIGNATURE))?;
        let (count, stride) = (1 << wq.get(LOG_WQ_SZ), 1 << wq.get(LOG_WQ_STRIDE));
        let stride_fits = (2 * DS_BYTES as u32..=MAX_RQ_STRIDE).contains(&stride);
        require(count <= limits::RING && stride_fits, "the ring or its stride is out of range")?;
        let at = (wq.get(WQ_UMEM_ID), wq.wide(WQ_UMEM_OFFSET));
        let record_at = (wq.get(DBR_UMEM_ID), wq.wide(DBR_ADDR));
        let ring = self.umem_ring(call, at, count, stride)?;
        let dbrec = self.umem_dbrec(call, record_at)?;
        let pd = self.numbered(call, Kind::Pd, wq.get(PD))?;
        let mut uses = vec![pd, at.0, record_at.0];
        if let Some(tags) = &tags {
            uses.push(self.numbered(call, Kind::Cq, tags.cq)?);
        }
        self.check_limits(call, Kind::Srq, 0)?;
        let queue = match wq.get(WQ_TYPE) {
            CYCLIC => RecvQueue::cyclic(ring, dbrec),
            _ => RecvQueue::shared(ring, dbrec),
        };
        let srqn = self.nic.srqs.insert(|_| Srq { pd, queue, tags, xrc: None });
        trace!(self.nic.config, "SRQ {srqn:#x}: {ring:x?}");
        Ok(self.add(Object { uses, ..Object::new(Kind::Srq, call, srqn) }))
    }
}
