//! Multicast groups. There is no subnet manager, so attaching a QP also makes its port a member.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv6Addr;
use std::ops::RangeInclusive;

/// The QP number that a datagram for a group must name.
pub(crate) const MULTICAST_QPN: u32 = 0xff_ffff;
pub(crate) const MULTICAST_LIDS: RangeInclusive<u16> = 0xc000..=0xfffe;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Attachment {
    pub mgid: Ipv6Addr,
    pub device: usize,
    pub qpn: u32,
    pub mlid: u16,
}

#[derive(Debug, Default)]
pub(crate) struct Groups {
    members: BTreeMap<Ipv6Addr, BTreeSet<Attachment>>,
    by_qp: BTreeMap<u32, BTreeSet<Attachment>>,
    /// How many groups have a member on each device.
    counts: BTreeMap<usize, u32>,
}

impl Groups {
    pub(crate) fn len(&self) -> usize {
        self.members.values().map(BTreeSet::len).sum()
    }

    pub(crate) fn contains(&self, attachment: Attachment) -> bool {
        self.by_qp.get(&attachment.qpn).is_some_and(|own| own.contains(&attachment))
    }

    /// In the order of their devices and QPs.
    pub(crate) fn members(&self, mgid: Ipv6Addr) -> impl Iterator<Item = &Attachment> {
        self.members.get(&mgid).into_iter().flatten()
    }

    pub(crate) fn members_on(&self, device: usize, mgid: Ipv6Addr) -> u32 {
        self.members(mgid).filter(|member| member.device == device).count() as u32
    }

    pub(crate) fn count_on(&self, device: usize) -> u32 {
        self.counts.get(&device).copied().unwrap_or(0)
    }

    pub(crate) fn attach(&mut self, attachment: Attachment) {
        let Attachment { mgid, device, qpn, .. } = attachment;
        *self.counts.entry(device).or_default() += u32::from(self.members_on(device, mgid) == 0);
        self.members.entry(mgid).or_default().insert(attachment);
        self.by_qp.entry(qpn).or_default().insert(attachment);
    }

    /// Returns whether it was attached.
    pub(crate) fn detach(&mut self, attachment: Attachment) -> bool {
        let own = self.by_qp.get_mut(&attachment.qpn);
        let was_attached = own.is_some_and(|own| own.remove(&attachment));
        if was_attached {
            self.leave(attachment);
        }
        was_attached
    }

    /// Takes a QP out of all its groups.
    pub(crate) fn forget(&mut self, qpn: u32) {
        self.by_qp.remove(&qpn).into_iter().flatten().for_each(|attachment| self.leave(attachment));
    }

    fn leave(&mut self, attachment: Attachment) {
        let Attachment { mgid, device, .. } = attachment;
        let members = self.members.entry(mgid).or_default();
        members.remove(&attachment);
        if members.is_empty() {
            self.members.remove(&mgid);
        }
        *self.counts.entry(device).or_default() -= u32::from(self.members_on(device, mgid) == 0);
    }
}
