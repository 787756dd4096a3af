//! Raw Ethernet. Frames go from a made-up address to that same address, which no switch forwards.

use anyhow::{Context, Result};
use mlx5_direct::{Checksums, Completion, Ethernet, Flow, FlowRule, QpBuilder};

use super::rig::{End, Rig, Skip, Tune, data, holds, poll, same};

/// Locally administered.
const MAC: [u8; 6] = *b"\x02mlx5d";
const IP: usize = 14;
const TCP: usize = IP + 20;
const HEADERS: usize = TCP + 20;

struct Wire {
    a: End<Ethernet>,
    b: End<Ethernet>,
    _rule: FlowRule,
}

impl Wire {
    fn new(rig: &Rig, sender: impl Tune<QpBuilder<Ethernet>>) -> Result<Self> {
        Self::between(rig.requester.end(sender)?, rig.responder.end(|qp| qp)?)
    }

    fn between(a: End<Ethernet>, mut b: End<Ethernet>) -> Result<Self> {
        b.qp.refill((0..).zip(b.side.pd.buffers(8, 2048)?))?;
        let _rule = b.qp.steer(Flow::matching().destination_mac(MAC))?;
        Ok(Self { a, b, _rule })
    }

    /// Request 1 must succeed, and these frames must arrive. Gives the last.
    fn carries(&mut self, frames: &[Vec<u8>]) -> Result<Completion> {
        let Self { a, b, .. } = self;
        a.done(1)?;
        let why = "the send completed, but the port does not loop frames back to be checked";
        let mut received = b.side.soon(|| poll(&mut b.cq))?.ok_or(Skip::new(why))?;
        for (number, frame) in frames.iter().enumerate() {
            if number > 0 {
                received = b.side.next(&mut b.cq)?;
            }
            holds(&received, frame).with_context(|| format!("in frame {number}"))?;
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
    let mut wire = Wire::new(rig, |qp| qp)?;
    let [short, long] = [6, 1000].map(|len| segment(0, 0, &data(1, len)));
    wire.a.qp.send_frame().inline(&short)?;
    wire.a.qp.send_frame().signaled(1).buffer(wire.a.side.buffer(&long)?)?;
    wire.carries(&[short, long])?;
    Ok("frames, inline and from a buffer, steered by their address".into())
}

pub(super) fn self_loopback(rig: &Rig) -> Result<String> {
    let (side, frame) = (&rig.requester, segment(0, 0, &data(1, 6)));
    let mut wire = Wire::between(side.end(|qp| qp)?, side.end(QpBuilder::self_loopback)?)?;
    wire.a.qp.send_frame().signaled(1).inline(&frame)?;
    wire.carries(&[frame])?;
    Ok("a QP that asks for its own context's frames gets them".into())
}

pub(super) fn checksums(rig: &Rig) -> Result<String> {
    let (mut wire, frame) = (Wire::new(rig, |qp| qp)?, segment(0, 0, &data(1, 101)));
    wire.a.qp.send_frame().checksums().signaled(1).buffer(wire.a.side.buffer(&frame)?)?;
    let received = wire.carries(&[with_checksums(frame)])?;
    same("the verdict", received.checksums(), Checksums::all())?;
    Ok("IPv4 and TCP checksums are filled in, and found right".into())
}

pub(super) fn tso(rig: &Rig) -> Result<String> {
    const MSS: usize = 1000;
    let (mut wire, payload) = (Wire::new(rig, QpBuilder::tso)?, data(1, 2500));
    let (packet, buffer) = (segment(0, 0, &payload), wire.a.side.buffer(&payload)?);
    wire.a.qp.send_segmented(&packet[..HEADERS], MSS as u16).signaled(1).buffer(buffer)?;
    let cut =
        |(number, piece)| with_checksums(segment(number, MSS as u32 * u32::from(number), piece));
    wire.carries(&(0..).zip(payload.chunks(MSS)).map(cut).collect::<Vec<_>>())?;
    Ok("one packet arrives as three segments".into())
}

pub(super) fn multi_packet(rig: &Rig) -> Result<String> {
    let mut wire = Wire::new(rig, |qp| qp.multi_packet().send_sges(3))?;
    let frames = [6, 100, 1000].map(|len| segment(0, 0, &data(len as u64, len)));
    let mut buffers = wire.a.side.buffer(&frames[0])?;
    for frame in &frames[1..] {
        buffers.link(wire.a.side.buffer(frame)?);
    }
    wire.a.qp.send_frames().signaled(1).buffers(buffers)?;
    wire.carries(&frames)?;
    Ok("three frames from one WQE".into())
}
