//! Commands in any order, with any IDs, must neither panic nor leave anything behind.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use fastrand::Rng;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::abi::{self, Order, Question, space};
use super::address::{Address, Family};
use super::commands::*;
use super::state::State;
use super::{Cm, Host};
use crate::config::Config;
use crate::kernel::ChannelId;
use crate::nic::device::{Health, Nic};
use crate::nic::fabric::port::PortId;
use crate::nic::memory::dma::{AddressSpace, Unmapped};

/// A process whose memory is one command, and whose descriptors are its channels' numbers.
struct Guest(Vec<u8>);

impl AddressSpace for Guest {
    fn read(&self, addr: u64, into: &mut [u8]) -> Result<(), Unmapped> {
        let from = self.0.get(addr as usize..).and_then(|rest| rest.get(..into.len()));
        from.map(|from| into.copy_from_slice(from)).ok_or(Unmapped)
    }

    fn write(&self, _: &[(u64, usize)], _: &[u8]) {}
}

impl Host for Guest {
    fn has_address(&self, _: IpAddr) -> bool {
        false
    }

    fn find_channel(&self, fd: i32) -> Option<ChannelId> {
        Some(ChannelId(fd as u64))
    }
}

/// A command that is well formed, or now and then has a few bytes changed. Half of them are
/// the next step of an ID in this `state`.
fn command(rng: &mut Rng, id: u32, state: State) -> Vec<u8> {
    let mut address = Address::any(Family::Inet, space::TCP);
    address.ip = ["::ffff:0.0.0.0", "::ffff:192.0.2.2"][rng.usize(..2)].parse().unwrap();
    address.service.1 = rng.u16(..3);
    let ((addr, addr_size), argument) = (address.encode(), rng.u32(..5));
    let conn_param =
        abi::ConnParam { valid: (state != State::RepReceived).into(), ..Default::default() };
    let connect = abi::Connect { id, conn_param, ..Default::default() };
    let (ps, dst_addr, dst_size) = ([space::TCP, space::UDP][rng.usize(..4) / 3], addr, addr_size);
    let cmd = match state {
        _ if rng.bool() => rng.u32(..26),
        State::Idle => [BIND, RESOLVE_ADDR][rng.usize(..2)],
        State::Bound => LISTEN,
        State::AddrResolved => RESOLVE_ROUTE,
        State::RouteResolved => CONNECT,
        State::ReqReceived | State::RepReceived => ACCEPT,
        State::Established | State::DreqReceived => DISCONNECT,
        State::Closed | State::Removed => DESTROY_ID,
        _ => [GET_EVENT, CREATE_ID][rng.usize(..8) / 7],
    };
    let body = match cmd {
        CREATE_ID => abi::CreateId { uid: 1, ps, ..Default::default() }.as_bytes().to_vec(),
        BIND => abi::Bind { id, addr_size, addr, reserved: 0 }.as_bytes().to_vec(),
        RESOLVE_ADDR => {
            abi::ResolveAddr { id, dst_addr, dst_size, ..Default::default() }.as_bytes().to_vec()
        }
        JOIN_MCAST => {
            abi::JoinMcast { id, addr, addr_size, ..Default::default() }.as_bytes().to_vec()
        }
        CONNECT => connect.as_bytes().to_vec(),
        ACCEPT => abi::Accept { uid: 1, connect }.as_bytes().to_vec(),
        RESOLVE_ROUTE | LISTEN | NOTIFY => Order { id, argument }.as_bytes().to_vec(),
        DISCONNECT | REJECT => id.as_bytes().to_vec(),
        _ => Question { response: 0, id, argument }.as_bytes().to_vec(),
    };
    let header = abi::Header { cmd, in_len: body.len() as u16, out_len: 512 };
    let mut bytes = [header.as_bytes(), &body].concat();
    for _ in 0..rng.usize(..40).saturating_sub(36) {
        let at = rng.usize(..bytes.len());
        bytes[at] = rng.u8(..);
    }
    bytes.resize(512, 0);
    bytes
}

#[test]
fn random_commands_leave_nothing_behind() {
    let mut seen = BTreeSet::new();
    for seed in 0..12 {
        let (mut rng, mut cm) = (Rng::with_seed(seed), Cm::default());
        let mut nic = Nic::new(Config { devices: 2, ..Config::default() });
        for step in 0..4000 {
            let ids = cm.ids.select(|_| true);
            let id = rng.choice(ids).unwrap_or(0);
            let (channel, state) =
                cm.ids.get(id).map(|id| (id.channel, id.state)).unwrap_or_default();
            let channel = if rng.u8(..10) == 0 { ChannelId(rng.u64(..3)) } else { channel };
            let guest = Guest(command(&mut rng, id, state));
            let _ = cm.write(&nic, &Caller { memory: &guest, host: &guest, channel }, 0, 512);
            match rng.u32(..400) {
                0 => nic.advance(Duration::from_secs(70)),
                1..4 => nic.set_link(PortId { device: 1, number: 1 }, rng.u8(..4) != 0),
                _ if step == 3500 => {
                    nic.fail_device(1, Health::Unplugged);
                    cm.remove_device(&nic, 1);
                }
                _ => cm.tick(&nic),
            }
            seen.extend(cm.ids.iter().map(|(_, id)| id.state));
        }
        (0..3).for_each(|channel| cm.close(&nic, ChannelId(channel)));
        let is_empty = cm.ids.is_empty() && cm.groups.is_empty() && cm.services.is_empty();
        assert!(is_empty && cm.timers.is_empty() && cm.objects == 0, "{cm:?}");
    }
    for state in [State::ReqReceived, State::Established, State::Timewait, State::Removed] {
        assert!(seen.contains(&state), "{state:?} is not in {seen:?}");
    }
}

#[test]
fn the_id_of_a_request_is_unknown_until_the_request_is_read() {
    let (mut cm, nic) = (Cm::default(), Nic::new(Config { devices: 2, ..Config::default() }));
    let write = |cm: &mut Cm, cmd, body: &[u8]| {
        let header = abi::Header { cmd, in_len: body.len() as u16, out_len: 512 };
        let guest = Guest([header.as_bytes(), body, &[0; 512]].concat());
        cm.write(&nic, &Caller { memory: &guest, host: &guest, channel: ChannelId(0) }, 0, 512)
    };
    let in_state = |cm: &Cm, state| cm.ids.select(|id| id.state == state)[0];
    let mut address = Address::any(Family::Inet, space::TCP);
    (address.ip, address.service.1) = ("::ffff:192.0.2.2".parse().unwrap(), 7471);
    let (addr, addr_size) = address.encode();
    let create = abi::CreateId { uid: 1, ps: space::TCP, ..Default::default() };

    write(&mut cm, CREATE_ID, create.as_bytes()).unwrap();
    let id = in_state(&cm, State::Idle);
    write(&mut cm, BIND, abi::Bind { id, addr_size, addr, reserved: 0 }.as_bytes()).unwrap();
    write(&mut cm, LISTEN, Order { id, argument: 1 }.as_bytes()).unwrap();

    write(&mut cm, CREATE_ID, create.as_bytes()).unwrap();
    let id = in_state(&cm, State::Idle);
    let to = abi::ResolveAddr { id, dst_addr: addr, dst_size: addr_size, ..Default::default() };
    write(&mut cm, RESOLVE_ADDR, to.as_bytes()).unwrap();
    write(&mut cm, RESOLVE_ROUTE, Order { id, argument: 1 }.as_bytes()).unwrap();
    let conn_param = abi::ConnParam { valid: 1, ..Default::default() };
    let connect = |id| abi::Connect { id, conn_param, ..Default::default() };
    write(&mut cm, CONNECT, connect(id).as_bytes()).unwrap();

    let accept = abi::Accept { uid: 1, connect: connect(in_state(&cm, State::ReqReceived)) };
    assert_eq!(write(&mut cm, ACCEPT, accept.as_bytes()), Err(Errno::NOENT));
    while write(&mut cm, GET_EVENT, &[0; 8]).is_ok() {}
    assert_eq!(write(&mut cm, ACCEPT, accept.as_bytes()), Ok(()));
}
