//! Raw Ethernet. Frames go from the port's own address to that same address. A card loops those
//! back, as in the kernel's self-test, and no other program sends them.

use std::fs;
use std::net::Ipv6Addr;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Checksums, Completion, Ethernet, Flow, FlowRule, QpBuilder};

use super::rig::{Rig, endpoint, skip};
use crate::common::endpoint::{Endpoint, Iface, Tune, poll};
use crate::common::pattern::{data, ensure_data, ensure_eq};

/// The TCP port of each frame.
const DISCARD: u16 = 9;
const IP: usize = 14;
const TCP: usize = IP + 20;
const HEADERS: usize = TCP + 20;

/// The address of the port.
#[derive(Clone, Copy)]
struct Mac([u8; 6]);

impl Mac {
    /// The last resort is a locally administered address, which a card may not loop back.
    fn of(iface: &Iface) -> Self {
        Self::in_gids(iface).or_else(|| Self::in_sysfs(iface)).unwrap_or(Self(*b"\x02mlx5d"))
    }

    /// The kernel makes a RoCE port's first GID from the address, as a modified EUI-64.
    fn in_gids(iface: &Iface) -> Option<Self> {
        iface.port.gids.iter().find_map(|entry| match entry.gid.octets() {
            [0xfe, 0x80, .., a, b, c, 0xff, 0xfe, d, e, f] => Some(Self([a ^ 2, b, c, d, e, f])),
            _ => None,
        })
    }

    fn in_sysfs(iface: &Iface) -> Option<Self> {
        let name = &iface.device().info().name;
        let all = fs::read_dir(format!("/sys/class/infiniband/{name}/device/net")).ok()?;
        all.flatten().find_map(|interface| {
            let read = |file| fs::read_to_string(interface.path().join(file)).ok();
            // In switchdev mode the uplink is "p0", beside representors such as "pf0vf1".
            let is_representor = read("phys_port_name").is_some_and(|name| name.contains("pf"));
            let is_ours =
                !is_representor && read("dev_port")?.trim().parse() == Ok(iface.port.number - 1);
            let digits = read("address").filter(|_| is_ours)?.trim().replace(':', "");
            let [_, _, mac @ ..] = u64::from_str_radix(&digits, 16).ok()?.to_be_bytes();
            Some(Self(mac))
        })
    }

    /// Matches both addresses, so that the rule takes none of the host's traffic.
    fn flow(self) -> Flow {
        Flow::matching().destination_mac(self.0).source_mac(self.0)
    }

    /// A TCP segment between two documentation addresses, with no checksums yet.
    fn segment(self, number: u16, sequence: u32, payload: &[u8]) -> Vec<u8> {
        let len = (HEADERS - IP + payload.len()) as u16;
        let ethernet = [&self.0[..], &self.0, &[0x08, 0x00]].concat();
        let ip_tail = [0x40, 0, 1, 6, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2];
        let ip = [&[0x45, 0][..], &len.to_be_bytes(), &number.to_be_bytes(), &ip_tail].concat();
        let tcp_tail = [0, 0, 0, 1, 0x50, 0x10, 0xff, 0xff, 0, 0, 0, 0];
        let ports = [DISCARD.to_be_bytes(); 2].concat();
        [&ethernet[..], &ip, &ports, &sequence.to_be_bytes(), &tcp_tail, payload].concat()
    }
}

/// A sender, and a receiver to which its frames are steered.
struct Loopback {
    a: Endpoint<Ethernet>,
    b: Endpoint<Ethernet>,
    mac: Mac,
    rule: FlowRule,
}

impl Loopback {
    fn new(rig: &Rig, sender: impl Tune<QpBuilder<Ethernet>>) -> Result<Self> {
        Self::between(endpoint(&rig.requester, sender)?, endpoint(&rig.responder, |qp| qp)?)
    }

    fn between(a: Endpoint<Ethernet>, mut b: Endpoint<Ethernet>) -> Result<Self> {
        b.qp.refill((0..).zip(b.iface.pd.buffers(8, 2048)?))?;
        let mac = Mac::of(&b.iface);
        let rule = b.qp.steer(mac.flow())?;
        Ok(Self { a, b, mac, rule })
    }

    /// Request 1 must succeed, and these frames must arrive. Returns the last receive.
    fn expect(&mut self, rig: &Rig, frames: &[Vec<u8>]) -> Result<Completion> {
        let Self { a, b, .. } = self;
        a.done(1)?;
        let why = "the send completed, but the port does not loop frames back to be checked";
        let mut received = rig.soon(|| poll(&mut b.cq))?.ok_or(skip(why))?;
        for (number, frame) in frames.iter().enumerate() {
            if number > 0 {
                received = rig.deadline.until(|| poll(&mut b.cq))?;
            }
            ensure_data(&received, frame).with_context(|| format!("in frame {number}"))?;
        }
        Ok(received)
    }
}

fn with_checksums(mut frame: Vec<u8>) -> Vec<u8> {
    let checksum = |bytes: &[u8]| {
        let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
        let sum: u32 = bytes.chunks(2).map(word).sum();
        (!(((sum - 1) % 0xffff + 1) as u16)).to_be_bytes()
    };
    let len = ((frame.len() - TCP) as u16).to_be_bytes();
    let tcp = checksum(&[&frame[IP + 12..TCP], &[0, 6], &len, &frame[TCP..]].concat());
    let ip = checksum(&frame[IP..TCP]);
    frame[IP + 10..][..2].copy_from_slice(&ip);
    frame[TCP + 16..][..2].copy_from_slice(&tcp);
    frame
}

pub(super) fn frames(rig: &Rig) -> Result<String> {
    let mut loopback = Loopback::new(rig, |qp| qp)?;
    let [short, long] = [6, 1000].map(|len| loopback.mac.segment(0, 0, &data(1, len)));
    loopback.a.qp.send_frame().inline(&short)?;
    loopback.a.qp.send_frame().signaled(1).buffer(loopback.a.iface.buffer(&long)?)?;
    loopback.expect(rig, &[short, long])?;
    Ok("frames, inline and from a buffer, steered by their address".into())
}

pub(super) fn self_loopback(rig: &Rig) -> Result<String> {
    let iface = &rig.requester;
    let mut loopback =
        Loopback::between(endpoint(iface, |qp| qp)?, endpoint(iface, QpBuilder::self_loopback)?)?;
    let frame = loopback.mac.segment(0, 0, &data(1, 6));
    loopback.a.qp.send_frame().signaled(1).inline(&frame)?;
    loopback.expect(rig, &[frame])?;
    Ok("a QP that asks for its own context's frames gets them".into())
}

pub(super) fn checksums(rig: &Rig) -> Result<String> {
    let mut loopback = Loopback::new(rig, |qp| qp)?;
    let frame = loopback.mac.segment(0, 0, &data(1, 101));
    loopback.a.qp.send_frame().checksums().signaled(1).buffer(loopback.a.iface.buffer(&frame)?)?;
    let received = loopback.expect(rig, &[with_checksums(frame)])?;
    ensure_eq("the checksum status", received.checksums(), Checksums::all())?;
    Ok("IPv4 and TCP checksums are filled in, and found right".into())
}

pub(super) fn tso(rig: &Rig) -> Result<String> {
    const MSS: usize = 1000;
    let (mut loopback, payload) = (Loopback::new(rig, QpBuilder::tso)?, data(1, 2500));
    let (packet, buffer) =
        (loopback.mac.segment(0, 0, &payload), loopback.a.iface.buffer(&payload)?);
    loopback.a.qp.send_segmented(&packet[..HEADERS], MSS as u16).signaled(1).buffer(buffer)?;
    let mac = loopback.mac;
    let cut = |(number, piece)| {
        with_checksums(mac.segment(number, MSS as u32 * u32::from(number), piece))
    };
    loopback.expect(rig, &(0..).zip(payload.chunks(MSS)).map(cut).collect::<Vec<_>>())?;
    Ok("one packet arrives as three segments".into())
}

pub(super) fn multi_packet(rig: &Rig) -> Result<String> {
    let mut loopback = Loopback::new(rig, |qp| qp.multi_packet().send_sges(3))?;
    let frames = [6, 100, 1000].map(|len| loopback.mac.segment(0, 0, &data(len as u64, len)));
    let mut buffers = loopback.a.iface.buffer(&frames[0])?;
    for frame in &frames[1..] {
        buffers.link(loopback.a.iface.buffer(frame)?);
    }
    loopback.a.qp.send_frames().signaled(1).buffers(buffers)?;
    loopback.expect(rig, &frames)?;
    Ok("three frames from one WQE".into())
}

pub(super) fn without_roce(rig: &Rig) -> Result<String> {
    let why = "it needs a port with RoCE off, as in switchdev mode";
    ensure!(!rig.requester.port.has_rdma(), skip(why));
    frames(rig).map(|_| "a port with no GID carries frames".into())
}

/// The rule names a TCP port, and no IP address.
pub(super) fn ports(rig: &Rig) -> Result<String> {
    let mut loopback = Loopback::new(rig, |qp| qp)?;
    let frame = loopback.mac.segment(0, 0, &data(1, 6));
    loopback.a.qp.send_frame().signaled(1).inline(&frame)?;
    loopback.expect(rig, std::slice::from_ref(&frame))?;

    loopback.rule = loopback.b.qp.steer(loopback.mac.flow().tcp(None, Some(DISCARD)))?;
    let (ipv6, tcp_len) = (over_ipv6(&frame), frame.len() - TCP);
    for frame in [frame, ipv6] {
        let (mut other, port) = (frame.clone(), frame.len() - tcp_len + 3);
        other[port] += 1;
        loopback.a.qp.send_frame().buffer(loopback.a.iface.buffer(&other)?)?;
        loopback.a.qp.send_frame().buffer(loopback.a.iface.buffer(&frame)?)?;
        loopback.a.qp.drain(&mut loopback.a.cq, rig.deadline.timeout, drop)?;
        let received = rig.deadline.until(|| poll(&mut loopback.b.cq))?;
        ensure_data(&received, &frame).context("in the first frame that the rule took")?;
    }
    Ok("a rule with a port and no IP address takes that port's frames, on IPv4 and IPv6".into())
}

/// The same segment, between two of IPv6's documentation addresses.
fn over_ipv6(frame: &[u8]) -> Vec<u8> {
    let address = |host| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host).octets();
    let start = [0x86, 0xdd, 0x60, 0, 0, 0, 0, (frame.len() - TCP) as u8, 6, 1];
    [&frame[..IP - 2], &start, &address(1), &address(2), &frame[TCP..]].concat()
}

pub(super) fn priorities(rig: &Rig) -> Result<String> {
    const LAST: u16 = 15;
    let mut loopback = Loopback::new(rig, |qp| qp)?;
    let (flow, frame) = (loopback.mac.flow(), loopback.mac.segment(0, 0, &data(1, 6)));
    loopback.rule = loopback.b.qp.steer(flow.priority(LAST))?;
    loopback.a.qp.send_frame().signaled(1).inline(&frame)?;
    loopback.expect(rig, &[frame])?;
    Ok(format!("a rule of priority {LAST} takes its frames"))
}
