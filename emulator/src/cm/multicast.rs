//! Joining multicast groups. That only names the group: librdmacm attaches the QP itself.

use std::net::{IpAddr, Ipv6Addr};

use rustix::io::{Errno, Result};

use super::abi::{EventType, QKEY, UdParam, space};
use super::address::{Address, Family};
use super::route::End;
use super::state::{Cm, Event, Group, State, ensure};
use crate::nic::device::Nic;
use crate::nic::fabric::port::GidType;

/// The MGID of an address on InfiniBand. A wildcard asks for a new group.
fn infiniband_mgid(address: &Address, group: u32) -> Ipv6Addr {
    const ASSIGNED: u32 = 0xff12_a01b;
    let bits = address.ip.to_bits();
    let mgid =
        |prefix: u32, rest| Ipv6Addr::from_bits(u128::from(prefix) << 96 | 0xffff << 80 | rest);
    // The CM's signature keeps its groups apart from those of IPoIB.
    let signature = if address.service.0 == space::UDP { 0x01 } else { 0x1b };
    match address.family {
        _ if address.is_any() => mgid(ASSIGNED, group.into()),
        Family::Inet => mgid(0xff12_4000 | signature, bits & 0x0fff_ffff),
        Family::Inet6 if (bits >> 96) as u32 & 0xfff0_ffff != ASSIGNED & 0xfff0_ffff => {
            mgid(0xff12_6000 | signature, bits & ((1 << 80) - 1))
        }
        _ => address.ip,
    }
}

/// A multicast LID. Groups may share one, since the MGID tells them apart.
fn mlid(mgid: Ipv6Addr) -> u16 {
    0xc000 + (mgid.to_bits() % 0x3fff) as u16
}

fn roce_mgid(address: &Address, kind: GidType) -> Result<Ipv6Addr> {
    ensure(!address.is_any(), Errno::INVAL)?;
    Ok(match (address.ip.to_canonical(), kind) {
        (IpAddr::V4(_), GidType::V1) => Ipv6Addr::from_bits(0xff0e << 112 | address.ip.to_bits()),
        _ => address.ip,
    })
}

impl Cm {
    /// Returns the number by which the program leaves the group.
    pub(super) fn join(&mut self, nic: &Nic, id: u32, uid: u64, address: &Address) -> Result<u32> {
        let this = &self.ids[id];
        let may_join =
            matches!(this.state, State::Bound | State::AddrResolved) && this.is_datagram();
        let (port, source) = this.port.zip(this.source).filter(|_| may_join).ok_or(Errno::INVAL)?;
        let end = *End::candidates(nic, port, &source).first().ok_or(Errno::NODEV)?;
        let roce =
            nic.config.is_ethernet().then(|| roce_mgid(address, end.gid.kind)).transpose()?;
        self.count_object()?;
        let group = self.groups.insert(|_| Group { id, events_reported: 0 });
        self.ids[id].groups.insert(group);

        let mgid = roce.unwrap_or_else(|| infiniband_mgid(address, group));
        let event = if nic.port(port).up {
            let path = end.path(nic, mgid, if roce.is_some() { 0 } else { mlid(mgid) }, 0);
            let (qp_num, ah_attr) = (0xff_ffff, end.ah_attr(path));
            let param = UdParam { qp_num, qkey: QKEY, ah_attr, ..Default::default() };
            Event::new(id, EventType::MulticastJoin, 0).with(param)
        } else {
            Event::failure(id, EventType::MulticastError, Errno::NETDOWN)
        };
        self.post(nic, Event { subject: Some((group, uid)), ..event });
        Ok(group)
    }

    /// Returns how many of the group's events were read.
    pub(super) fn leave(&mut self, group: u32) -> u32 {
        let Some(Group { id, events_reported }) = self.groups.remove(group) else { return 0 };
        self.objects -= 1;
        self.ids[id].groups.remove(&group);
        self.withdraw(id, |event| event.group() == Some(group));
        events_reported
    }
}
