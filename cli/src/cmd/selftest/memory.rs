//! Registering memory, and the order in which the device writes it.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, bail, ensure};
use mlx5_direct::{Access, DataOrder, Memory, Operation, Rc, RemoteRegion};

use super::rig::{Rig, skip};
use crate::common::endpoint::Endpoint;
use crate::common::pattern::{compare, data, ensure_data};

fn page_size() -> u64 {
    // SAFETY: the call has no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

fn ensure_reads(a: &mut Endpoint<Rc>, remote: RemoteRegion, expected: &[u8]) -> Result<()> {
    let len = expected.len();
    a.qp.read(remote).signaled(1).into_buffer(a.iface.pd.buffer(len)?, len)?;
    ensure_data(&a.done(1)?, expected)
}

pub(super) fn read_only(rig: &Rig) -> Result<String> {
    static BYTES: [u8; 16] = *b"a read-only page";
    let ([mut a, mut b], start) = (rig.rc()?, BYTES.as_ptr().cast_mut());
    let (iova, access) = (start.addr() as u64, Access::REMOTE_READ);
    // SAFETY: the bytes last for ever, and the device cannot write their page.
    let region = unsafe { b.iface.pd.register_raw(start.cast(), BYTES.len(), iova, access) }?;
    ensure_reads(&mut a, region.remote(), &BYTES)?;
    a.qp.receive(2, a.iface.pd.buffer(BYTES.len())?)?;
    b.qp.send().signaled(2).gather(&[region.slice(..)?])?;
    b.done(2)?;
    ensure_data(&a.done(2)?, &BYTES)?;
    Ok("a read-only mapping is read by the peer, and sent".into())
}

/// The iova is aligned to one page and to nothing larger.
pub(super) fn iova(rig: &Rig) -> Result<String> {
    let ([mut a, b], page) = (rig.rc()?, page_size());
    let bytes = data(1, 3 * page as usize);
    let memory = Memory::zeroed(bytes.len())?.with_iova((1 << 40) + page);
    let region = b.iface.pd.shared(memory, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    a.qp.write(region.remote()).signaled(0).buffer(a.iface.buffer(&bytes)?)?;
    a.done(0)?;
    rig.ensure_memory(&region, &bytes)?;
    Ok(format!("a region is reached at its iova, on pages of {page} bytes"))
}

pub(super) fn iova_on_large_pages(rig: &Rig) -> Result<String> {
    ensure!(page_size() > 4096, skip("it needs pages above 4 KiB"));
    let memory = Memory::zeroed(8)?.with_iova(4096);
    let refused = rig.requester.pd.shared(memory, Access::empty()).is_err();
    ensure!(refused, "an iova that is 4 KiB into a page was taken for the page's start");
    iova(rig)
}

pub(super) fn on_demand(rig: &Rig) -> Result<String> {
    let ([mut a, b], page) = (rig.rc()?, page_size() as usize);
    let (bytes, access) = (data(1, page + 8), Access::ON_DEMAND | Access::REMOTE_WRITE);
    let untouched = b.iface.pd.shared(Memory::zeroed(bytes.len())?, access)?;
    a.qp.write(untouched.remote()).signaled(0).buffer(a.iface.buffer(&bytes)?)?;
    a.done(0)?;
    rig.ensure_memory(&untouched, &bytes)?;

    let (start, iova) = (std::ptr::without_provenance_mut(page), page as u64);
    // SAFETY: Linux maps nothing this low, so no write can land.
    let unmapped = unsafe { b.iface.pd.register_raw(start, page, iova, access) }?;
    a.qp.write(unmapped.remote()).signaled(1).inline(&[0; 8])?;
    let status = a.failed(1)?.status();
    Ok(format!("untouched pages take a write, and an unmapped one fails it with {status:?}"))
}

pub(super) fn dropped_region(rig: &Rig) -> Result<String> {
    let [mut a, mut b] = rig.rc()?;
    let (target, bytes) = (a.iface.region(&[0; 8])?, data(1, 8));
    let (held, dropped) = (b.iface.region(&bytes)?, b.iface.region(&bytes)?);
    b.qp.write(target.remote()).signaled(1).gather(&[dropped.slice(..)?])?;
    b.qp.write(target.remote()).gather(&[held.slice(..)?])?;
    b.done(1)?;
    let (kept, revoked) = (held.remote(), dropped.remote());
    drop((held, dropped));
    ensure_reads(&mut a, kept, &bytes)?;
    a.qp.read(revoked).signaled(2).into_buffer(a.iface.pd.buffer(8)?, 8)?;
    a.failed(2).context("the rkey of a dropped region still works")?;
    Ok("a dropped region loses its rkey at once, unless an outstanding request names it".into())
}

/// While the child lives, a write by the parent copies any page that the two share.
pub(super) fn fork(rig: &Rig) -> Result<String> {
    const LEN: usize = 320;
    let ([mut a, b], bytes) = (rig.rc()?, data(1, LEN));
    let [before, memory, after] = [(); 3].map(|()| vec![1u8; LEN]);
    let mut region = b.iface.pd.shared(memory, Access::REMOTE_READ)?;
    let (reader, writer) = io::pipe()?;
    // SAFETY: the child only reads memory and makes system calls, so it needs no other thread.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            let sum = before.as_ptr().read_volatile() + after.as_ptr().read_volatile();
            libc::close(writer.as_raw_fd());
            libc::read(reader.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1);
            libc::_exit((sum != 2).into());
        }
        child
    };
    if child < 0 {
        bail!(skip(format!("cannot fork: {}", io::Error::last_os_error())));
    }
    let written = region.write(0, &bytes).map_err(Into::into);
    let read = written.and_then(|()| ensure_reads(&mut a, region.remote(), &bytes));
    drop(writer);
    let mut status = -1;
    // SAFETY: `status` is writable. The child ends once the pipe is closed.
    unsafe { libc::waitpid(child, &mut status, 0) };
    ensure!(status == 0, "the child lacked its heap, and ended with status {status:#x}");
    read.context("the device no longer has the parent's page")?;
    Ok("the device keeps the parent's pages, and the child keeps its heap".into())
}

/// Spins on the end of a write, and then looks at the bytes that are promised to be there.
pub(super) fn data_order(rig: &Rig) -> Result<String> {
    const ROUNDS: u64 = 200;
    let [mut a, b] = rig.rc()?;
    let len = (64 << 10).min(a.iface.port.max_message as usize & !127);
    let (promised, what) = match b.qp.data_in_order(Operation::Write) {
        DataOrder::WholeMessage => (len, "a whole write"),
        DataOrder::Aligned128Bytes => (128, "an aligned block of 128 bytes"),
        _ => bail!(skip("ibv_query_qp_data_in_order promises no order, so none is relied on")),
    };
    let (mut source, target) = (a.iface.region(&vec![0; len])?, b.iface.region(&vec![0; len])?);
    let mut seen = vec![0; promised];
    for round in 1..=ROUNDS {
        let (bytes, old) = (data(round, len), target.load_acquire(len - 8)?);
        source.write(0, &bytes)?;
        a.qp.write(target.remote()).signaled(round).gather(&[source.slice(..)?])?;
        a.qp.ring();
        // A pause between two looks would give late bytes the time to land.
        let has_changed = || (0..10_000).any(|_| target.load_acquire(len - 8) != Ok(old));
        rig.deadline.until(|| Ok(has_changed().then_some(())))?;
        target.read(len - promised, &mut seen)?;
        let late = compare(&seen[..promised - 8], &bytes[len - promised..len - 8]);
        late.with_context(|| format!("the end of {what} came before the rest"))?;
        a.done(round)?;
        rig.ensure_memory(&target, &bytes)?;
    }
    Ok(format!("{what} landed in order {ROUNDS} times, as the query promises"))
}
