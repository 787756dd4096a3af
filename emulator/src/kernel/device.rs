//! Contexts, UAR pages, and the attributes of a device.

use rustix::io::{Errno, Result};

use super::abi::{self, CORE_OUT, DRIVER_NS, UHW_IN, UHW_OUT};
use super::call::{Call, ensure};
use super::objects::{Kind, Object};
use super::{Host, Kernel, identity, limits, paging, rss};
use crate::config::{Atomics, Feature};
use crate::nic::device::clock::{CLOCK_KHZ, CLOCK_OFFSET};
use crate::nic::fabric::frame::MAX_TSO;
use crate::nic::fabric::port::PortId;
use crate::nic::fabric::rss::HashFields;
use crate::nic::memory::keys::NULL_KEY;
use crate::nic::queue::compression::MAX_RUN;
use crate::nic::queue::rq::MAX_RQ_STRIDE;
use crate::nic::queue::tag_list::{MAX_RENDEZVOUS_HEADER, MAX_TAGS};
use crate::nic::queue::uar::{HALF_BYTES, UAR_BYTES, Uar};

/// How far apart UAR pages lie in the device file: a whole page on any system.
const UAR_SPACING: u64 = 1 << 16;
/// Where the first lies: beyond the pages of the clock, on any system.
pub(crate) const FIRST_UAR: u64 = 1 << 28;
/// A set of QP types.
const RAW_PACKET_QPS: u32 = 1 << 8;

impl<H: Host> Kernel<H> {
    pub(super) fn get_context(&mut self, call: &mut Call) -> Result<()> {
        const NUM_COMP_VECTORS: u16 = 0;
        const CORE_SUPPORT: u16 = 1;
        const OPTIONAL_MR_ACCESS: u64 = 1;
        const LIB_CAP_DYN_UAR: u64 = 2;
        const UHW_QUERY_DEVICE_AND_CREATE_AH: u8 = 3;
        const CORE_CLOCK_OFFSET: u32 = 1;
        const DUMP_FILL_MKEY: u32 = 1 << 1;
        const MKEY_UPDATE_TAG: u32 = 1 << 5;
        const INLINE_NONE: u8 = 1;
        const INLINE_L2: u8 = 2;

        let request: abi::AllocUcontext = call.input(UHW_IN)?;
        // The one flag asks for DEVX. If it is refused, libmlx5 tries again without it.
        ensure(request.flags <= self.nic.config.has(Feature::Devx).into(), Errno::OPNOTSUPP)?;
        let is_recent = request.lib_caps & LIB_CAP_DYN_UAR != 0 && request.max_cqe_version > 0;
        ensure(is_recent, Errno::OPNOTSUPP)?;
        ensure(!self.contexts[call.context].open, Errno::INVAL)?;
        let timestamps = self.nic.config.has(Feature::Timestamps);
        if timestamps {
            self.map_clock(call.context)?;
        }
        let context = &mut self.contexts[call.context];
        (context.open, context.devx) = (true, request.flags != 0);
        let config = &self.nic.config;
        let response = abi::AllocUcontextResp {
            qp_tab_size: 1 << 18,
            bf_reg_size: if config.write_combining { 2 * HALF_BYTES as u32 } else { 0 },
            cache_line_size: 64,
            max_sq_desc_sz: config.max_wqe_size as u16,
            max_rq_desc_sz: MAX_RQ_STRIDE as u16,
            max_send_wqebb: limits::RING,
            max_recv_wr: limits::RING,
            max_srq_recv_wr: limits::RING,
            num_ports: config.ports.into(),
            response_length: size_of::<abi::AllocUcontextResp>() as u32,
            comp_mask: MKEY_UPDATE_TAG
                | DUMP_FILL_MKEY
                | if timestamps { CORE_CLOCK_OFFSET } else { 0 },
            dump_fill_mkey: NULL_KEY,
            hca_core_clock_offset: CLOCK_OFFSET as u64,
            clock_info_versions: timestamps.into(),
            eth_min_inline: if config.inline_headers { INLINE_L2 } else { INLINE_NONE },
            cqe_version: 1,
            cmds_supp_uhw: UHW_QUERY_DEVICE_AND_CREATE_AH,
            ..Default::default()
        };
        call.reply(NUM_COMP_VECTORS, limits::COMP_VECTORS);
        call.reply(CORE_SUPPORT, OPTIONAL_MR_ACCESS);
        call.reply(UHW_OUT, response);
        Ok(())
    }

    /// Fills the pages of the device file that libmlx5 maps to read the clock. It finds each by a
    /// command, in the second byte of the page's number.
    fn map_clock(&mut self, context: u32) -> Result<()> {
        const CORE_CLOCK: u64 = 5;
        const CLOCK_INFO: u64 = 7;
        let page_size = self.host.page_size();
        let mut map = |command: u64| self.host.map_uar(context, (command << 8) * page_size);
        let (counter, info) = (map(CORE_CLOCK)?, map(CLOCK_INFO)?);
        self.nic.clock.attach(context, counter, info);
        Ok(())
    }

    pub(super) fn alloc_uar(&mut self, call: &mut Call) -> Result<()> {
        let [handle_id, kind, mmap_offset, mmap_length, page_id] =
            [0, 1, 2, 3, 4].map(|id| DRIVER_NS + id);
        let write_combining = match call.value(kind)? {
            0 if self.nic.config.write_combining => true,
            1 => false,
            _ => return Err(Errno::OPNOTSUPP),
        };
        self.check_limits(call, Kind::Uar, 0)?;
        let device = self.device(call);
        if let Some(pages) = self.nic.config.uar_pages {
            let taken = self.nic.uars.iter().filter(|(_, page)| page.device == device).count();
            ensure(taken < pages as usize, Errno::NOMEM)?;
        }
        // No offset is used twice, since the program may still have the old page mapped.
        let offset = FIRST_UAR + self.contexts[call.context].uars * UAR_SPACING;
        let memory = self.host.map_uar(call.context, offset)?;
        self.contexts[call.context].uars += 1;
        let page = self.nic.uars.insert(|_| Uar::new(memory, device, write_combining));
        let handle = self.add(Object::new(Kind::Uar, call, page));
        call.reply_handle(handle_id, handle.into());
        call.reply(mmap_offset, offset);
        call.reply(mmap_length, UAR_BYTES as u32);
        call.reply(page_id, page);
        Ok(())
    }

    pub(super) fn query_device(&mut self, call: &mut Call) -> Result<()> {
        // Port-active events, a system image GUID, and RNR NAKs.
        const CAP_FLAGS: u32 = 1 << 10 | 1 << 11 | 1 << 12;
        const WINDOWS_OF_TYPES_1_AND_2B: u32 = 1 << 17 | 1 << 24;
        const XRC: u32 = 1 << 20;
        const RAW_IP_CSUM: u32 = 1 << 26;
        const MANAGED_FLOW_STEERING: u32 = 1 << 29;
        const RAW_PACKET_CAP_IP_CSUM: u32 = 1 << 2;
        let config = &self.nic.config;
        let if_has = |feature, value| if config.has(feature) { value } else { 0 };
        let device_cap_flags = CAP_FLAGS
            | if_has(Feature::Windows, WINDOWS_OF_TYPES_1_AND_2B)
            | if_has(Feature::Xrc, XRC)
            | if_has(Feature::ChecksumOffload, RAW_IP_CSUM)
            | if_has(Feature::RawEthernet, MANAGED_FLOW_STEERING);
        let guid = PortId { device: self.device(call), number: 1 }.guid().to_be();
        let max_sge = (config.max_wqe_size / 16 - 2).min(30);
        let atomics = matches!(config.atomics, Atomics::HostOrder | Atomics::BigEndianAdvertised);
        let [major, minor, build] = identity::FIRMWARE;
        let base = abi::QueryDeviceResp {
            fw_ver: major << 32 | minor << 16 | build,
            node_guid: guid,
            sys_image_guid: guid,
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            vendor_id: identity::VENDOR_OUI,
            vendor_part_id: identity::PCI_DEVICE,
            max_qp: limits::OBJECTS,
            max_qp_wr: limits::RING,
            device_cap_flags,
            max_sge,
            max_sge_rd: max_sge,
            max_cq: limits::OBJECTS,
            max_cqe: limits::CQ_RING - 1,
            max_mr: limits::OBJECTS,
            max_pd: limits::OBJECTS,
            max_qp_rd_atom: limits::RD_ATOMIC.into(),
            max_res_rd_atom: u32::from(limits::RD_ATOMIC) * limits::OBJECTS,
            max_qp_init_rd_atom: limits::RD_ATOMIC.into(),
            atomic_cap: atomics.into(),
            max_mw: if_has(Feature::Windows, limits::OBJECTS),
            max_mcast_grp: if_has(Feature::Multicast, limits::GROUPS),
            max_mcast_qp_attach: if_has(Feature::Multicast, limits::GROUP_QPS),
            max_total_mcast_qp_attach: if_has(
                Feature::Multicast,
                limits::GROUPS * limits::GROUP_QPS,
            ),
            max_ah: limits::OBJECTS,
            max_srq: limits::OBJECTS,
            max_srq_wr: limits::RING - 1,
            max_srq_sge: MAX_RQ_STRIDE / 16 - 1,
            max_pkeys: 1,
            local_ca_ack_delay: 16,
            phys_port_cnt: config.ports,
            ..Default::default()
        };
        let response = abi::ExQueryDeviceResp {
            base,
            response_length: size_of::<abi::ExQueryDeviceResp>().min(call.len(CORE_OUT)) as u32,
            odp_general_caps: if_has(Feature::OnDemandPaging, paging::GENERAL_CAPS).into(),
            odp_transport_caps: [paging::RC_CAPS, 0, paging::UD_CAPS, 0]
                .map(|caps| if_has(Feature::OnDemandPaging, caps)),
            xrc_odp_caps: if_has(Feature::OnDemandPaging, if_has(Feature::Xrc, paging::XRC_CAPS)),
            rss_caps: [RAW_PACKET_QPS, limits::OBJECTS, limits::RWQ_TABLE, 0]
                .map(|cap| if_has(Feature::Rss, cap)),
            max_wq_type_rq: if_has(Feature::Rss, limits::OBJECTS),
            timestamp_mask: if config.has(Feature::Timestamps) { u64::MAX >> 1 } else { 0 },
            hca_core_clock: if_has(Feature::Timestamps, CLOCK_KHZ as u32).into(),
            device_cap_flags_ex: device_cap_flags.into(),
            raw_packet_caps: if_has(Feature::ChecksumOffload, RAW_PACKET_CAP_IP_CSUM),
            // After the two limits come the flag for RC, the operations, and the SGEs of a tag.
            tm_caps: [MAX_RENDEZVOUS_HEADER, MAX_TAGS, 1, limits::RING, 1, 0]
                .map(|cap| if_has(Feature::TagMatching, cap)),
            ..Default::default()
        };
        call.reply(CORE_OUT, response);
        call.reply(UHW_OUT, self.offloads(call.len(UHW_OUT) as u32));
        Ok(())
    }

    /// The mlx5 part of a device's attributes.
    fn offloads(&self, response_length: u32) -> abi::Mlx5QueryDeviceResp {
        const EVERY_MINI_FORMAT: u32 = 7;
        const SUPPORT_EMPW: u32 = 1 << 2;
        const CQE_128B_COMP: u32 = 1;
        const CQE_128B_PAD: u32 = 1 << 1;
        const SCAT2CQE_DCT: u32 = 1 << 3;
        let if_has = |feature, value| if self.nic.config.has(feature) { value } else { 0 };
        abi::Mlx5QueryDeviceResp {
            response_length,
            max_tso: if_has(Feature::Tso, MAX_TSO),
            tso_supported_qpts: if_has(Feature::Tso, RAW_PACKET_QPS),
            rx_hash_fields_mask: if_has(Feature::Rss, HashFields::all().bits()).into(),
            rx_hash_function: [
                if_has(Feature::Rss, rss::TOEPLITZ.into()) as u8,
                0,
                0,
                0,
                0,
                0,
                0,
                0,
            ],
            cqe_comp_max_num: if_has(Feature::CqeCompression, MAX_RUN),
            cqe_comp_supported_format: if_has(Feature::CqeCompression, EVERY_MINI_FORMAT),
            support_multi_pkt_send_wqes: if_has(Feature::MultiPacketSend, SUPPORT_EMPW),
            flags: CQE_128B_PAD
                | if_has(Feature::CqeCompression, CQE_128B_COMP)
                | if_has(Feature::Dc, SCAT2CQE_DCT),
            ..Default::default()
        }
    }
}
