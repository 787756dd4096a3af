//! DC initiators and targets.

use mlx5_emulator::{Fault, Gid, LinkLayer, Nic};
use mlx5_hwdefs::{AddressVector, Be16, Be32, Opcode, RaddrSeg};
use mlx5_testkit::verbs::status::*;
use mlx5_testkit::verbs::{access, attr, op, state};

use super::DRIVER;
use crate::pair::{DEFAULT, End, Setup, pattern, paused};

pub(super) const DCT: u64 = 1;
pub(super) const DCI: u64 = 2;
const KEY: u64 = 0x0123_4567_89ab_cdef;
/// The attributes of each step from RESET.
const INITIATOR_STEPS: [u64; 3] = [
    INIT_MASK,
    attr::STATE | attr::PATH_MTU,
    attr::STATE
        | attr::SQ_PSN
        | attr::MAX_QP_RD_ATOMIC
        | attr::RETRY_CNT
        | attr::RNR_RETRY
        | attr::TIMEOUT,
];
const TARGET_STEPS: [u64; 2] =
    [INIT_MASK | attr::ACCESS_FLAGS, attr::STATE | attr::AV | attr::PATH_MTU | attr::MIN_RNR_TIMER];
const INIT_MASK: u64 = attr::STATE | attr::PKEY_INDEX | attr::PORT;

fn start(end: &End, steps: &[u64]) {
    (state::INIT..).zip(steps).for_each(|(state, mask)| end.modify(state, *mask).unwrap());
}

fn initiator(setup: Setup) -> End {
    let mut end = End::new(setup);
    end.new_dv_qp(DRIVER, [DCI, 0]).unwrap();
    start(&end, &INITIATOR_STEPS);
    end
}

fn target(setup: Setup) -> End {
    let mut end = End::new(Setup { srq: true, ..setup });
    end.new_dv_qp(DRIVER, [DCT, KEY]).unwrap();
    end.peer.path = end.path_from(setup);
    assert_eq!(end.qpn, 0, "a target has no number before RTR");
    start(&end, &TARGET_STEPS);
    end.qpn = end.verbs.create("qpn", &[end.qp]) as u32;
    end
}

/// Posts a request between the starts of the two buffers.
fn post(from: &End, to: &End, opcode: u64, len: u64, key: u64) {
    let ah = from.verbs.create("ah", &[&[from.pd][..], &to.path_from(from.setup)].concat());
    let args = [from.qp, opcode, ah, to.qpn.into(), key, to.buffer, to.key];
    from.verbs.run("dc_send", &[&args[..], &from.sge(0, len)].concat());
}

fn run(nic: &Nic, from: &End, to: &End, opcode: u64, len: u64) -> u64 {
    post(from, to, opcode, len, KEY);
    from.outcome(nic)
}

fn recover(initiator: &End) {
    assert_eq!(initiator.state(), state::ERR);
    initiator.move_to(state::RESET);
    start(initiator, &INITIATOR_STEPS);
}

#[test]
fn one_initiator_reaches_targets_on_two_devices() {
    for (link_layer, gid) in [(LinkLayer::InfiniBand, None), (LinkLayer::Roce, Some(3))] {
        paused().link_layer(link_layer).devices(2).test(|nic| {
            let from = initiator(Setup { gid, ..DEFAULT });
            for to in [0, 1].map(|device| target(Setup { device, gid, ..DEFAULT })) {
                from.write(0, &pattern(3000));
                assert_eq!(run(nic, &from, &to, op::WRITE, 3000), SUCCESS);
                assert_eq!(to.read(0, 3000), pattern(3000));

                to.write(0, &41u64.to_ne_bytes());
                assert_eq!(run(nic, &from, &to, op::FETCH_ADD, 8), SUCCESS);
                assert_eq!(from.read(0, 8), 41u64.to_ne_bytes());
                assert_eq!(run(nic, &from, &to, op::READ, 8), SUCCESS);
                assert_eq!(from.read(0, 8), 42u64.to_ne_bytes());

                to.receive(1);
                assert_eq!(run(nic, &from, &to, op::SEND, 100), SUCCESS);
                let [arrival] = to.poll()[..] else { panic!("there was not one receive") };
                assert_eq!((arrival.status, arrival.len, arrival.source_qpn), (0, 100, from.qpn));
            }
        });
    }
}

#[test]
fn a_short_address_vector_and_a_nop_are_taken() {
    paused().test(|nic| {
        let (from, to) = (initiator(DEFAULT), target(DEFAULT));
        let av = AddressVector::default().with_dc_target(to.qpn, KEY);
        let short = AddressVector { dqp_dct: Be32::new(to.qpn), rlid: Be16::new(1), ..av };
        let short = &short.to_bytes()[..16];
        from.write(0, b"short");
        let raddr = RaddrSeg::new(to.buffer, to.key as u32).to_bytes();
        from.post_raw(Opcode::RDMA_WRITE, 0, &[short, &raddr, &from.data_seg(0, 5)].concat());
        from.post_raw(Opcode::NOP, 0, short);
        nic.run_until_idle();
        assert_eq!((from.statuses(), to.read(0, 5)), (vec![SUCCESS; 2], b"short".into()));
    });
}

#[test]
fn a_failure_ends_the_initiator_and_never_the_target() {
    paused().test(|nic| {
        let from = initiator(Setup { rnr_retries: 1, ..DEFAULT });
        let (to, dead) =
            (target(Setup { access: access::REMOTE_WRITE, ..DEFAULT }), target(DEFAULT));
        dead.verbs.run("free_qp", &[dead.qp]);
        from.write(0, b"foreign_qp");
        for (to, opcode, key, status) in [
            (&to, op::WRITE, KEY ^ 1, REM_ACCESS_ERR),
            (&to, op::WRITE, KEY ^ 1 << 63, REM_ACCESS_ERR),
            (&to, op::READ, KEY, REM_INV_REQ_ERR),
            (&to, op::SEND, KEY, RNR_RETRY_EXC_ERR),
            (&dead, op::WRITE, KEY, RETRY_EXC_ERR),
        ] {
            post(&from, to, opcode, 8, key);
            assert_eq!((from.outcome(nic), to.read(0, 8)), (status, vec![0; 8]));
            recover(&from);
        }
        to.receive_into(0, &[to.sge(0, 4)]);
        assert_eq!(run(nic, &from, &to, op::SEND, 8), REM_INV_REQ_ERR);
        assert_eq!(to.statuses(), [LOC_LEN_ERR]);
        recover(&from);
        assert_eq!(run(nic, &from, &to, op::WRITE, 8), SUCCESS);
    });
}

#[test]
fn a_request_whose_reply_is_lost_is_served_once() {
    paused().test(|nic| {
        let (from, other, to) = (initiator(DEFAULT), initiator(DEFAULT), target(DEFAULT));
        nic.inject(from.qpn, 0, Fault::LoseAck);
        post(&from, &to, op::FETCH_ADD, 8, KEY);
        nic.run_until_idle();
        // Another initiator's atomic comes between the two attempts.
        assert_eq!(
            (run(nic, &other, &to, op::FETCH_ADD, 8), from.outcome(nic)),
            (SUCCESS, SUCCESS)
        );
        assert_eq!(
            [&from, &other, &to].map(|end| end.read(0, 8)),
            [0u64, 1, 2].map(u64::to_ne_bytes)
        );

        to.receive(2);
        nic.inject(from.qpn, 0, Fault::LoseAck);
        assert_eq!((run(nic, &from, &to, op::SEND, 8), to.lengths()), (SUCCESS, vec![8]));
    });
}

#[test]
fn only_the_kernels_steps_are_allowed() {
    paused().test(|_| {
        let (mut from, to) = (initiator(DEFAULT), target(DEFAULT));
        for state in [state::RESET, state::RTS, state::ERR] {
            assert_eq!(to.modify(state, 1), Err(libc::EINVAL));
        }
        from.move_to(state::RESET);
        assert_eq!(from.modify(state::INIT, TARGET_STEPS[0]), Err(libc::EINVAL));
        assert_eq!(from.new_dv_qp(DRIVER, [DCT, KEY]), Err(libc::EINVAL), "it has no SRQ");
    });
}

#[test]
fn a_bond_has_initiators_and_no_targets() {
    paused().link_layer(LinkLayer::Roce).bond(true).test(|_| {
        let mut end = initiator(Setup { srq: true, ..DEFAULT });
        assert_eq!(end.state(), state::RTS);
        assert_eq!(end.new_dv_qp(DRIVER, [DCT, KEY]), Err(libc::EOPNOTSUPP));
    });
}

#[test]
fn a_target_whose_gid_has_moved_no_longer_answers() {
    paused().link_layer(LinkLayer::Roce).devices(2).test(|nic| {
        let setup = Setup { gid: Some(3), ..DEFAULT };
        let (from, mut to) = (initiator(setup), target(Setup { device: 1, ..setup }));
        assert_eq!(run(nic, &from, &to, op::WRITE, 8), SUCCESS);
        nic.set_gid(1, 1, 3, None);
        nic.set_gid(1, 1, 5, Some(Gid::Ipv4V2));
        to.setup.gid = Some(5);
        assert_eq!(run(nic, &from, &to, op::WRITE, 8), RETRY_EXC_ERR);
        recover(&from);
        assert_eq!(run(nic, &from, &target(to.setup), op::WRITE, 8), SUCCESS);
    });
}

#[test]
fn an_initiator_has_a_read_depth_of_its_own() {
    paused().dc_read_depth(4).test(|_| {
        let (mut end, mut rc) = (End::new(DEFAULT), End::new(DEFAULT));
        let caps = end.verbs.try_call("hca_cap", &[end.context, 0]).unwrap();
        assert_eq!(
            [caps[0x12a / 8], caps[0x13a / 8], caps[0x15a / 8]].map(|byte| byte & 0x3f),
            [2, 2, 4]
        );
        end.new_dv_qp(DRIVER, [DCI, 0]).unwrap();
        start(&end, &INITIATOR_STEPS[..2]);
        for (depth, result) in [(5, Err(libc::EINVAL)), (4, Ok(()))] {
            end.setup.read_depth = depth;
            assert_eq!(end.modify(state::RTS, INITIATOR_STEPS[2]), result);
        }
        rc.setup.read_depth = 16;
        rc.connect(&end, state::RTS);
    });
}
