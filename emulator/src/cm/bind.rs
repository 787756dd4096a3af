//! Binding, listening, and resolving an address and its route.

use std::ops::RangeInclusive;

use rustix::io::{Errno, Result};

use super::abi::EventType;
use super::address::{Address, Family};
use super::route::{self, Host, Route};
use super::state::{Cm, Event, Id, Notice, State, ensure};
use crate::config::trace;
use crate::nic::device::Nic;

/// Linux's default `ip_local_port_range`.
const FREE_PORTS: RangeInclusive<u16> = 32768..=60999;
const MAX_BACKLOG: u32 = 1024;

/// Whether an ID's wildcard leaves the other families alone. By default only IPv4's does.
fn is_family_only(id: &Id, source: &Address) -> bool {
    id.family_only.unwrap_or(source.family == Family::Inet)
}

impl Cm {
    /// The IDs that are bound to an address's port, each with its own address.
    fn sharing(&self, address: &Address) -> impl Iterator<Item = (u32, &Id, Address)> {
        let ids = self.services.get(&address.service).into_iter().flatten();
        ids.filter_map(|&id| Some((id, &self.ids[id], self.ids[id].source?)))
    }

    fn check_port(&self, id: u32, address: &Address, reuses: bool) -> Result<()> {
        self.sharing(address).try_for_each(|(other_id, other, theirs)| {
            let are_apart = address.family != theirs.family
                && is_family_only(&self.ids[id], address)
                && is_family_only(other, &theirs);
            if other_id == id || reuses && other.reuses_address || are_apart {
                return Ok(());
            }
            ensure(!address.is_any() && !theirs.is_any(), Errno::ADDRNOTAVAIL)?;
            ensure((address.family, address.ip) != (theirs.family, theirs.ip), Errno::ADDRINUSE)
        })
    }

    pub(super) fn bind(
        &mut self,
        nic: &Nic,
        host: &dyn Host,
        id: u32,
        mut address: Address,
    ) -> Result<()> {
        ensure(self.ids[id].state == State::Idle, Errno::INVAL)?;
        let port = route::port_of(nic, host, &address);
        ensure(port.is_some() || address.is_any(), Errno::ADDRNOTAVAIL)?;
        if let (space, 0) = address.service {
            let next = self.last_port.max(FREE_PORTS.start() - 1) + 1;
            let mut ports = (next..=*FREE_PORTS.end()).chain(FREE_PORTS);
            let free = ports.find(|port| !self.services.contains_key(&(space, *port)));
            self.last_port = free.ok_or(Errno::ADDRNOTAVAIL)?;
            address.service.1 = self.last_port;
        }
        self.check_port(id, &address, self.ids[id].reuses_address)?;
        trace!(nic.config, "CM ID {id} is bound to {address}");
        self.services.entry(address.service).or_default().insert(id);
        let bound = &mut self.ids[id];
        (bound.source, bound.port, bound.state) = (Some(address), port, State::Bound);
        Ok(())
    }

    /// Gives up an ID's port. The ID of a request has none of its own.
    pub(super) fn unbind(&mut self, id: u32) {
        let Some(source) = self.ids[id].source else { return };
        if let Some(ids) = self.services.get_mut(&source.service) {
            ids.remove(&id);
            if ids.is_empty() {
                self.services.remove(&source.service);
            }
        }
        if self.ids[id].state == State::Listening && !self.is_served(&source) {
            self.notices.push_back(Notice::Listening(source.service_id(), false));
        }
    }

    pub(super) fn listen(
        &mut self,
        nic: &Nic,
        host: &dyn Host,
        id: u32,
        backlog: u32,
    ) -> Result<()> {
        let source = self.ids[id].source.unwrap_or(Address::any(Family::Inet, self.ids[id].space));
        if self.ids[id].state != State::Bound {
            self.bind(nic, host, id, source)?;
        }
        let source = self.ids[id].source.unwrap_or(source);
        // A listener shares its address with no other ID.
        self.check_port(id, &source, false)?;
        let listener = &mut self.ids[id];
        listener.backlog = if backlog == 0 { MAX_BACKLOG } else { backlog.min(MAX_BACKLOG) };
        (listener.state, listener.reuses_address) = (State::Listening, false);
        self.notices.push_back(Notice::Listening(source.service_id(), true));
        Ok(())
    }

    /// Whether anything listens on an address's port.
    pub(super) fn is_served(&self, address: &Address) -> bool {
        self.sharing(address).any(|(_, id, _)| id.state == State::Listening)
    }

    /// The listener that takes a request for `address` which comes along `route`.
    pub(super) fn listener(&self, address: &Address, route: &Route) -> Option<u32> {
        let takes = |(_, id, own): &(u32, &Id, Address)| match (own.family, address.family) {
            _ if id.state != State::Listening => false,
            (Family::Ib, Family::Ib) => id.port.is_none_or(|port| port == route.remote.port),
            (Family::Ib, _) | (_, Family::Ib) => false,
            (ours, theirs) if own.is_any() => ours == theirs || !is_family_only(id, own),
            _ => own.ip == address.ip,
        };
        self.sharing(address).find(takes).map(|(id, ..)| id)
    }

    pub(super) fn resolve_addr(
        &mut self,
        nic: &Nic,
        host: &dyn Host,
        id: u32,
        source: Option<Address>,
        destination: Address,
    ) -> Result<()> {
        if self.ids[id].state != State::Bound {
            let any = Address::any(destination.family, destination.service.0);
            self.bind(nic, host, id, source.unwrap_or(any))?;
        }
        let (destination, this) = (destination.or_loopback(), &mut self.ids[id]);
        let mut source = this.source.filter(|source| source.family == destination.family);
        let source = source.as_mut().ok_or(Errno::INVAL)?;
        let to = match destination.is_multicast() {
            true => this.port.or_else(|| route::first_port(nic)),
            false => route::port_of(nic, host, &destination),
        };
        // Every address is on this host, and Linux reaches such an address from itself.
        if source.is_any() {
            source.ip =
                if destination.is_multicast() { source.or_loopback() } else { destination }.ip;
        }
        let from = |to| (this.port.unwrap_or(to), &*source);
        this.route = to.and_then(|to| Route::find(nic, from(to), (to, &destination)));
        this.destination = Some(destination);
        trace!(nic.config, "CM ID {id} resolves {destination}, which is at {to:?}");
        let event = match this.route {
            Some(route) => {
                (this.source, this.port) = (Some(*source), Some(route.local.port));
                this.state = State::AddrResolved;
                Event::new(id, EventType::AddrResolved, 0)
            }
            None => Event::failure(id, EventType::AddrError, Errno::HOSTUNREACH),
        };
        self.post(nic, event);
        Ok(())
    }

    pub(super) fn resolve_route(&mut self, nic: &Nic, id: u32) -> Result<()> {
        let this = &mut self.ids[id];
        let route = this.route.as_mut().filter(|_| this.state == State::AddrResolved);
        let route = route.ok_or(Errno::INVAL)?;
        route.traffic_class = this.type_of_service;
        // Only InfiniBand asks a subnet administrator, which may be out of reach.
        let event = if nic.config.is_ethernet() || route.works(nic) {
            this.state = State::RouteResolved;
            Event::new(id, EventType::RouteResolved, 0)
        } else {
            Event::failure(id, EventType::RouteError, Errno::TIMEDOUT)
        };
        self.post(nic, event);
        Ok(())
    }
}
