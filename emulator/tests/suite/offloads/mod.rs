//! What a card has beyond plain verbs, driven through upstream libmlx5. What libmlx5 has no call for
//! goes through `mlx5dv_wr_raw_wqe`.

mod clock;
mod compression;
mod dc;
mod ethernet;
mod keys;
mod lacking;
mod masked;
mod rss;
mod steering;

use mlx5_emulator::Nic;
use mlx5_hwdefs::{CtrlFlags, CtrlSeg, DS_BYTES, DataSeg, Opcode};
use mlx5_testkit::verbs::qp_type::{DRIVER, RAW_PACKET};
use mlx5_testkit::verbs::{RC, state};

use crate::pair::{DEFAULT, End};

impl End {
    /// Makes a QP with `mlx5dv_create_qp`, and forgets the last.
    fn new_dv_qp(&mut self, transport: u64, dc: [u64; 2]) -> Result<(), i32> {
        let args = [self.pd, self.cq, self.srq, transport, dc[0], dc[1]];
        let made = self.verbs.try_call("dv_qp", &args)?;
        (self.qp, self.qpn) = (made[0], made[1] as u32);
        Ok(())
    }

    /// Two connected RC ends that can post UMRs and raw WQEs.
    fn dv_pair() -> (Self, Self) {
        let (mut a, mut b) = (Self::new(DEFAULT), Self::new(DEFAULT));
        a.reconnect_dv(&mut b);
        (a, b)
    }

    fn reconnect_dv(&mut self, other: &mut Self) {
        self.new_dv_qp(RC, [0; 2]).unwrap();
        other.new_dv_qp(RC, [0; 2]).unwrap();
        self.connect(other, state::RTS);
        other.connect(self, state::RTS);
    }

    /// Posts a signalled WQE with these segments after its control segment.
    fn post_raw(&self, opcode: Opcode, opmod: u8, body: &[u8]) {
        let ds = 1 + body.len().div_ceil(DS_BYTES) as u8;
        let ctrl = CtrlSeg::new(opcode, 0, self.qpn, ds, CtrlFlags::SIGNALED, 0).with_opmod(opmod);
        let bytes = ctrl.to_bytes().into_iter().chain(body.iter().copied()).map(u64::from);
        self.verbs.run("raw_wqe", &[self.qp].into_iter().chain(bytes).collect::<Vec<_>>());
    }

    fn data_seg(&self, offset: u64, len: usize) -> [u8; DS_BYTES] {
        DataSeg::new(self.buffer + offset, len as u32, self.key as u32).to_bytes()
    }

    /// Runs the NIC through any retries, and returns the status of the one completion.
    #[track_caller]
    fn outcome(&self, nic: &Nic) -> u64 {
        nic.advance(std::time::Duration::from_secs(5));
        let [status] = self.statuses()[..] else { panic!("there was not one completion") };
        status
    }
}
