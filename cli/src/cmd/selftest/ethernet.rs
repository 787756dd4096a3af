//! Raw Ethernet. Frames go from a made-up address to that same address, which no switch forwards.

use anyhow::{Context, Result};
use mlx5_direct::{Checksums, Completion, Ethernet, Flow, FlowRule, QpBuilder};

use super::rig::{Rig, endpoint, skip};
use crate::common::endpoint::{Endpoint, Tune, poll};
use crate::common::pattern::{data, ensure_data, ensure_eq};

/// A locally administered address.
const MAC: [u8; 6] = *b"\x02mlx5d";
const IP: usize = 14;
const TCP: usize = IP + 20;
const HEADERS: usize = TCP + 20;

/// A sender, and a receiver to which `MAC` is steered.
struct Loopback {
    a: Endpoint<Ethernet>,
    b: Endpoint<Ethernet>,
    _rule: FlowRule,
}

impl Loopback {
    fn new(rig: &Rig, sender: impl Tune<QpBuilder<Ethernet>>) -> Result<Self> {
        Self::between(endpoint(&rig.requester, sender)?, endpoint(&rig.responder, |qp| qp)?)
    }

    fn between(a: Endpoint<Ethernet>, mut b: Endpoint<Ethernet>) -> Result<Self> {
        b.qp.refill((0..).zip(b.iface.pd.buffers(8, 2048)?))?;
        let _rule = b.qp.steer(Flow::matching().destination_mac(MAC))?;
        Ok(Self { a, b, _rule })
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

/// A TCP segment between two documentation addresses, with no checksums yet.
fn segment(number: u16, sequence: u32, payload: &[u8]) -> Vec<u8> {
    let len = (HEADERS - IP + payload.len()) as u16;
    let ethernet = [&MAC[..], &MAC, &[0x08, 0x00]].concat();
    let ip_tail = [0x40, 0, 1, 6, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2];
    let ip = [&[0x45, 0][..], &len.to_be_bytes(), &number.to_be_bytes(), &ip_tail].concat();
    let tcp_tail = [0, 0, 0, 1, 0x50, 0x10, 0xff, 0xff, 0, 0, 0, 0];
    let tcp = [&[0, 9, 0, 9][..], &sequence.to_be_bytes(), &tcp_tail].concat();
    [&ethernet[..], &ip, &tcp, payload].concat()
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
    let [short, long] = [6, 1000].map(|len| segment(0, 0, &data(1, len)));
    loopback.a.qp.send_frame().inline(&short)?;
    loopback.a.qp.send_frame().signaled(1).buffer(loopback.a.iface.buffer(&long)?)?;
    loopback.expect(rig, &[short, long])?;
    Ok("frames, inline and from a buffer, steered by their address".into())
}

pub(super) fn self_loopback(rig: &Rig) -> Result<String> {
    let (iface, frame) = (&rig.requester, segment(0, 0, &data(1, 6)));
    let mut loopback =
        Loopback::between(endpoint(iface, |qp| qp)?, endpoint(iface, QpBuilder::self_loopback)?)?;
    loopback.a.qp.send_frame().signaled(1).inline(&frame)?;
    loopback.expect(rig, &[frame])?;
    Ok("a QP that asks for its own context's frames gets them".into())
}

pub(super) fn checksums(rig: &Rig) -> Result<String> {
    let (mut loopback, frame) = (Loopback::new(rig, |qp| qp)?, segment(0, 0, &data(1, 101)));
    loopback.a.qp.send_frame().checksums().signaled(1).buffer(loopback.a.iface.buffer(&frame)?)?;
    let received = loopback.expect(rig, &[with_checksums(frame)])?;
    ensure_eq("the checksum status", received.checksums(), Checksums::all())?;
    Ok("IPv4 and TCP checksums are filled in, and found right".into())
}

pub(super) fn tso(rig: &Rig) -> Result<String> {
    const MSS: usize = 1000;
    let (mut loopback, payload) = (Loopback::new(rig, QpBuilder::tso)?, data(1, 2500));
    let (packet, buffer) = (segment(0, 0, &payload), loopback.a.iface.buffer(&payload)?);
    loopback.a.qp.send_segmented(&packet[..HEADERS], MSS as u16).signaled(1).buffer(buffer)?;
    let cut =
        |(number, piece)| with_checksums(segment(number, MSS as u32 * u32::from(number), piece));
    loopback.expect(rig, &(0..).zip(payload.chunks(MSS)).map(cut).collect::<Vec<_>>())?;
    Ok("one packet arrives as three segments".into())
}

pub(super) fn multi_packet(rig: &Rig) -> Result<String> {
    let mut loopback = Loopback::new(rig, |qp| qp.multi_packet().send_sges(3))?;
    let frames = [6, 100, 1000].map(|len| segment(0, 0, &data(len as u64, len)));
    let mut buffers = loopback.a.iface.buffer(&frames[0])?;
    for frame in &frames[1..] {
        buffers.link(loopback.a.iface.buffer(frame)?);
    }
    loopback.a.qp.send_frames().signaled(1).buffers(buffers)?;
    loopback.expect(rig, &frames)?;
    Ok("three frames from one WQE".into())
}
