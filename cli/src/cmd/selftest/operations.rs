//! Every operation, at the sizes where something changes.

use std::convert::identity;

use anyhow::{Context, Result};
use mlx5_direct::{Access, Connected, ErrorKind, Operation, Rc, Ud};
use mlx5_hwdefs::{DS_BYTES, GRH_BYTES, MAX_DS};

use super::rig::{Rig, endpoint, send_checked};
use crate::common::endpoint::{DEPTH, Endpoint, contents};
use crate::common::pattern::{compare, data, ensure_data, ensure_eq};

/// Bytes on each side of a write, which the write must leave alone. They also misalign it.
const MARGIN: usize = 7;

/// Returns sizes around a CQE's room for data and around one packet, and then of many packets.
fn sizes<T>(endpoint: &Endpoint<T>) -> impl Iterator<Item = usize> + use<T> {
    let mtu = endpoint.qp.address().mtu().bytes() as usize;
    let limit = endpoint.iface.port.max_message as usize;
    let sizes = [0, 1, 8, 31, 32, 33, 64, 65, mtu - 1, mtu, mtu + 1, 3 * mtu, (256 << 10) + 1];
    sizes.into_iter().filter(move |size| *size <= limit)
}

/// Runs `transfer` with an id and the data for each size.
fn sweep(
    sizes: impl Iterator<Item = usize>,
    mut transfer: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<String> {
    let mut largest = 0;
    for (id, size) in (1..).zip(sizes) {
        transfer(id, &data(id, size)).with_context(|| format!("at {size} bytes"))?;
        largest = size;
    }
    Ok(format!("0 to {largest} bytes"))
}

/// Every other request has an immediate. Its bytes differ, so that a byte swap shows.
fn immediate(id: u64) -> Option<u32> {
    (id % 2 == 1).then_some(0x0102_0300 + id as u32)
}

pub(super) fn send<T: Connected>(rig: &Rig) -> Result<String> {
    let [mut a, mut b] = rig.pair::<T>(identity)?;
    sweep(sizes(&a), |id, bytes| {
        b.qp.receive(id, b.iface.pd.buffer(bytes.len() + MARGIN)?)?;
        let (request, buffer) = (a.qp.send().signaled(id), a.iface.buffer(bytes)?);
        match immediate(id) {
            Some(word) => request.immediate(word).buffer(buffer)?,
            None => request.buffer(buffer)?,
        }
        ensure_eq("the operation", a.done(id)?.operation(), Operation::Send)?;
        let received = b.done(id)?;
        ensure_data(&received, bytes)?;
        ensure_eq("the immediate", received.immediate(), immediate(id))
    })
}

pub(super) fn write<T: Connected>(rig: &Rig) -> Result<String> {
    let [mut a, mut b] = rig.pair::<T>(identity)?;
    sweep(sizes(&a), |id, bytes| {
        let region = b.iface.region(&vec![0; bytes.len() + 2 * MARGIN])?;
        b.qp.receive_empty(id)?;
        let request = a.qp.write(region.remote().at(MARGIN as u64)).signaled(id);
        let expected = match immediate(id) {
            Some(word) => {
                request.immediate(word).buffer(a.iface.buffer(bytes)?)?;
                (Operation::ReceiveWrite, Ok(bytes.len()), Some(word))
            }
            None => {
                request.buffer(a.iface.buffer(bytes)?)?;
                // A receive's CQE cannot overtake the data before it.
                a.qp.send().empty()?;
                (Operation::Receive, Ok(0), None)
            }
        };
        ensure_eq("the operation", a.done(id)?.operation(), Operation::Write)?;
        let received = b.done(id)?;
        compare(&contents(&region)?, &[&[0; MARGIN], bytes, &[0; MARGIN]].concat())?;
        ensure_eq(
            "the receive",
            (received.operation(), received.result(), received.immediate()),
            expected,
        )
    })
}

pub(super) fn read(rig: &Rig) -> Result<String> {
    let [mut a, b] = rig.rc()?;
    sweep(sizes(&a), |id, bytes| {
        let region = b.iface.region(&[&[0; MARGIN], bytes].concat())?;
        let (source, buffer) =
            (region.remote().at(MARGIN as u64), a.iface.pd.buffer(bytes.len() + 1)?);
        a.qp.read(source).signaled(id).into_buffer(buffer, bytes.len())?;
        ensure_data(&a.done(id)?, bytes)
    })
}

pub(super) fn atomics(rig: &Rig) -> Result<String> {
    const START: u64 = 0x0102_0304_ffff_ffff;
    const NEW: u64 = 0x1112_1314_1516_1718;
    rig.require_atomics()?;
    let [mut a, b] = rig.rc()?;
    let word = b.iface.region_with(&START.to_ne_bytes(), Access::REMOTE_ATOMIC)?;
    let reply = || rig.requester.pd.buffer(8);
    a.qp.fetch_add(word.remote(), 2).signaled(0).into_buffer(reply()?)?;
    a.qp.compare_swap(word.remote(), START, 0).signaled(1).into_buffer(reply()?)?;
    a.qp.compare_swap(word.remote(), START + 2, NEW).signaled(2).into_buffer(reply()?)?;
    for (id, expected) in (0..).zip([START, START + 2, START + 2]) {
        ensure_eq("the old value", a.done(id)?.fetched(), Some(expected))?;
    }
    rig.ensure_memory(&word, &NEW.to_ne_bytes())?;
    Ok("fetch-add with a carry, and compare-swap with and without a match".into())
}

pub(super) fn datagrams(rig: &Rig) -> Result<String> {
    let (mut a, mut b) =
        (endpoint::<Ud>(&rig.requester, identity)?, endpoint::<Ud>(&rig.responder, identity)?);
    let (to, mtu) = (a.qp.destination(&b.qp.address())?, a.qp.address().mtu().bytes() as usize);
    let sizes = sizes(&a).filter(|size| *size <= mtu);
    sweep(sizes, |id, bytes| {
        b.qp.receive(id, b.iface.pd.buffer(GRH_BYTES + bytes.len())?)?;
        let request = a.qp.send_to(&to).signaled(id);
        match immediate(id) {
            Some(word) => request.immediate(word).buffer(a.iface.buffer(bytes)?)?,
            None if bytes.len() <= 32 => request.inline(bytes)?,
            None => request.buffer(a.iface.buffer(bytes)?)?,
        }
        a.done(id)?;
        let received = b.done(id)?;
        ensure_data(&received, bytes)?;
        ensure_eq("the immediate", received.immediate(), immediate(id))?;
        ensure_eq("the sender", received.sender().map(|sender| sender.qpn), Some(a.qp.qpn()))
    })
}

/// Each send is rung alone, so it goes by BlueFlame, except for the last few, which do not fit.
pub(super) fn inline(rig: &Rig) -> Result<String> {
    const MOST: usize = 240;
    let mut ends = match rig.pair(|qp| qp.max_inline(MOST)) {
        Err(error) if is_limit(&error) => rig.rc()?,
        ends => ends?,
    };
    let most = ends[0].qp.limits().max_inline.min(MOST);
    sweep(0..=most, |id, bytes| send_checked(&mut ends, id, bytes.len()).map(drop))?;
    Ok(format!("every length that the QP takes, up to {MOST} bytes"))
}

fn is_limit(error: &anyhow::Error) -> bool {
    error.downcast_ref::<mlx5_direct::Error>().is_some_and(|error| error.kind() == ErrorKind::Limit)
}

pub(super) fn largest_wqe(rig: &Rig) -> Result<String> {
    for most in (1..MAX_DS).rev().map(|ds| ds * DS_BYTES - 4) {
        let mut ends = match rig.pair(|qp| qp.max_inline(most)) {
            Err(error) if is_limit(&error) => continue,
            ends => ends?,
        };
        send_checked(&mut ends, 1, most)?;
        return Ok(format!("the largest inline send has {most} bytes"));
    }
    anyhow::bail!("no QP with inline data could be made")
}

pub(super) fn lists(rig: &Rig) -> Result<String> {
    let [mut a, mut b] = rig.pair::<Rc>(|qp| qp.send_sges(3).recv_sges(2))?;
    let bytes = data(1, 5000);
    let (source, target) = (a.iface.region(&bytes)?, a.iface.region(&[0; 300])?);

    let mut buffers = b.iface.pd.buffer(100)?;
    buffers.link(b.iface.pd.buffer(4900)?);
    b.qp.receive(1, buffers)?;
    let list = [source.slice(13..14)?, source.slice(14..14)?, source.slice(14..)?];
    a.qp.send().signaled(1).header(&bytes[..13]).gather(&list)?;
    a.done(1)?;
    ensure_data(&b.done(1)?, &bytes)?;

    let remote = b.iface.region(&bytes)?;
    a.qp.read(remote.remote()).signaled(2).scatter(&[target.sink(201..)?, target.sink(..201)?])?;
    a.done(2)?;
    compare(&contents(&target)?, &[&bytes[99..300], &bytes[..99]].concat())?;
    Ok("an inline header before a gather list, and scatter lists for a receive and a read".into())
}

pub(super) fn unsignalled(rig: &Rig) -> Result<String> {
    let [mut a, b] = rig.rc()?;
    let bytes = data(1, 4 * DEPTH * 8);
    let region = b.iface.region(&vec![0; bytes.len()])?;
    for (id, batch) in (0..).zip(bytes.chunks(DEPTH / 2 * 8)) {
        let start = region.remote().at(id * batch.len() as u64);
        a.qp.chain(|chain| {
            for (at, word) in (0..).step_by(8).zip(batch.chunks(8)) {
                chain.write(start.at(at)).inline(word)?;
            }
            Ok(chain.nop().signaled(id).post()?)
        })?;
        a.done(id)?;
    }
    rig.ensure_memory(&region, &bytes)?;
    Ok(format!("{} writes in chains, each ended by a signalled NOP", bytes.len() / 8))
}

pub(super) fn fence(rig: &Rig) -> Result<String> {
    const LEN: usize = 64 << 10;
    let [mut a, b] = rig.rc()?;
    for id in 0..8 {
        let bytes = data(id, LEN);
        let (source, relay) = (b.iface.region(&bytes)?, a.iface.region(&[0; LEN])?);
        let target = b.iface.region(&[0; 64])?;
        a.qp.read(source.remote()).scatter(&[relay.sink(..)?])?;
        a.qp.write(target.remote()).fence().signaled(id).gather(&[relay.slice(LEN - 64..)?])?;
        a.done(id)?;
        rig.ensure_memory(&relay, &bytes)?;
        rig.ensure_memory(&target, &bytes[LEN - 64..])?;
    }
    Ok("a fenced write carries what the read before it fetched".into())
}
