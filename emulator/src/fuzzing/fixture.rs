//! A context with one of everything, set up through the same ioctls that libibverbs makes.

use std::cell::RefMut;
use std::ops::Range;

use mlx5_hwdefs::{SrqNextSeg, Transport};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::Input;
use super::call::{CALL, DRIVER_REPLY, Part, REPLY, ioctl, legacy};
use super::guest::{BASE, Guest, Ram};
use crate::config::{Config, Feature, Gid};
use crate::kernel::Kernel;
use crate::kernel::abi::{self, Command, DRIVER_NS, UHW_IN};
use crate::nic::device::Health;
use crate::nic::fabric::port::{GidEntry, PortId};
use crate::nic::memory::dma::Space;
use crate::nic::stats::Objects;

/// The first address space that is added.
const SPACE: Space = Space(1);
/// Entries in each ring.
pub(super) const DEPTH: u32 = 16;
/// The stride of the RQs and the SRQ.
pub(super) const STRIDE: u32 = 64;
pub(super) const CQ_DEPTH: u32 = 64;
pub(super) const REGION_BYTES: u64 = 0x2000;
pub(super) const QKEY: u32 = 0x1111;
pub(super) const DC_KEY: u64 = 0x2222;

/// A queue, as its program sees it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Queue {
    pub handle: u32,
    pub number: u32,
    /// For a QP, the RQ; the SQ follows it.
    pub ring: u64,
    pub dbrec: u64,
}

impl Queue {
    pub(super) fn send_block(&self, position: u16) -> u64 {
        self.ring + u64::from(DEPTH * STRIDE) + u64::from(position) % u64::from(DEPTH) * 64
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Qp {
    pub transport: Transport,
    pub queue: Queue,
    /// Where its peer is in the fixture's list.
    pub peer: usize,
    pub srq: Option<Queue>,
    /// Whether it has a send queue. On DC, one without is the target.
    pub sends: bool,
}

pub(super) struct Fixture {
    pub kernel: Kernel<Guest>,
    pub context: u32,
    pub pd: u32,
    pub cq: Queue,
    pub srq: Queue,
    /// Pairs that are ready for traffic: RC, whose second is on the SRQ; UC; UD; DC. On Ethernet a
    /// pair of raw packet QPs follows; on InfiniBand, a command QP and a pair for tag matching.
    pub qps: Vec<Qp>,
    /// The handle and key of a window, and of an indirect key.
    pub indirect: Vec<(u32, u32)>,
    /// Handle, key and address. The first has every access flag, the second none.
    pub regions: Vec<(u32, u32, u64)>,
    /// All the memory that the NIC was given.
    pub given: Vec<Range<u64>>,
    /// The ioctls that built it.
    pub history: Vec<Vec<u8>>,
    /// Whether a setting, or something that has happened, may fail a valid call.
    pub disturbed: bool,
}

impl Fixture {
    pub(super) fn new(config: Config) -> Self {
        let mut kernel = Kernel::new(config, Guest::new());
        kernel.nic.dma.spaces.insert(|_| kernel.host.ram.clone());
        let (context, (cq, srq)) = (kernel.open_context(0, SPACE), Default::default());
        let (qps, indirect, regions, given, history) = Default::default();
        let mut this = Self {
            kernel,
            context,
            pd: 0,
            cq,
            srq,
            qps,
            indirect,
            regions,
            given,
            history,
            disturbed: false,
        };

        let request =
            abi::AllocUcontext { flags: 1, max_cqe_version: 1, lib_caps: 3, ..Default::default() };
        this.must(ioctl(0, 3, &[(UHW_IN, Part::Input(request.as_bytes()))]));
        this.must(ioctl(16, 0, &[(0, Part::Value(0))]));
        let uar = [(DRIVER_NS + 1, Part::Value(0)), (DRIVER_NS + 4, Part::Output(REPLY, 4))];
        let [page, ..] = this.must(ioctl(DRIVER_NS + 8, DRIVER_NS, &uar));
        [this.pd, ..] = this.must(legacy(Command::AllocPd, &[], &[]));
        for access_flags in [0xf, 0] {
            let (start, length, pd_handle) = (this.reserve(REGION_BYTES), REGION_BYTES, this.pd);
            let command =
                abi::RegMr { start, length, hca_va: start, pd_handle, access_flags, response: 0 };
            let [handle, key, ..] = this.must(legacy(Command::RegMr, command.as_bytes(), &[]));
            this.regions.push((handle, key, start));
        }
        this.create_indirect_keys();
        this.create_cq(page);
        this.srq = this.create_srq(0);
        this.create_qps(page);
        this
    }

    fn create_indirect_keys(&mut self) {
        let window = abi::AllocMw { pd_handle: self.pd, mw_type: 2, ..Default::default() };
        let [handle, key, ..] = self.must(legacy(Command::AllocMw, window.as_bytes(), &[]));
        // CREATE_MKEY: a free key for four KLMs, which a peer may invalidate.
        let mut command = [0u32; 20];
        [command[0], command[4], command[7], command[17]] =
            [0x200 << 16, 0x4000_8600, 1 << 24 | self.pd, 4].map(u32::to_be);
        let parts = [
            (DRIVER_NS, Part::Value(0)),
            (DRIVER_NS + 1, Part::Input(command.as_bytes())),
            (DRIVER_NS + 2, Part::Output(REPLY, 16)),
        ];
        let [_, _, index, _] = self.must(ioctl(DRIVER_NS + 1, DRIVER_NS, &parts));
        self.indirect = vec![(handle, key), (handle + 1, u32::from_be(index) << 8)];
    }

    fn create_qps(&mut self, page: u32) {
        use Transport::{Dc, Ethernet, Rc, Uc, Ud};
        let Config { bond, cautious, ref without_roce, .. } = self.kernel.nic.config;
        self.disturbed = bond || cautious || !without_roce.is_empty();
        let (srq, roce) = (Some(self.srq), self.kernel.nic.config.is_ethernet());
        let mut plan = vec![
            (Rc, 1, None, true),
            (Rc, 0, srq, true),
            (Uc, 3, None, true),
            (Uc, 2, None, true),
            (Ud, 5, None, true),
            (Ud, 4, None, true),
            (Dc, 7, None, true),
            (Dc, 6, srq, false),
        ];
        if roce {
            plan.extend([(Ethernet, 9, None, true), (Ethernet, 8, None, true)]);
        } else {
            let tagged = Some(self.create_srq(7));
            plan.extend([(Rc, 8, tagged, true), (Rc, 10, None, true), (Rc, 9, tagged, false)]);
        }
        for (transport, peer, srq, sends) in plan {
            let qp = Qp { transport, queue: Queue::default(), peer, srq, sends };
            let queue = self.create_qp(qp, page);
            self.qps.push(Qp { queue, ..qp });
        }
        (0..self.qps.len()).for_each(|which| self.connect(which));
        if roce {
            // Every layer is matched against, though no bit of it.
            for (kind, len) in [(0x20, 16), (0x30, 12), (0x31, 40), (0x40, 4), (0x41, 4)] {
                let (size, qp_handle) = (8 + 2 * len, self.qps[9].queue.handle);
                let rule = abi::CreateFlow {
                    qp_handle,
                    size,
                    num_of_specs: 1,
                    port: 1,
                    ..Default::default()
                };
                let spec = abi::FlowSpec { kind, size, reserved: 0 };
                let command = [rule.as_bytes(), spec.as_bytes(), &vec![0; 2 * usize::from(len)]];
                self.must(legacy(Command::CreateFlow, &command.concat(), &[]));
            }
        }
    }

    pub(super) fn ram(&self) -> RefMut<'_, Ram> {
        self.kernel.host.ram.borrow_mut()
    }

    pub(super) fn call(&mut self, ioctl: &[u8]) -> Result<(), Errno> {
        let allowed = self.ram().allowed.take();
        self.ram().memory.put(CALL, ioctl);
        let result = self.kernel.ioctl(self.context, SPACE, CALL);
        self.ram().allowed = allowed;
        result
    }

    /// Makes a call that must succeed, and returns the first words of its reply.
    fn must(&mut self, ioctl: Vec<u8>) -> [u32; 4] {
        let result = self.call(&ioctl);
        assert!(result.is_ok() || self.disturbed, "the set-up is valid, but got {result:?}");
        self.history.push(ioctl);
        self.words(REPLY)
    }

    fn words(&mut self, addr: u64) -> [u32; 4] {
        let mut words = [0u32; 4];
        words
            .as_mut_bytes()
            .copy_from_slice(self.ram().memory.get(addr, 16).expect("it is mapped"));
        words
    }

    /// Sets memory aside for the NIC, with a gap before it.
    fn reserve(&mut self, len: u64) -> u64 {
        let start =
            self.given.last().map_or(BASE + 0x1000, |last| last.end.next_multiple_of(64) + 64);
        self.given.push(start..start + len);
        start
    }

    fn create_cq(&mut self, page: u32) {
        let [channel, ..] = self.must(legacy(Command::CreateCompChannel, &[], &[]));
        let (ring, dbrec) = (self.reserve(u64::from(CQ_DEPTH) * 128), self.reserve(8));
        let base =
            abi::CreateCq { cqe: CQ_DEPTH - 1, comp_channel: channel as i32, ..Default::default() };
        let driver = abi::Mlx5CreateCq {
            buf_addr: ring,
            db_addr: dbrec,
            cqe_size: 128,
            cqe_comp_en: self.kernel.nic.config.has(Feature::CqeCompression).into(),
            cqe_comp_res_format: 4,
            flags: 2,
            uar_page_index: page as u16,
            ..Default::default()
        };
        let command = abi::ExCreateCq { base, ..Default::default() };
        let [handle, ..] =
            self.must(legacy(Command::ExCreateCq, command.as_bytes(), driver.as_bytes()));
        self.cq = Queue { handle, number: self.words(DRIVER_REPLY)[0], ring, dbrec };
    }

    /// With tags, it is a tag-matching one.
    fn create_srq(&mut self, max_num_tags: u32) -> Queue {
        let (ring, dbrec) = (self.reserve((DEPTH * STRIDE).into()), self.reserve(8));
        for index in 0..DEPTH {
            let link = SrqNextSeg::new(((index + 1) % DEPTH) as u16).to_bytes();
            self.ram().memory.put(ring + u64::from(index * STRIDE), &link);
        }
        let command = abi::CreateXsrq {
            srq_type: if max_num_tags > 0 { 2 } else { 0 },
            max_num_tags,
            cq_handle: self.cq.handle,
            attr: abi::SrqAttr { pd_handle: self.pd, max_wr: DEPTH - 1, max_sge: 3, srq_limit: 0 },
            ..Default::default()
        };
        let driver = abi::Mlx5CreateSrq { buf_addr: ring, db_addr: dbrec, ..Default::default() };
        let [handle, _, _, number] =
            self.must(legacy(Command::CreateXsrq, command.as_bytes(), driver.as_bytes()));
        Queue { handle, number, ring, dbrec }
    }

    fn create_qp(&mut self, Qp { transport, srq, sends, .. }: Qp, page: u32) -> Queue {
        const SCATTER_CQE: u32 = 1 << 1;
        const OWN_PAGE: u32 = 1 << 10;
        const SELF_LOOPBACK: u32 = 1 << 6 | 1 << 7;
        let (qp_type, flags) = match transport {
            Transport::Rc => (2, OWN_PAGE),
            Transport::Uc => (3, OWN_PAGE),
            Transport::Ud => (4, OWN_PAGE),
            Transport::Dc => (0xff, if sends { 1 << 5 | OWN_PAGE } else { 1 << 4 }),
            _ => (8, OWN_PAGE | SELF_LOOPBACK),
        };
        let is_srq = srq.is_some();
        let (ring, dbrec) = (self.reserve(u64::from(DEPTH * (STRIDE + 64))), self.reserve(8));
        let base = abi::CreateQp {
            pd_handle: self.pd,
            send_cq_handle: self.cq.handle,
            recv_cq_handle: self.cq.handle,
            srq_handle: srq.unwrap_or_default().handle,
            sq_sig_all: is_srq.into(),
            qp_type,
            is_srq: is_srq.into(),
            ..Default::default()
        };
        let driver = abi::Mlx5CreateQp {
            buf_addr: ring,
            db_addr: dbrec,
            sq_wqe_count: if sends { DEPTH } else { 0 },
            rq_wqe_count: DEPTH,
            rq_wqe_shift: STRIDE.ilog2(),
            flags: flags | SCATTER_CQE,
            uidx: 0,
            bfreg_index: page,
            sq_buf_addr_or_access_key: if sends {
                ring + u64::from(DEPTH * STRIDE)
            } else {
                DC_KEY
            },
        };
        let command = abi::ExCreateQp { base, ..Default::default() };
        let [handle, number, ..] =
            self.must(legacy(Command::ExCreateQp, command.as_bytes(), driver.as_bytes()));
        Queue { handle, number, ring, dbrec }
    }

    /// Takes a QP from any state through RESET to RTS, or a new DC target to RTR.
    pub(super) fn connect(&mut self, which: usize) {
        let Qp { transport, queue, peer, sends, .. } = self.qps[which];
        let (qp_handle, dest_qp_num) = (queue.handle, self.qps[peer].queue.number);
        let is_target = transport == Transport::Dc && !sends;
        let masks: &[u32] = match transport {
            Transport::Rc => &[0x1, 0x39, 0x12_9181, 0x1_2e01],
            Transport::Uc => &[0x1, 0x39, 0x10_1181, 0x1_0001],
            Transport::Ud => &[0x1, 0x71, 0x1, 0x1_0001],
            _ if is_target => &[0x39, 0x8181],
            Transport::Dc => &[0x1, 0x31, 0x101, 0x1_2e01],
            _ => &[0x1, 0x21, 0x1, 0x1],
        };
        let port_num = self.port_of(which);
        for (qp_state, &attr_mask) in (is_target.into()..).zip(masks) {
            let settings = abi::QpSettings {
                qkey: QKEY,
                dest_qp_num,
                qp_access_flags: 0xf,
                qp_state,
                path_mtu: 3,
                max_dest_rd_atomic: 1,
                min_rnr_timer: 12,
                port_num,
                timeout: 8,
                retry_cnt: 2,
                rnr_retry: 2,
                ..Default::default()
            };
            let dest = abi::QpDest {
                dlid: self.lid(peer),
                is_global: 1,
                dgid: self.gid(peer),
                port_num,
                ..Default::default()
            };
            let command =
                abi::ModifyQp { dest, qp_handle, attr_mask, settings, ..Default::default() };
            self.must(legacy(Command::ModifyQp, command.as_bytes(), &[]));
        }
        if is_target {
            self.qps[which].queue.number = self.words(DRIVER_REPLY)[1];
        }
    }

    /// With two ports, the QPs take turns.
    fn port_of(&self, which: usize) -> u8 {
        1 + which as u8 % self.kernel.nic.config.ports
    }

    pub(super) fn lid(&self, which: usize) -> u16 {
        self.kernel.nic.port(PortId { device: 0, number: self.port_of(which) }).lid
    }

    /// The GID that a QP's port started with at index 0.
    pub(super) fn gid(&self, which: usize) -> [u8; 16] {
        let (config, port) =
            (&self.kernel.nic.config, PortId { device: 0, number: self.port_of(which) });
        GidEntry::new(config, port, 0, config.first_gids()[0].1).address.octets()
    }

    /// Changes a link or a GID table, or now and then ends the device, as `Nic` can.
    pub(super) fn disturb(&mut self, input: &mut Input) {
        let port = PortId { device: 0, number: self.port_of(input.byte().into()) };
        self.disturbed = true;
        match input.byte() % 16 {
            _ if !self.kernel.nic.has_device(0) => {}
            0 => self.kernel.nic.fail_device(0, Health::Failed),
            1 => self.kernel.nic.fail_device(0, Health::Dead),
            2 => self.kernel.unplug(0),
            action @ 3..8 => self.kernel.nic.set_link(port, action != 3),
            _ => {
                let gid = input.pick(&[None, Some(Gid::LinkLocalV1), Some(Gid::Ipv6V2)]);
                _ = self.kernel.set_gid(port, input.byte() % 10, gid);
            }
        }
    }

    /// Closes the context, which must leave nothing.
    pub(super) fn finish(mut self) {
        self.kernel.deliver_events();
        self.kernel.close_context(self.context);
        let left = Objects { channels: 0, ..self.kernel.stats().objects };
        assert_eq!(left, Objects::default());
        self.kernel.nic.run_until_idle();
    }
}
