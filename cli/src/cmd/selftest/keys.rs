//! Memory windows and indirect keys.

use anyhow::{Context, Result};
use mlx5_direct::{Access, Layout, Rc};

use super::rig::Rig;
use crate::common::endpoint::Endpoint;
use crate::common::pattern::{data, ensure_data, ensure_eq};

pub(super) fn windows(rig: &Rig) -> Result<String> {
    let [mut owner, mut peer] = rig.pair::<Rc>(|qp| qp.windows())?;
    let region = owner.iface.region_with(&[0; 24], Access::WINDOWS)?;
    let (mut window, bytes) = (owner.iface.pd.window()?, data(1, 8));

    owner.qp.bind(&mut window, region.piece(8..16)?, Access::REMOTE_WRITE).signaled(1).post()?;
    owner.done(1)?;
    owner.qp.receive_empty(2)?;
    peer.qp.write(window.remote()).inline(&bytes)?;
    peer.qp.send_invalidating(window.remote()).signaled(2).empty()?;
    peer.done(2)?;
    ensure_eq("the invalidated key", owner.done(2)?.invalidated(), Some(window.remote().rkey()))?;

    owner.qp.bind(&mut window, region.piece(..8)?, Access::REMOTE_WRITE).signaled(3).post()?;
    let stale = window.remote();
    owner.qp.invalidate(&mut window).signaled(4).post()?;
    owner.done(3)?;
    owner.done(4)?;
    peer.qp.write(stale).signaled(5).inline(&bytes)?;
    let status = peer.failed(5).context("the window is still open")?.status();
    rig.ensure_memory(&region, &[&[0; 8], &bytes[..], &[0; 8]].concat())?;
    Ok(format!("bound, written and invalidated from each side; then a write gets {status:?}"))
}

/// Maps a key to `layout`. The very next request, and then the peer, must read `expected` from it.
fn check_layout([a, b]: &mut [Endpoint<Rc>; 2], layout: Layout, expected: &[u8]) -> Result<()> {
    let (mut key, len) = (a.iface.pd.indirect_key(4)?, expected.len());
    b.qp.receive(1, b.iface.pd.buffer(len)?)?;
    a.qp.map(&mut key, layout, Access::REMOTE_READ).post()?;
    a.qp.send().signaled(1).gather(&[key.slice(..)?])?;
    a.done(1)?;
    ensure_data(&b.done(1)?, expected)?;
    b.qp.read(key.remote()).signaled(2).into_buffer(b.iface.pd.buffer(len)?, len)?;
    ensure_data(&b.done(2)?, expected)
}

pub(super) fn layouts(rig: &Rig) -> Result<String> {
    let (mut ends, bytes) = (rig.pair::<Rc>(|qp| qp.indirect_keys(4))?, data(1, 256));
    let region = rig.requester.region(&bytes)?;

    let list = [region.piece(100..)?, region.piece(3..50)?];
    let joined = [&bytes[100..], &bytes[3..50]].concat();
    check_layout(&mut ends, Layout::list(&list), &joined).context("in a list")?;

    let columns = [region.piece(..128)?.strided(8, 32), region.piece(128..)?.strided(4, 16)];
    let rows = (0..4).flat_map(|row| [&bytes[32 * row..][..8], &bytes[128 + 16 * row..][..4]]);
    let rows = rows.collect::<Vec<_>>().concat();
    check_layout(&mut ends, Layout::interleaved(&columns, 4), &rows)
        .context("in an interleaved layout")?;
    Ok("a list and an interleaved layout, sent from and read by the peer".into())
}

pub(super) fn start_address(rig: &Rig) -> Result<String> {
    let (mut ends, bytes) = (rig.pair::<Rc>(|qp| qp.indirect_keys(4))?, data(1, 256));
    let region = rig.requester.region(&bytes)?;
    check_layout(&mut ends, Layout::alias(region.piece(..)?, 1 << 40), &bytes)?;
    Ok("an indirect key takes a start address".into())
}
