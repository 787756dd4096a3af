//! Requests that a script seldom or never posts.

use std::iter;

use mlx5_hwdefs::{
    CtrlFlags, CtrlSeg, DataSeg, MAX_DS, Opcode, Payload, Transport, WQEBB_BYTES, Wqe,
};

use super::*;
use crate::error::PostError;
use crate::memory::{self, DomainId, Progress, Sge, Sink, Slice};
use crate::qp::Ethernet;
use crate::queue::{OffloadLimits, Path, PdAndMtu, SendLimits, Via, Writer};
use crate::tests::plain;
use crate::tests::plain::Plain;
use crate::tests::request::Form;
use crate::tests::send::UNWRITTEN;

const MTU: u32 = 256;
const AV: [[u8; 16]; 3] = [[0x81; 16], [0x82; 16], [0x83; 16]];

/// With a send queue that is deep enough for requests to be written in place.
fn world_of(transport: Transport) -> (World, Poller) {
    let (mut world, poller) = World::new(cq_shape());
    let offloads = OffloadLimits { max_tso: 100, multi_packet: true, ..Default::default() };
    let ds = SendLimits::largest_ds(transport, 64, 0);
    let limits = SendLimits { inline: 64, ds, message: MTU, offloads, ..sends().limits };
    let shape = SendShape { depth: 32, transport, limits, ..sends() };
    world.create_as(QPN, false, shape, Some(receives()));
    (world, poller)
}

impl World {
    fn newest_wqe(&mut self) -> Vec<u8> {
        self.sender().outstanding_wqes().pop().unwrap().bytes
    }

    fn borrowed_until(&mut self) -> Option<u64> {
        self.sender().queue().borrowed_until()
    }
}

/// Those that lie well before the ring's end are written in place, and the others are staged.
#[test]
fn inline_data_of_every_length_lands_in_its_own_blocks_wherever_the_ring_ends() {
    const RING_BLOCKS: usize = 64;
    const LONGEST: usize = (MAX_DS - 2) * 16 - 4;
    for len in 1..=LONGEST {
        let (operation, prefix) = [(Operation::Send, 20), (Operation::Write, 36)][len % 2];
        let blocks = (prefix + len).div_ceil(WQEBB_BYTES);
        let form = [Form::Inline, Form::Pieces(len / 3, len / 3), Form::InPlace(len)][len % 3];
        // The last place that is not staged, and each place where the ring's end can cut it.
        for start in [RING_BLOCKS - 16, RING_BLOCKS - 1 - len % blocks] {
            let (mut world, _poller) = World::new(cq_shape());
            let shape = sends();
            let limits = SendLimits { inline: LONGEST, ds: MAX_DS, ..shape.limits };
            let shape = SendShape { limits, start: (0, start as u16 - 1), ..shape };
            world.create_as(QPN, false, shape, Some(receives()));
            // A queue's first request is always staged.
            world.send(QPN, Operation::Nop);
            let spec = Spec::inline(7, operation, Dice::default().bytes(len), form);
            let sender = &mut world.qps.get_mut(&QPN).unwrap().sender;
            assert!(sender.post_spec(&mut world.books, spec));
            sender.ring(&mut world.books, 0);

            let others = (RING_BLOCKS - 1 - blocks) * WQEBB_BYTES;
            let rest = sender.ring.read((start + blocks) * WQEBB_BYTES, others);
            assert!(rest == vec![UNWRITTEN; others], "{len} bytes at block {start}");
        }
    }
}

#[test]
fn only_the_request_after_a_umr_is_fenced() {
    let (mut world, _poller) = world_of(Transport::Rc);
    let umr = |world: &mut World, segments| {
        let mut wqe = world.sender().writer().start(Operation::Map, Opcode::UMR, Writer::ANY, &[]);
        wqe.set_opmod(5);
        // SAFETY: no device reads the queue.
        unsafe { wqe.post_umr(iter::repeat_n([7; 16], segments)) }
    };
    let flags = |world: &mut World, fence| {
        let request = world.sender().writer().send();
        if fence { request.fence() } else { request }.empty().unwrap();
        CtrlSeg::from_bytes(*world.newest_wqe().first_chunk().unwrap()).flags
    };
    let most = world.sender().limits.ds - 1;
    assert!(matches!(umr(&mut world, most + 1), Err(PostError::Unsupported(_))));
    assert_eq!(world.borrowed_until(), None);

    umr(&mut world, most).unwrap();
    let wqe = world.newest_wqe();
    assert_eq!((wqe[0], &wqe[16..]), (5, &vec![7; 16 * most][..]));
    assert_eq!(
        [false; 2].map(|fence| flags(&mut world, fence)),
        [CtrlFlags::SMALL_FENCE, CtrlFlags::empty()]
    );
    umr(&mut world, 1).unwrap();
    assert_eq!(flags(&mut world, false), CtrlFlags::SMALL_FENCE);
    umr(&mut world, 1).unwrap();
    assert_eq!((flags(&mut world, true), world.borrowed_until()), (CtrlFlags::FENCE, Some(6)));
}

#[test]
fn a_reduced_list_borrows_and_reports_its_reduced_length() {
    let (mut world, mut poller) = world_of(Transport::Rc);
    let request = world.sender().writer().send().signaled(7);
    // SAFETY: no device reads the queue.
    unsafe { request.wqe.post_reduced(iter::once(Sge::new(8, 32, 1)), 16) }.unwrap();
    assert_eq!(world.newest_wqe()[16..], DataSeg::new(8, 32, 1).to_bytes());
    assert_eq!(world.borrowed_until(), Some(1));
    world.sender().rewind();
    world.write(cqe(CqeOpcode::REQ, CqeFormat::Plain, QPN, 0, 0));
    assert_eq!(poller.poll_one().unwrap().result(), Ok(16));
}

#[test]
fn a_datagram_fits_both_its_path_and_its_qp() {
    let (mut world, _poller) = world_of(Transport::Ud);
    let own = world.sender().domain;
    let send = |world: &mut World, domain, made_at, mtu, len| {
        let path = Path { av: AV, pd_and_mtu: PdAndMtu::new(domain, made_at), mtu };
        let request = world.sender().writer().via(Via::Datagram(&path)).send();
        // SAFETY: no device reads the queue.
        unsafe { request.gather_raw(&[Sge::new(8, len, 1)]) }
    };
    // A queue's first request is staged, and its second is not.
    for _ in 0..2 {
        for (made_at, path_mtu, mtu) in [(MTU, 128, 128), (1024, 1024, MTU)] {
            let refusal = PostError::AboveMtu { len: u64::from(mtu) + 1, mtu };
            assert_eq!(send(&mut world, own, made_at, path_mtu, mtu + 1), Err(refusal));
        }
        assert_eq!(send(&mut world, DomainId::unique(), MTU, MTU, 1), Err(PostError::WrongDomain));
        send(&mut world, own, MTU, MTU, MTU).unwrap();
        assert_eq!(world.newest_wqe()[16..64], *AV.as_flattened());
    }
    // A handle from another kind of QP may be one that verbs looks up late.
    send(&mut world, own, 1024, 1024, MTU).unwrap();
    assert_eq!(world.borrowed_until(), Some(3));
}

#[test]
fn the_hidden_nop_of_a_dc_initiator_goes_where_the_last_request_went() {
    let (mut world, _poller) = world_of(Transport::Dc);
    let pd_and_mtu = PdAndMtu::new(world.sender().domain, PdAndMtu::DC);
    let path = Path { av: AV, pd_and_mtu, mtu: 0 };
    // The largest that the queue takes.
    let remote = crate::memory::RemoteRegion::new(8, 64, 1);
    world.sender().writer().via(Via::Dc(&path)).write(remote).inline(&[1; 64]).unwrap();
    assert_eq!(world.newest_wqe().len(), 16 * world.sender().limits.ds);
    world.sender().post_hidden_nop().unwrap();
    assert_eq!((&world.newest_wqe()[16..], world.borrowed_until()), (AV.as_flattened(), None));
}

#[test]
fn frames_keep_their_bytes_and_their_limits() {
    let (mut world, _poller) = world_of(Transport::Ethernet);
    let (bytes, domain) = (Dice::default().bytes(200), world.sender().domain);
    let mut post = |build: &mut dyn FnMut(&mut Chain<'_, Ethernet>) -> Result<(), PostError>| {
        world.sender().chain(|cursor| build(&mut Chain::new(cursor)), |error, _| error)?;
        Ok(world.newest_wqe())
    };
    let check = |wqe: Result<Vec<u8>, PostError>, header: &[u8], rest: &[Payload<'_>]| {
        let wqe = wqe.unwrap();
        let wqe = Wqe::parse(&wqe, Transport::Ethernet).unwrap();
        assert_eq!((wqe.eth.unwrap().header, &Vec::from_iter(wqe.segments())[..]), (header, rest));
    };
    let wqe = post(&mut |chain| chain.send_frame().inline(&bytes[..64]));
    check(wqe, &bytes[..18], &[Payload::Inline(&bytes[18..64])]);
    let refusal = PostError::InlineTooLong { len: 65, max: 64 };
    assert_eq!(post(&mut |chain| chain.send_frame().inline(&bytes[..65])), Err(refusal));

    let mut buffer = plain::buffers(&mut Dice::default(), 1, domain);
    buffer.iter_mut().for_each(|buffer| buffer.set_len(40).unwrap());
    let (header, sge) =
        buffer.as_ref().map(|buffer| (buffer[..18].to_vec(), buffer.sge())).unwrap();
    let wqe = post(&mut |chain| {
        chain.send_frame().buffer(buffer.take().unwrap()).map_err(Refused::into_error)
    });
    check(wqe, &header, &[Payload::Pointer(DataSeg::new(sge.addr + 18, 22, sge.lkey))]);

    let mut segmented = |len| {
        // SAFETY: no device reads the queue.
        post(&mut |chain| unsafe {
            chain.send_segmented(&bytes[..54], 10).gather_raw(&[Sge::new(8, len, 1)])
        })
    };
    check(segmented(100), &bytes[..54], &[Payload::Pointer(DataSeg::new(8, 100, 1))]);
    assert_eq!(segmented(101), Err(PostError::MessageTooLong { len: 101, max: 100 }));

    // The largest WQE has 96 bytes after its Ethernet segment.
    let mut packets =
        |len| post(&mut |chain| chain.send_frames().inline(&[&bytes[..28], &bytes[..len]]));
    check(packets(60), &[], &[Payload::Inline(&bytes[..28]), Payload::Inline(&bytes[..60])]);
    assert_eq!(packets(61), Err(PostError::InlineTooLong { len: 112, max: 96 }));
}

/// On an adopted QP, whose WQEs have room for a header or for a list.
#[test]
fn a_frame_s_header_that_crowds_out_its_list_is_told_what_fits() {
    let (mut world, _poller) = World::new(cq_shape());
    let limits = SendLimits { inline: 64, sges: 4, sges_after_header: 4, ds: 8, ..sends().limits };
    let shape = SendShape { transport: Transport::Ethernet, limits, ..sends() };
    world.create_as(QPN, false, shape, Some(receives()));
    let mut post = |len| {
        let build = |cursor: &mut _| {
            let (mut chain, header) = (Chain::<Ethernet>::new(cursor), vec![1; len]);
            // SAFETY: no device reads the queue.
            unsafe { chain.send_frame().header(&header).gather_raw(&[Sge::new(8, 1, 1); 4]) }
        };
        world.sender().chain(build, |error, _| error)
    };
    assert_eq!([post(34), post(35)], [Ok(()), Err(PostError::InlineTooLong { len: 35, max: 34 })]);
}

#[test]
fn a_receive_takes_a_range_of_a_region_that_its_queue_can_fill() {
    let (memory, noted) = (Plain::new(64, 0xff), memory::Receives::default());
    let host = memory.ptr().as_ptr().expose_provenance();
    for scatters in [false, true] {
        let (mut world, mut poller) = World::new(cq_shape());
        world.create_as(QPN, false, sends(), Some(RecvShape { scatters, ..receives() }));
        let Receives::Own(rq) = &mut world.qps.get_mut(&QPN).unwrap().receives else {
            unreachable!()
        };
        let mut push = |id, domain, host, len| {
            let slice = Slice::new(0x1000, len, 1, domain, ..).unwrap();
            rq.driver.push_sink(id, Sink { slice, host, receives: &noted })
        };
        assert_eq!(push(1, DomainId::unique(), host, 8), Err(PostError::WrongDomain));
        assert_eq!(push(2, rq.domain, host, 8), Ok(()));
        assert_eq!(push(3, rq.domain, host, i32::MAX as usize), Ok(()));
        assert_eq!(push(4, rq.domain, 0, 8).err(), scatters.then_some(Sink::UNREACHABLE));
        assert!(rq.driver.publish().is_ok());
        assert_eq!(rq.driver.outstanding(), if scatters { 2 } else { 3 });

        let format = if scatters { CqeFormat::Scatter32 } else { CqeFormat::Plain };
        world.write(cqe(CqeOpcode::RESP_SEND, format, QPN, 0, 2));
        assert_eq!(statuses(&mut poller), [(2, None)]);
    }
    assert_eq!(memory.array(0), [0, 0, 0xff]);
}

/// Staging gives the same WQE, but costs a call and a copy.
#[test]
fn a_request_is_staged_only_if_the_largest_wqe_would_cross_the_ring_s_end() {
    let (mut world, _poller) = World::new(cq_shape());
    let limits = SendLimits { ds: 8, ..sends().limits };
    let shape = SendShape { depth: 16, limits, start: (0, 28), ..sends() };
    world.create_as(QPN, false, shape, Some(receives()));
    world.send(QPN, Operation::Nop);
    let ring = world.qps[&QPN].sender.ring.ptr().addr().get();
    let blocks = [(); 4].map(|()| {
        let mut block = 0;
        let fill = |room: &mut [u8]| {
            block = room.as_ptr().addr().wrapping_sub(ring) / WQEBB_BYTES;
            0
        };
        world.sender().writer().send().inline_with(8, fill).unwrap();
        Some(block).filter(|&block| block < 32)
    });
    assert_eq!(blocks, [Some(29), Some(30), None, Some(0)]);
}

#[test]
fn a_refusal_names_the_fault_of_its_own_request() {
    let (mut world, _poller) = world_of(Transport::Rc);
    world.send(QPN, Operation::Nop);
    let refusals =
        [65, 66].map(|len| world.sender().writer().send().header(&vec![0; len]).gather(&[]));
    assert_eq!(refusals, [65, 66].map(|len| Err(PostError::InlineTooLong { len, max: 64 })));
}
