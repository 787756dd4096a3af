//! Local copies by the NIC.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use mlx5_direct::{Access, Backend, Memory, ProtectionDomain, Region, Shared};
use mlx5_emulator::{Emulator, Nic};
use mlx5_transport::ErrorKind;
use mlx5_transport::job::Copier;

use crate::support::{PATIENCE, assert_error, domain, pattern};

/// Access flags of the source and the destination that make a copy a WRITE, a READ, or both.
const ACCESS: [(Access, Access); 3] = [
    (Access::empty(), Access::REMOTE_WRITE),
    (Access::REMOTE_READ, Access::empty()),
    (Access::empty(), Access::empty()),
];

fn on_both_back_ends(emulator: Emulator, body: impl Fn(&Nic, &ProtectionDomain, &mut Copier)) {
    emulator.pedantic(true).test(|nic| {
        for pd in [Backend::Direct, Backend::Verbs].map(domain) {
            body(nic, &pd, &mut Copier::new(&pd).unwrap());
        }
    });
}

fn zeros(pd: &ProtectionDomain, len: usize, access: Access) -> Region<Shared> {
    pd.shared(Memory::zeroed(len).unwrap(), access).unwrap()
}

fn contents(region: &Region<Shared>) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

pub(crate) fn copies_any_length(pd: &ProtectionDomain, copier: &mut Copier, lengths: &[usize]) {
    for ((reads, writes), &len) in
        ACCESS.into_iter().flat_map(|access| lengths.iter().map(move |len| (access, len)))
    {
        let (from, to) =
            (pd.frozen(pattern(len + 3, len), reads).unwrap(), zeros(pd, len + 6, writes));
        let copying = copier.copy(&from, 3..3 + len, &to, 5).unwrap();
        copier.wait(&copying, PATIENCE).unwrap();
        assert!(
            contents(&to) == [&[0; 5], &from[3..], &[0]].concat(),
            "{len} bytes, {reads:?}, {writes:?}"
        );
    }
}

#[test]
fn a_copy_works_whatever_the_regions_access_flags() {
    on_both_back_ends(Emulator::new(), |_, pd, copier| {
        copies_any_length(pd, copier, &[0, 1, 4097, 600_000])
    });
}

#[test]
fn a_copy_may_take_more_wqes_than_the_queue_holds() {
    on_both_back_ends(Emulator::new().max_message(4096), |_, pd, copier| {
        copies_any_length(pd, copier, &[1_200_000])
    });
}

#[test]
fn a_dma_buf_is_copied_to_and_from() {
    on_both_back_ends(Emulator::new(), |_, pd, copier| {
        // SAFETY: the name is a C string, and the new descriptor has no other owner.
        let file = unsafe {
            File::from_raw_fd(libc::memfd_create(c"dma-buf".as_ptr(), libc::MFD_CLOEXEC))
        };
        file.set_len(4096).unwrap();
        for (seed, access) in
            [Access::empty(), Access::REMOTE_READ | Access::REMOTE_WRITE].into_iter().enumerate()
        {
            // SAFETY: the file is not mapped.
            let device =
                unsafe { pd.register_dmabuf(file.as_fd(), 0, 4096, 1 << 32, access) }.unwrap();
            let (from, back) = (
                pd.frozen(pattern(100, seed), Access::empty()).unwrap(),
                zeros(pd, 100, Access::empty()),
            );
            let there = copier.copy(&from, 0..100, &device, 7).unwrap();
            copier.wait(&there, PATIENCE).unwrap();
            let within = copier.copy(&device, 7..107, &device, 1000).unwrap();
            copier.wait(&within, PATIENCE).unwrap();
            let home = copier.copy(&device, 1000..1100, &back, 0).unwrap();
            copier.wait(&home, PATIENCE).unwrap();
            let mut bytes = [0; 100];
            file.read_exact_at(&mut bytes, 1000).unwrap();
            assert_eq!((&bytes[..], &contents(&back)[..]), (&from[..], &from[..]));
        }
    });
}

#[test]
fn a_copy_is_asynchronous_and_outlives_its_regions() {
    on_both_back_ends(Emulator::new(), |nic, pd, copier| {
        for (reads, writes) in ACCESS {
            let (from, to) = (pd.frozen(pattern(64, 0), reads).unwrap(), zeros(pd, 64, writes));
            nic.pause();
            let copying = copier.copy(&from, 0..64, &to, 0).unwrap();
            drop(from);
            assert!(!copier.test(&copying).unwrap() && copying.result().is_none());
            assert_error(
                copier.wait(&copying, Duration::from_millis(1)),
                ErrorKind::TimedOut,
                "not finished",
            );
            nic.resume();
            copier.wait(&copying, PATIENCE).unwrap();
            assert_eq!(contents(&to), pattern(64, 0));

            let from = pd.frozen(pattern(64, 0), reads).unwrap();
            nic.pause();
            let copying = copier.copy(&from, 0..64, &to, 0).unwrap();
            drop(to);
            nic.resume();
            copier.wait(&copying, PATIENCE).unwrap();
        }
    });
}

#[test]
fn a_completion_object_that_is_held_is_never_reused() {
    on_both_back_ends(Emulator::new(), |nic, pd, copier| {
        let (from, to) =
            (pd.frozen(pattern(900, 0), Access::empty()).unwrap(), zeros(pd, 900, Access::empty()));
        let copies = (0..900).map(|at| copier.copy(&from, at..at + 1, &to, at).unwrap());
        let held: Vec<_> =
            copies.enumerate().filter(|(at, _)| at % 3 == 2).map(|(_, copying)| copying).collect();
        copier.wait(&held[299], PATIENCE).unwrap();
        assert_eq!(contents(&to), &from[..]);
        nic.pause();
        let fresh: Vec<_> = (0..100).map(|_| copier.copy(&from, 0..1, &to, 0).unwrap()).collect();
        assert!(fresh.iter().all(|copying| copying.result().is_none()));
        assert!(held.iter().all(|copying| copying.result().is_some_and(|result| result.is_ok())));
        nic.resume();
    });
}

#[test]
fn a_bad_copy_is_refused_and_the_next_works() {
    on_both_back_ends(Emulator::new(), |_, pd, copier| {
        let (region, kind) = (zeros(pd, 100, Access::REMOTE_WRITE), ErrorKind::InvalidInput);
        let foreign = zeros(&pd.device().protection_domain().unwrap(), 100, Access::REMOTE_WRITE);
        assert_error(
            copier.copy(&region, 0..10, &foreign, 0),
            kind,
            "destination belongs to another",
        );
        assert_error(copier.copy(&foreign, 0..10, &region, 0), kind, "source belongs to another");
        assert_error(copier.copy(&region, 95..101, &region, 0), kind, "outside the source");
        assert_error(
            copier.copy(&region, 0..10, &region, usize::MAX),
            kind,
            "outside the destination",
        );
        assert_error(copier.copy(&region, 0..10, &region, 9), kind, "overlap");
        let copying = copier.copy(&region, 0..10, &region, 10).unwrap();
        copier.wait(&copying, PATIENCE).unwrap();
    });
}

#[test]
fn a_failed_copy_says_so_and_the_copier_recovers() {
    on_both_back_ends(Emulator::new(), |nic, pd, copier| {
        let (from, to) =
            (pd.frozen(pattern(8, 0), Access::empty()).unwrap(), zeros(pd, 8, Access::empty()));
        nic.link_down(0);
        let copies = [0, 4].map(|at| copier.copy(&from, at..at + 4, &to, at).unwrap());
        for copying in &copies {
            assert_error(copier.wait(copying, PATIENCE), ErrorKind::Device, "");
        }
        nic.link_up(0);
        copies_any_length(pd, copier, &[8]);
    });
}
