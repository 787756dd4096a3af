//! Memory windows and indirect keys.

use anyhow::{Context, Result};
use mlx5_direct::{Access, Layout, Rc};

use super::rig::{End, Rig, data, holds, same};

pub(super) fn windows(rig: &Rig) -> Result<String> {
    let [mut owner, mut peer] = rig.pair::<Rc>(|qp| qp.windows())?;
    let region = owner.side.region_with(&[0; 24], Access::WINDOWS)?;
    let (mut window, bytes) = (owner.side.pd.window()?, data(1, 8));

    owner.qp.bind(&mut window, region.piece(8..16)?, Access::REMOTE_WRITE).signaled(1).post()?;
    owner.done(1)?;
    owner.qp.receive_empty(2)?;
    peer.qp.write(window.remote()).inline(&bytes)?;
    peer.qp.send_invalidating(window.remote()).signaled(2).empty()?;
    peer.done(2)?;
    same("the invalidated key", owner.done(2)?.invalidated(), Some(window.remote().rkey()))?;

    owner.qp.bind(&mut window, region.piece(..8)?, Access::REMOTE_WRITE).signaled(3).post()?;
    let token = window.remote();
    owner.qp.invalidate(&mut window).signaled(4).post()?;
    owner.done(3)?;
    owner.done(4)?;
    peer.qp.write(token).signaled(5).inline(&bytes)?;
    let status = peer.failed(5).context("the window is still open")?.status();
    owner.side.landed(&region, &[&[0; 8], &bytes[..], &[0; 8]].concat())?;
    Ok(format!("bound, written and invalidated from each side; then a write gets {status:?}"))
}

/// `layout` must show `expected` to the very next request, and to the peer.
fn shows([a, b]: &mut [End<Rc>; 2], layout: Layout, expected: &[u8]) -> Result<()> {
    let (mut key, len) = (a.side.pd.indirect_key(4)?, expected.len());
    b.qp.receive(1, b.side.pd.buffer(len)?)?;
    a.qp.map(&mut key, layout, Access::REMOTE_READ).post()?;
    a.qp.send().signaled(1).gather(&[key.slice(..)?])?;
    a.done(1)?;
    holds(&b.done(1)?, expected)?;
    b.qp.read(key.remote()).signaled(2).into_buffer(b.side.pd.buffer(len)?, len)?;
    holds(&b.done(2)?, expected)
}

pub(super) fn layouts(rig: &Rig) -> Result<String> {
    let (mut ends, bytes) = (rig.pair::<Rc>(|qp| qp.indirect_keys(4))?, data(1, 256));
    let region = rig.requester.region(&bytes)?;

    let list = [region.piece(100..)?, region.piece(3..50)?];
    let joined = [&bytes[100..], &bytes[3..50]].concat();
    shows(&mut ends, Layout::list(&list), &joined).context("in a list")?;

    let columns = [region.piece(..128)?.strided(8, 32), region.piece(128..)?.strided(4, 16)];
    let rows = (0..4).flat_map(|row| [&bytes[32 * row..][..8], &bytes[128 + 16 * row..][..4]]);
    let rows = rows.collect::<Vec<_>>().concat();
    shows(&mut ends, Layout::interleaved(&columns, 4), &rows)
        .context("in an interleaved layout")?;
    Ok("a list and an interleaved layout, sent from and read by the peer".into())
}

pub(super) fn start_address(rig: &Rig) -> Result<String> {
    let (mut ends, bytes) = (rig.pair::<Rc>(|qp| qp.indirect_keys(4))?, data(1, 256));
    let region = rig.requester.region(&bytes)?;
    shows(&mut ends, Layout::alias(region.piece(..)?, 1 << 40), &bytes)?;
    Ok("an indirect key takes a start address".into())
}
