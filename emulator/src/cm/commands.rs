//! The commands that librdmacm writes to the device file.

use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::{self, EventType, Order, Question, qp_type, space};
use super::address::Address;
use super::connection::Reason;
use super::route::Host;
use super::state::{Cm, Event, Id, Notice, State, ensure};
use crate::config::trace;
use crate::kernel::{ChannelId, limits};
use crate::nic::device::Nic;
use crate::nic::memory::dma::AddressSpace;

pub(super) const CREATE_ID: u32 = 0;
pub(super) const DESTROY_ID: u32 = 1;
pub(super) const RESOLVE_ROUTE: u32 = 4;
pub(super) const CONNECT: u32 = 6;
pub(super) const LISTEN: u32 = 7;
pub(super) const ACCEPT: u32 = 8;
pub(super) const REJECT: u32 = 9;
pub(super) const DISCONNECT: u32 = 10;
pub(super) const INIT_QP_ATTR: u32 = 11;
pub(super) const GET_EVENT: u32 = 12;
pub(super) const SET_OPTION: u32 = 14;
pub(super) const NOTIFY: u32 = 15;
pub(super) const LEAVE_MCAST: u32 = 17;
pub(super) const MIGRATE_ID: u32 = 18;
pub(super) const QUERY: u32 = 19;
pub(super) const BIND: u32 = 20;
pub(super) const RESOLVE_ADDR: u32 = 21;
pub(super) const JOIN_MCAST: u32 = 22;
pub(super) const WRITE_CM_EVENT: u32 = 24;

/// The process that writes a command, and the channel that it writes to.
pub(crate) struct Caller<'a> {
    pub memory: &'a dyn AddressSpace,
    pub host: &'a dyn Host,
    pub channel: ChannelId,
}

impl Caller<'_> {
    fn read<T: FromBytes + IntoBytes>(&self, addr: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        self.memory.read(addr, value.as_mut_bytes()).map_err(|_| Errno::FAULT)?;
        Ok(value)
    }
}

struct Command<'a> {
    caller: &'a Caller<'a>,
    header: abi::Header,
    /// The address of what follows the header.
    body: u64,
}

impl Command<'_> {
    /// An older librdmacm leaves out the last fields of some commands, which are then zero.
    fn input<T: FromBytes + IntoBytes>(&self) -> Result<T> {
        let mut value = T::new_zeroed();
        let bytes = &mut value.as_mut_bytes()[..size_of::<T>().min(self.header.in_len.into())];
        self.caller.memory.read(self.body, bytes).map_err(|_| Errno::FAULT)?;
        Ok(value)
    }

    /// Checks the room for a response, so that `act` runs only if the caller will learn its result.
    fn respond<T: IntoBytes + Immutable>(
        &self,
        addr: u64,
        act: impl FnOnce() -> Result<T>,
    ) -> Result<()> {
        let len = size_of::<T>().min(self.header.out_len.into());
        ensure(len >= size_of::<u32>(), Errno::NOSPC)?;
        self.caller.memory.read(addr, &mut vec![0; len]).map_err(|_| Errno::FAULT)?;
        self.caller.memory.write(&[(addr, len)], &act()?.as_bytes()[..len]);
        Ok(())
    }
}

impl Cm {
    /// Runs the command of `len` bytes at `addr`. `EAGAIN` means that it asks for an event, and
    /// that there is none.
    pub(crate) fn write(&mut self, nic: &Nic, caller: &Caller, addr: u64, len: u64) -> Result<()> {
        let (header, start) = (caller.read::<abi::Header>(addr)?, size_of::<abi::Header>() as u64);
        ensure(start + u64::from(header.in_len) <= len, Errno::INVAL)?;
        let result = self.run(nic, &Command { caller, header, body: addr + start });
        if result != Err(Errno::AGAIN) {
            trace!(nic.config, "CM command {}: {result:?}", header.cmd);
        }
        result
    }

    /// Destroys the IDs of a channel that no process has open any more.
    pub(crate) fn close(&mut self, nic: &Nic, channel: ChannelId) {
        // With their events gone first, each ID takes no longer for the others.
        let ids = self.channels.get_mut(&channel).map(std::mem::take).unwrap_or_default().ids;
        ids.iter().for_each(|id| self.ids[*id].uid = 0);
        ids.into_iter().for_each(|id| _ = self.destroy(nic, id));
        self.channels.remove(&channel);
    }

    /// Checks that a program's number is that of an ID on this channel.
    fn owned(&self, channel: ChannelId, id: u32) -> Result<u32> {
        let known = self.ids.get(id).filter(|id| !id.is_unannounced);
        ensure(known.ok_or(Errno::NOENT)?.channel == channel, Errno::INVAL).map(|()| id)
    }

    /// The same for an ID that still has its device.
    fn usable(&self, channel: ChannelId, id: u32) -> Result<u32> {
        ensure(self.ids[self.owned(channel, id)?].state != State::Removed, Errno::NXIO).map(|()| id)
    }

    fn address(&self, id: u32, bytes: &abi::Sockaddr, size: u16) -> Result<Address> {
        Address::parse(bytes, size, self.ids[id].space)
    }

    fn run(&mut self, nic: &Nic, command: &Command) -> Result<()> {
        let Caller { host, channel, .. } = *command.caller;
        // A program can cause these events without end, and need never read them.
        if matches!(command.header.cmd, RESOLVE_ADDR | RESOLVE_ROUTE | SET_OPTION | WRITE_CM_EVENT)
        {
            let unread = self.channels.get(&channel).map_or(0, |channel| channel.events.len());
            ensure(unread < limits::OBJECTS as usize, Errno::NOMEM)?;
        }
        match command.header.cmd {
            CREATE_ID => {
                let input: abi::CreateId = command.input()?;
                let qp_type = match input.ps {
                    space::TCP => qp_type::RC,
                    space::UDP | space::IPOIB => qp_type::UD,
                    space::IB => input.qp_type,
                    _ => return Err(Errno::INVAL),
                };
                let id = Id { channel, uid: input.uid, space: input.ps, qp_type, ..Id::default() };
                command.respond(input.response, || self.add(nic, id))
            }
            DESTROY_ID => {
                let Question { response, id, .. } = command.input()?;
                command.respond(response, || Ok(self.destroy(nic, self.owned(channel, id)?)))
            }
            MIGRATE_ID => {
                let Question { response, id, argument: fd } = command.input()?;
                let id = self.usable(host.find_channel(fd as i32).ok_or(Errno::INVAL)?, id)?;
                command.respond(response, || Ok(self.migrate(id, channel)))
            }
            GET_EVENT => command.respond(command.input()?, || self.next_event(channel)),
            WRITE_CM_EVENT => {
                let abi::WriteEvent { id, event, status, arg, .. } = command.input()?;
                let kind = [EventType::User, EventType::Internal]
                    .into_iter()
                    .find(|it| *it as u32 == event);
                let event =
                    Event::new(self.usable(channel, id)?, kind.ok_or(Errno::INVAL)?, status);
                self.post(nic, event.with(arg));
                Ok(())
            }
            SET_OPTION => self.set_option(nic, command.caller, command.input()?),
            QUERY => {
                let Question { response, id, argument: option } = command.input()?;
                let id = &self.ids[self.usable(channel, id)?];
                match option {
                    0 => command.respond(response, || Ok(id.query_addr())),
                    1 => command.respond(response, || Ok(id.query_path(nic))),
                    2 => command.respond(response, || Ok(id.query_gid(nic))),
                    _ => Err(Errno::NOSYS),
                }
            }
            INIT_QP_ATTR => {
                let Question { response, id, argument: state } = command.input()?;
                command
                    .respond(response, || self.ids[self.usable(channel, id)?].qp_attr(nic, state))
            }
            BIND => {
                let abi::Bind { id, addr_size, addr, .. } = command.input()?;
                let address = self.address(self.usable(channel, id)?, &addr, addr_size)?;
                self.bind(nic, host, id, address)
            }
            LISTEN => {
                let Order { id, argument: backlog } = command.input()?;
                self.listen(nic, host, self.usable(channel, id)?, backlog)
            }
            RESOLVE_ADDR => {
                let input: abi::ResolveAddr = command.input()?;
                let id = self.usable(channel, input.id)?;
                let source = (input.src_size != 0)
                    .then(|| self.address(id, &input.src_addr, input.src_size));
                let destination = self.address(id, &input.dst_addr, input.dst_size)?;
                self.resolve_addr(nic, host, id, source.transpose()?, destination)
            }
            RESOLVE_ROUTE => {
                let Order { id, argument: timeout_ms } = command.input()?;
                ensure(timeout_ms != 0, Errno::INVAL)?;
                self.resolve_route(nic, self.usable(channel, id)?)
            }
            CONNECT => {
                let input: abi::Connect = command.input()?;
                self.connect(nic, self.usable(channel, input.id)?, &input)
            }
            ACCEPT => {
                let abi::Accept { uid, connect } = command.input()?;
                self.accept(nic, self.usable(channel, connect.id)?, uid, &connect)
            }
            REJECT => {
                let input: abi::Reject = command.input()?;
                let reason = match input.reason {
                    0 | 28 => Reason::ConsumerDefined,
                    35 => Reason::VendorOptionNotSupported,
                    _ => return Err(Errno::INVAL),
                };
                let data = &input.private_data[..input.private_data_len.into()];
                self.reject(nic, self.usable(channel, input.id)?, reason, data)
            }
            DISCONNECT => self.disconnect(nic, self.usable(channel, command.input()?)?),
            NOTIFY => {
                const COMM_EST: u32 = 4;
                let Order { id, argument: event } = command.input()?;
                ensure(event == COMM_EST, Errno::INVAL)?;
                self.notify(nic, self.usable(channel, id)?)
            }
            JOIN_MCAST => {
                let input: abi::JoinMcast = command.input()?;
                let address =
                    self.address(self.usable(channel, input.id)?, &input.addr, input.addr_size)?;
                // The one flag makes a member that only sends, whose QP librdmacm does not attach.
                ensure(input.join_flags <= 1, Errno::INVAL)?;
                command.respond(input.response, || self.join(nic, input.id, input.uid, &address))
            }
            LEAVE_MCAST => {
                let Question { response, id: group, .. } = command.input()?;
                self.usable(channel, self.groups.get(group).ok_or(Errno::NOENT)?.id)?;
                command.respond(response, || Ok(self.leave(group)))
            }
            // librdmacm uses the others only on a kernel that has no `AF_IB`.
            _ => Err(Errno::NOSYS),
        }
    }

    fn set_option(&mut self, nic: &Nic, caller: &Caller, input: abi::SetOption) -> Result<()> {
        const TOS: (u32, u32) = (0, 0);
        const REUSEADDR: (u32, u32) = (0, 1);
        const AFONLY: (u32, u32) = (0, 2);
        const ACK_TIMEOUT: (u32, u32) = (0, 3);
        const IB_PATH: (u32, u32) = (1, 1);
        let id = self.usable(caller.channel, input.id)?;
        let sized = |len| ensure(input.optlen == len, Errno::INVAL).map(|()| input.optval);
        let byte = || caller.read::<u8>(sized(1)?);
        let flag = || caller.read::<u32>(sized(4)?).map(|value| value != 0);
        let this = &mut self.ids[id];
        match (input.level, input.optname) {
            TOS => this.type_of_service = byte()?,
            REUSEADDR => {
                let is_allowed =
                    this.state == State::Idle || flag()? && this.state != State::Listening;
                ensure(is_allowed, Errno::INVAL)?;
                this.reuses_address = flag()?;
            }
            AFONLY => {
                ensure(this.state <= State::Bound, Errno::INVAL)?;
                this.family_only = Some(flag()?);
            }
            ACK_TIMEOUT => {
                ensure([qp_type::RC, qp_type::XRC_SEND].contains(&this.qp_type), Errno::INVAL)?;
                this.ack_timeout = Some(byte()?);
            }
            // Two ports have one path between them, so the program's record adds nothing.
            IB_PATH => self.resolve_route(nic, id)?,
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }

    fn next_event(&mut self, channel: ChannelId) -> Result<abi::EventResp> {
        let events = &mut self.channels.entry(channel).or_default().events;
        let event = events.pop_front().ok_or(Errno::AGAIN)?;
        self.notices.extend(events.is_empty().then_some(Notice::Empty(channel)));
        let owner = &mut self.ids[event.owner];
        owner.events_reported = owner.events_reported.wrapping_add(1);
        owner.backlog += u32::from(event.request().is_some());
        if let Some(request) = event.request() {
            self.ids[request].is_unannounced = false;
        }
        if let Some(group) = event.group() {
            self.groups[group].events_reported += 1;
        }
        Ok(event.resp)
    }

    /// Returns how many of the ID's events were read, for which librdmacm then waits.
    fn destroy(&mut self, nic: &Nic, id: u32) -> u32 {
        self.abandon(nic, id);
        self.unbind(id);
        self.set_timer(id, None);
        for event in self.withdraw(id, |event| event.owner == id || event.request() == Some(id)) {
            // No program knows the ID of a request that was never read.
            if let Some(request) = event.request().filter(|request| *request != id) {
                self.destroy(nic, request);
            }
        }
        for group in std::mem::take(&mut self.ids[id].groups) {
            self.leave(group);
        }
        self.channel_of(id).ids.remove(&id);
        self.objects -= 1;
        self.ids.remove(id).map_or(0, |id| id.events_reported)
    }

    /// Moves an ID to another channel with its unread events, and returns how many were read.
    fn migrate(&mut self, id: u32, to: ChannelId) -> u32 {
        let events = self.withdraw(id, |event| event.owner == id || event.request() == Some(id));
        let events: Vec<_> = events.into_iter().filter(|event| event.owner == id).collect();
        for moved in events.iter().filter_map(Event::request).chain([id]) {
            self.channel_of(moved).ids.remove(&moved);
            self.ids[moved].channel = to;
            self.channel_of(moved).ids.insert(moved);
        }
        self.notices.extend(events.first().map(|_| Notice::Event(to)));
        self.channel_of(id).events.extend(events);
        self.ids[id].events_reported
    }
}
