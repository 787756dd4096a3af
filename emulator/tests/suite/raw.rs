//! Writing WQEs and doorbells by hand, on a QP that libmlx5 has exported.

use mlx5_hwdefs::{CtrlFlags, CtrlSeg, DataSeg, Opcode, RaddrSeg};

use crate::pair::End;

/// A QP's rings, to write to directly.
pub(crate) struct Raw<'a> {
    pub end: &'a End,
    pub dbrec: u64,
    sq: u64,
    pub blocks: u32,
    pub rq: u64,
    pub entries: u32,
    register: u64,
}

impl<'a> Raw<'a> {
    pub(crate) fn new(end: &'a End) -> Self {
        let [dbrec, sq, blocks, rq, entries, register] = end.verbs.call("export_qp", &[end.qp]);
        Self { end, dbrec, sq, blocks: blocks as u32, rq, entries: entries as u32, register }
    }

    /// A signalled write of 8 bytes, in one block.
    pub(crate) fn write(&self, index: u16) -> Vec<u8> {
        let End { qpn, buffer, key, peer, .. } = *self.end;
        let ctrl = CtrlSeg::new(Opcode::RDMA_WRITE, index, qpn, 3, CtrlFlags::SIGNALED, 0);
        let (raddr, data) =
            (RaddrSeg::new(peer.buffer, peer.key as u32), DataSeg::new(buffer, 8, key as u32));
        [ctrl.to_bytes(), raddr.to_bytes(), data.to_bytes(), [0; 16]].concat()
    }

    pub(crate) fn place(&self, index: u16, wqe: &[u8]) {
        self.end.verbs.poke(self.sq + u64::from(u32::from(index) % self.blocks) * 64, wqe);
    }

    pub(crate) fn publish(&self, producer: u32) {
        self.end.verbs.poke(self.dbrec + 4, &producer.to_be_bytes());
    }

    pub(crate) fn ring(&self, half: u64, doorbell: &[u8]) {
        self.end.verbs.poke(self.register + 256 * half, doorbell);
    }

    /// Posts a WQE of one block properly, with `doorbell` in the first half.
    pub(crate) fn post(&self, index: u16, wqe: &[u8], doorbell: &[u8]) {
        self.place(index, wqe);
        self.publish(u32::from(index) + 1);
        self.ring(0, doorbell);
    }
}
