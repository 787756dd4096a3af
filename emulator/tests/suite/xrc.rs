//! XRC: one target QP serves the SRQs of every process in its domain.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use mlx5_emulator::{Feature, Nic, Objects};
use mlx5_testkit::verbs::qp_type::{XRC_RECV, XRC_SEND};
use mlx5_testkit::verbs::status::{REM_ACCESS_ERR, REM_INV_REQ_ERR, SUCCESS};
use mlx5_testkit::verbs::{attr, event, op, required_masks, state};
use tempfile::NamedTempFile;

use crate::pair::{DEFAULT, End, Request, Setup, on, pattern, paused};

const CREATE: u64 = libc::O_CREAT as u64;

impl End {
    fn xrcd(&self, file: &Path, flags: u64) -> Result<u64, i32> {
        let path = file.as_os_str().as_bytes().iter().map(|byte| u64::from(*byte));
        let args = Vec::from_iter([self.context, flags].into_iter().chain(path));
        Ok(self.verbs.try_call("xrcd", &args)?[0])
    }

    /// Makes an SRQ with two receives, and returns its number.
    fn xrc_srq(&self, xrcd: u64) -> u64 {
        let [srq, srqn] = self.verbs.call("xrc_srq", &[xrcd, self.pd, self.cq]);
        (0..2).for_each(|id| {
            self.verbs.run("srq_recv", &[&[srq, id][..], &self.sge(0, 999)].concat())
        });
        srqn
    }

    /// Makes a target, or with its number opens one.
    fn xrc_target(&mut self, args: &[u64]) {
        let [qp, qpn] = self.verbs.call("xrc_target", args);
        (self.qp, self.qpn, self.setup.transport) = (qp, qpn as u32, XRC_RECV);
    }

    fn xrc(&self, nic: &Nic, srqn: u64, request: Request) -> Vec<u64> {
        self.verbs.run("use_srqn", &[srqn]);
        self.post(request);
        nic.run_until_idle();
        self.statuses()
    }
}

/// An initiator, and two processes that share its target, each with the number of its SRQ.
fn shared_target() -> (End, [(End, u64); 2]) {
    let file = NamedTempFile::new().unwrap();
    // On RC, this setting would put the replies in CQEs.
    let initiator = Setup { signal_all: true, ..on(XRC_SEND) };
    let (mut a, mut b, mut c) = (End::new(initiator), End::new(DEFAULT), End::new(DEFAULT));
    let domains = [b.xrcd(file.path(), CREATE).unwrap(), c.xrcd(file.path(), 0).unwrap()];
    b.xrc_target(&[domains[0]]);
    c.xrc_target(&[domains[1], b.qpn.into()]);
    a.connect(&b, state::RTS);
    b.connect(&a, state::RTS);
    let numbers = [b.xrc_srq(domains[0]), c.xrc_srq(domains[1])];
    (a, [(b, numbers[0]), (c, numbers[1])])
}

#[test]
fn a_request_goes_to_the_srq_that_it_names_even_once_the_targets_creator_has_gone() {
    paused().test(|nic| {
        let (a, [(b, first), (c, second)]) = shared_target();
        a.write(0, &pattern(200));
        assert_eq!(a.xrc(nic, first, a.request(op::SEND, 100)), [SUCCESS]);
        assert_eq!(a.xrc(nic, second, a.request(op::SEND, 200)), [SUCCESS]);
        assert_eq!([b.lengths(), c.lengths()], [[100], [200]]);
        assert_eq!([b.read(0, 100), c.read(0, 200)], [pattern(100), pattern(200)]);
        drop(b);
        for opcode in [op::READ, op::FETCH_ADD, op::WRITE_IMM] {
            let request = Request { remote: [c.buffer, c.key], ..a.request(opcode, 8) };
            assert_eq!(a.xrc(nic, second, request), [SUCCESS]);
        }
        assert_eq!(c.lengths(), [8]);
        drop((a, c));
        assert_eq!(nic.stats().objects, Objects::default());
    });
}

#[test]
fn a_key_of_another_srqs_pd_fails_the_target_for_all_who_hold_it() {
    paused().test(|nic| {
        let (a, [(b, _), (c, second)]) = shared_target();
        assert_eq!(a.xrc(nic, second, a.request(op::WRITE, 8)), [REM_ACCESS_ERR]);
        for end in [b, c] {
            assert_eq!(end.events(), [(event::QP_ACCESS_ERR, end.qp)]);
        }
    });
}

#[test]
fn an_srq_of_another_domain_is_out_of_reach() {
    paused().test(|nic| {
        let (a, [(b, _), _]) = shared_target();
        let other = b.verbs.create("xrcd", &[b.context, CREATE]);
        assert_eq!(b.verbs.try_call("xrc_target", &[other, b.qpn.into()]), Err(libc::EINVAL));
        assert_eq!(a.xrc(nic, b.xrc_srq(other), a.request(op::SEND, 8)), [REM_INV_REQ_ERR]);
    });
}

#[test]
fn domains_and_transitions_are_refused_as_in_linux() {
    paused().test(|_| {
        let (mut end, file) = (End::new(on(XRC_SEND)), NamedTempFile::new().unwrap());
        let [init, rtr, _] = required_masks(XRC_SEND);
        end.modify(state::INIT, init).unwrap();
        assert_eq!(end.modify(state::RTR, rtr | attr::MIN_RNR_TIMER), Err(libc::EINVAL));

        assert_eq!(end.xrcd(file.path(), 0), Err(libc::EAGAIN));
        let xrcd = end.xrcd(file.path(), CREATE).unwrap();
        assert_eq!(end.xrcd(file.path(), CREATE | libc::O_EXCL as u64), Err(libc::EINVAL));
        end.xrc_target(&[xrcd]);
        assert_eq!(end.verbs.try_call("free_xrcd", &[xrcd]), Err(libc::EBUSY));
        end.verbs.run("free_qp", &[end.qp]);
        end.verbs.run("free_xrcd", &[xrcd]);
        assert_eq!(end.xrcd(file.path(), 0), Err(libc::EAGAIN));
    });
    paused().without(Feature::Xrc).test(|_| {
        let end = End::new(DEFAULT);
        assert_eq!(end.verbs.try_call("xrcd", &[end.context, CREATE]), Err(libc::EOPNOTSUPP));
    });
}
