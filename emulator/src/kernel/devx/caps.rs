//! What the firmware says of the device and its ports.

use super::format::{Answer, Field, Fields, OP_MOD, reply_with, require};
use crate::config::{Atomics, Feature};
use crate::kernel::call::Call;
use crate::kernel::{Host, Kernel, limits};
use crate::nic::device::clock::CLOCK_KHZ;
use crate::nic::fabric::port::PortId;
use crate::nic::memory::keys::MAX_INDIRECTION;
use crate::nic::queue::compression::MAX_RUN;
use crate::nic::queue::rq::MAX_RQ_STRIDE;
use crate::nic::queue::tag_list::MAX_TAGS;
use crate::nic::queue::uar::HALF_BYTES;

impl<H: Host> Kernel<H> {
    /// Every other group of capabilities is all zeros.
    pub(super) fn query_hca_cap(&self, command: Fields) -> Vec<u8> {
        const GENERAL: u32 = 0;
        const ATOMIC: u32 = 3;
        // The lowest bit chooses between current and greatest values, which are the same here.
        let fields = match command.get(OP_MOD) >> 1 {
            GENERAL => [self.general_caps(), self.queue_caps()].concat(),
            ATOMIC => self.atomic_caps(),
            _ => Vec::new(),
        };
        reply_with(0x80, &fields)
    }

    pub(super) fn query_lag(&self) -> Vec<u8> {
        const LAG_STATE: Field = Field(0x1d, 3);
        reply_with(0x40, &[(LAG_STATE, self.nic.config.bond.into())])
    }

    pub(super) fn query_vport(&self, call: &Call, command: Fields) -> Answer<Vec<u8>> {
        const PORT_NUM: Field = Field(0x4c, 4);
        // A device with one port takes 0 for it.
        let number = command.get(PORT_NUM).max(1) as u8;
        require(self.nic.config.has_port(number), "there is no such port")?;
        let id = PortId { device: self.device(call), number };
        let port = self.nic.port(id);
        let (state, physical_state) = if port.up { (4, 5) } else { (1, 3) };
        let fields = [
            (Field(0x103, 1), port.needs_grh.into()),     // grh_required
            (Field(0x110, 4), physical_state),            // port_physical_state
            (Field(0x118, 4), state),                     // port_state
            (Field(0x11c, 4), state),                     // vport_state
            (Field(0x180, 32), (id.guid() >> 32) as u32), // port_guid
            (Field(0x1a0, 32), id.guid() as u32),
            (Field(0x300, 16), port.lid.into()), // lid
            (Field(0x320, 16), (!port.is_ethernet()).into()), // sm_lid
        ];
        Ok(reply_with(0x80, &fields))
    }

    /// The fields of `cmd_hca_cap` that say which objects a command can make, and how large.
    fn queue_caps(&self) -> Vec<(Field, u32)> {
        let config = &self.nic.config;
        let if_has = |feature, value| if config.has(feature) { value } else { 0 };
        let tags = |value| if_has(Feature::TagMatching, value);
        let (objects, ring) = (limits::OBJECTS.ilog2(), limits::RING.ilog2());
        vec![
            (Field(0x80, 8), ring),                              // log_max_srq_sz
            (Field(0x88, 8), ring),                              // log_max_qp_sz
            (Field(0x9b, 5), objects),                           // log_max_qp
            (Field(0xab, 5), objects),                           // log_max_srq
            (Field(0xc8, 8), limits::CQ_RING.ilog2()),           // log_max_cq_sz
            (Field(0xdb, 5), objects),                           // log_max_cq
            (Field(0xea, 6), objects),                           // log_max_mkey
            (Field(0x108, 1), if_has(Feature::IndirectKeys, 1)), // fixed_buffer_size
            (Field(0x215, 1), 1),                                // sctr_data_cqe
            (Field(0x21d, 1), config.is_ethernet().into()),      // roce
            (Field(0x220, 1), 1),                                // cq_oi
            (Field(0x23d, 3), 7),                                // ud, uc, rc
            (Field(0x260, 1), config.write_combining.into()),    // bf
            (Field(0x26b, 5), (2 * HALF_BYTES).ilog2()),         // log_bf_reg_size
            (Field(0x27c, 4), if config.bond { 2 } else { 0 }),  // num_lag_ports
            (Field(0x290, 16), config.max_wqe_size),             // max_wqe_sz_sq
            (Field(0x2b0, 16), MAX_RQ_STRIDE),                   // max_wqe_sz_rq
            (Field(0x32b, 5), objects),                          // log_max_pd
            (Field(0x383, 5), objects),                          // log_max_rmp
            (Field(0x3db, 5), ring),                             // log_max_wq_sz
            (Field(0x5f0, 2), tags(3)),                          // tag_matching, rndv_offload_rc
            (Field(0x5f3, 5), tags((MAX_TAGS + 1).ilog2())),     // log_tag_matching_list_sz
            (Field(0x5fb, 5), tags(objects)),                    // log_max_xrq
        ]
    }

    /// Its other fields that are not zero.
    fn general_caps(&self) -> Vec<(Field, u32)> {
        let config = &self.nic.config;
        let if_has = |feature, value| if config.has(feature) { value } else { 0 };
        let log_klms = if_has(Feature::IndirectKeys, limits::KLM_LIST.ilog2());
        let log_dc_depth = if_has(Feature::Dc, config.dc_read_depth.ilog2());
        let khz = if_has(Feature::Timestamps, CLOCK_KHZ as u32);
        let compression = |value| if_has(Feature::CqeCompression, value);
        vec![
            (Field(0x100, 8), MAX_INDIRECTION),             // max_indirection
            (Field(0x11a, 6), log_klms),                    // log_max_klm_list_size
            (Field(0x12a, 6), log_dc_depth),                // log_max_ra_req_dc
            (Field(0x13a, 6), log_dc_depth),                // log_max_ra_res_dc
            (Field(0x14a, 6), limits::RD_ATOMIC.ilog2()),   // log_max_ra_req_qp
            (Field(0x15a, 6), limits::RD_ATOMIC.ilog2()),   // log_max_ra_res_qp
            (Field(0x1b6, 2), config.is_ethernet().into()), // port_type
            (Field(0x1b8, 8), config.ports.into()),         // num_ports
            (Field(0x1c3, 5), config.max_message.ilog2()),  // log_max_msg
            (Field(0x1fc, 4), 1),                           // cqe_version
            (Field(0x200, 1), 1),                           // compact_address_vector
            (Field(0x21a, 1), if_has(Feature::Dc, 1)),      // dct
            (Field(0x21e, 1), (config.atomics != Atomics::Absent).into()), // atomic
            (Field(0x4e0, 32), khz),                        // device_frequency_khz
            (Field(0x5be, 2), compression(3)),              // cqe_compression_128b, cqe_compression
            (Field(0x5d0, 16), compression(MAX_RUN)),       // cqe_compression_max_num
        ]
    }

    /// The fields of `atomic_caps` that are not zero.
    fn atomic_caps(&self) -> Vec<(Field, u32)> {
        let config = &self.nic.config;
        // Compare-and-swap and fetch-and-add, then their masked forms; sizes are bits too.
        let (operations, sizes) = match config.atomics {
            Atomics::Absent => (0, 0),
            _ if config.has(Feature::MaskedAtomics) => (0xf, 4 | 8),
            _ => (0x3, 8),
        };
        let host_order_replies = (Field(0x40, 2), (config.atomics == Atomics::HostOrder).into());
        let operations = (Field(0x90, 16), operations);
        let (size_qp, size_dc) = ((Field(0xb0, 16), sizes), (Field(0xd0, 16), sizes));
        vec![host_order_replies, operations, size_qp, size_dc]
    }
}
