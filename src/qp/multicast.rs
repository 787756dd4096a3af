//! Attaching a UD QP to multicast groups.

use std::collections::btree_map::Entry;
use std::net::Ipv6Addr;
use std::ops::RangeInclusive;

use super::{QueuePair, Ud};
use crate::device::{Address, Feature};
use crate::error::{Error, Result};
use crate::sys::Attachment;
use crate::sys::verbs::Gid;

const MULTICAST_LIDS: RangeInclusive<u16> = 0xc000..=0xfffe;

impl<R> QueuePair<Ud, R> {
    /// Has the QP receive what is sent to [`group`](Address::multicast) with the QP's Q_Key, its own
    /// datagrams included, as `ibv_attach_mcast` does. That lasts through resets, until the QP is
    /// detached or dropped. Attaching twice does nothing.
    ///
    /// This does not join the group in the network. On InfiniBand the port must have joined at the
    /// subnet administrator, and on RoCE a switch that snoops needs the host to have joined.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has no multicast,
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `group` has no multicast GID or LID, and
    /// [`Os`](crate::ErrorKind::Os) or [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the kernel
    /// refuses.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach_multicast(&mut self, group: &Address) -> Result<()> {
        self.device().offers(Feature::Multicast)?;
        let ((gid, lid), qpn) = (self.group_key(group)?, self.qpn());
        let control = &mut self.core.control;
        if let Entry::Vacant(entry) = control.groups.entry((gid, lid)) {
            entry.insert(Attachment::new(&control.raw, Gid(gid.octets()), lid).map_err(
                |error| {
                    Error::os(
                        format_args!("attach QP {qpn:#x} to the multicast group {gid}"),
                        error,
                    )
                    .guess("the device limits its groups and their QPs: see `ibv_devinfo -v`")
                },
            )?);
        }
        Ok(())
    }

    /// Detaches the QP from a multicast group, as `ibv_detach_mcast` does.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the QP is not
    /// [attached](Self::attach_multicast) to the group.
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach_multicast(&mut self, group: &Address) -> Result<()> {
        let (gid, lid) = self.group_key(group)?;
        self.core.control.groups.remove(&(gid, lid)).map(drop).ok_or_else(|| {
            Error::invalid(format!("QP {:#x} is not attached to the group {gid}", self.qpn()))
        })
    }

    fn group_key(&self, group: &Address) -> Result<(Ipv6Addr, u16)> {
        let (gid, lid) = (group.gid().unwrap_or(Ipv6Addr::UNSPECIFIED), group.lid());
        if !gid.to_canonical().is_multicast() {
            Err(Error::invalid(format!(
                "{gid} is no multicast GID: use one in ff00::/8, or a mapped IPv4 multicast address"
            )))
        } else if self.core.control.egress.port.is_ethernet() {
            Ok((gid, 0))
        } else if MULTICAST_LIDS.contains(&lid) {
            Ok((gid, lid))
        } else {
            Err(Error::invalid(format!(
                "the group {gid} has the LID {lid:#x}: on InfiniBand, give it one from 0xc000 to 0xfffe"
            )))
        }
    }
}
