//! XRC domains and target QPs, which alone can be shared between processes.

use std::collections::BTreeMap;
use std::rc::Rc;

use mlx5_hwdefs::{QUEUE_NUMBER_MASK, Transport};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use super::abi::{self, CORE_IN, CORE_OUT, UHW_IN};
use super::call::{Call, ensure};
use super::objects::{Kind, Object};
use super::qp::{XRC_RECV, reply_qp};
use super::{Host, Inode, Kernel};
use crate::config::{Feature, trace};
use crate::nic::queue::qp::QpSpec;
use crate::nic::queue::rq::XrcSrq;

struct Domain {
    number: u32,
    device: usize,
    /// The file by which other processes find the domain.
    inode: Option<Inode>,
}

#[derive(Default)]
pub(super) struct Xrc {
    /// The domain behind each handle.
    domains: BTreeMap<u32, Rc<Domain>>,
    last_number: u32,
    /// The handles of each target QP. It lives until the last is destroyed.
    targets: BTreeMap<u32, Vec<u32>>,
}

impl<H: Host> Kernel<H> {
    pub(super) fn open_xrcd(&mut self, call: &mut Call) -> Result<()> {
        let abi::OpenXrcd { fd, oflags, .. } = call.input(CORE_IN)?;
        ensure(self.nic.config.has(Feature::Xrc), Errno::OPNOTSUPP)?;
        let (device, flags) = (self.device(call), OFlags::from_bits_retain(oflags));
        let inode = (fd != -1).then(|| self.host.inode(fd)).transpose()?;
        let mut known = None;
        if let Some(Inode { identity, .. }) = inode {
            known = self
                .xrc
                .domains
                .values()
                .find(|domain| {
                    domain.device == device
                        && domain.inode.as_ref().is_some_and(|inode| inode.identity == identity)
                })
                .cloned();
            ensure(known.is_some() || flags.contains(OFlags::CREATE), Errno::AGAIN)?;
            ensure(known.is_none() || !flags.contains(OFlags::EXCL), Errno::INVAL)?;
        }
        self.check_limits(call, Kind::Xrcd, 0)?;
        let domain = known.unwrap_or_else(|| {
            self.xrc.last_number = self.xrc.last_number.wrapping_add(1);
            Rc::new(Domain { number: self.xrc.last_number, device, inode })
        });
        let handle = self.add(Object::new(Kind::Xrcd, call, 0));
        self.xrc.domains.insert(handle, domain);
        call.reply(CORE_OUT, handle);
        Ok(())
    }

    pub(super) fn close_xrcd(&mut self, handle: u32) {
        self.xrc.domains.remove(&handle);
    }

    /// The number of the domain behind one of the caller's handles.
    fn domain(&self, call: &Call, handle: u32) -> Result<u32> {
        self.lookup(call, Kind::Xrcd, handle).map(|handle| self.xrc.domains[&handle].number)
    }

    /// What a new XRC SRQ has beyond a basic one.
    pub(super) fn xrc_srq(&self, call: &Call, command: &abi::CreateXsrq) -> Result<XrcSrq> {
        let [.., user_index]: [u32; 7] = call.input(UHW_IN)?;
        Ok(XrcSrq {
            xrcd: self.domain(call, command.xrcd_handle)?,
            cq: self.lookup(call, Kind::Cq, command.cq_handle)?,
            user_index: user_index & QUEUE_NUMBER_MASK,
        })
    }

    /// A target names its domain in place of a PD.
    pub(super) fn create_xrc_target(
        &mut self,
        call: &mut Call,
        command: abi::CreateQp,
    ) -> Result<()> {
        let xrcd = Some(self.domain(call, command.pd_handle)?);
        self.check_firmware(call)?;
        self.check_limits(call, Kind::Qp, 0)?;
        let spec = QpSpec { xrcd, ..QpSpec::bare(self.device(call), call.context, Transport::Xrc) };
        let qpn = self.nic.create_qp(spec);
        trace!(self.nic.config, "QP {qpn:#x}: {spec:x?}");
        self.add_target(call, qpn, command.pd_handle, command.user_handle);
        Ok(())
    }

    pub(super) fn open_qp(&mut self, call: &mut Call) -> Result<()> {
        let abi::OpenQp { user_handle, xrcd_handle, qpn, qp_type, .. } = call.input(CORE_IN)?;
        let xrcd = Some(self.domain(call, xrcd_handle)?);
        let is_target = self.nic.qps.get(qpn).is_some_and(|qp| qp.spec.xrcd == xrcd);
        ensure(qp_type == XRC_RECV && is_target, Errno::INVAL)?;
        self.check_limits(call, Kind::Qp, 0)?;
        self.add_target(call, qpn, xrcd_handle, user_handle);
        Ok(())
    }

    fn add_target(&mut self, call: &mut Call, qpn: u32, xrcd_handle: u32, user_handle: u64) {
        let dest = self.handle_of(Kind::Qp, qpn).map(|other| self.objects[other].dest);
        let (uses, dest) = (vec![xrcd_handle], dest.unwrap_or_default());
        let handle =
            self.add(Object { uses, user_handle, dest, ..Object::new(Kind::Qp, call, qpn) });
        self.xrc.targets.entry(qpn).or_default().push(handle);
        reply_qp(call, handle, qpn, abi::QpCap::default());
    }

    /// Forgets one handle of a QP. Returns whether others keep the QP alive.
    pub(super) fn close_shared_qp(&mut self, qpn: u32, handle: u32) -> bool {
        let mut handles = self.xrc.targets.remove(&qpn).unwrap_or_default();
        handles.retain(|other| *other != handle);
        let Some(&other) = handles.first() else { return false };
        self.handles[Kind::Qp as usize].insert(qpn, other);
        self.xrc.targets.insert(qpn, handles);
        true
    }

    /// Every handle of what the NIC calls `number`.
    pub(super) fn handles_of(&self, kind: Kind, number: u32) -> Vec<u32> {
        let shared = self.xrc.targets.get(&number).filter(|_| kind == Kind::Qp);
        shared.cloned().unwrap_or_else(|| Vec::from_iter(self.handle_of(kind, number)))
    }
}
