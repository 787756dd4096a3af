//! Attaching UD QPs to multicast groups.

use std::net::Ipv6Addr;

use mlx5_hwdefs::Transport;
use rustix::io::{Errno, Result};

use super::abi::{self, CORE_IN};
use super::call::{Call, ensure};
use super::objects::Kind;
use super::{Host, Kernel, limits};
use crate::config::{Feature, trace};
use crate::nic::fabric::multicast::{Attachment, MULTICAST_LIDS};
use crate::nic::fabric::port::is_multicast;

impl<H: Host> Kernel<H> {
    /// What a command attaches or detaches, and the handle of its QP.
    fn attachment(&self, call: &Call) -> Result<(Attachment, u32)> {
        let abi::AttachMcast { gid, qp_handle, mlid, .. } = call.input(CORE_IN)?;
        ensure(self.nic.config.has(Feature::Multicast), Errno::OPNOTSUPP)?;
        let (qpn, device) = (self.lookup(call, Kind::Qp, qp_handle)?, self.device(call));
        Ok((Attachment { mgid: Ipv6Addr::from(gid), device, qpn, mlid }, qp_handle))
    }

    pub(super) fn attach_mcast(&mut self, call: &mut Call) -> Result<()> {
        let (attachment, handle) = self.attachment(call)?;
        let Attachment { mgid, device, qpn, mlid } = attachment;
        let has_lid = self.nic.config.is_ethernet() || MULTICAST_LIDS.contains(&mlid);
        let is_ud = self.nic.qps[qpn].spec.transport == Transport::Ud;
        ensure(is_ud && is_multicast(mgid) && has_lid, Errno::INVAL)?;
        let groups = &mut self.nic.groups;
        if !groups.contains(attachment) {
            let members = groups.members_on(device, mgid);
            let fits = members > 0 || groups.count_on(device) < limits::GROUPS;
            ensure(fits && members < limits::GROUP_QPS, Errno::NOMEM)?;
            groups.attach(attachment);
            // A QP cannot be destroyed while it is in a group.
            self.objects[handle].users += 1;
            trace!(self.nic.config, "QP {qpn:#x}: attached to {mgid}, LID {mlid:#x}");
        }
        Ok(())
    }

    pub(super) fn detach_mcast(&mut self, call: &mut Call) -> Result<()> {
        let (attachment, handle) = self.attachment(call)?;
        ensure(self.nic.groups.detach(attachment), Errno::INVAL)?;
        self.objects[handle].users -= 1;
        Ok(())
    }
}
