//! Requests that a script seldom or never posts.

use std::iter;

use mlx5_hwdefs::{
    CtrlFlags, CtrlSeg, DS_BYTES, DataSeg, EthSeg, InlineSeg, MAX_DS, Opcode, Payload, RaddrSeg,
    Transport, WQEBB_BYTES, Wqe,
};

use super::*;
use crate::error::PostError;
use crate::memory::{Borrows, DomainId, Progress, RemoteRegion, Sge, Sink, Slice};
use crate::qp::Ethernet;
use crate::queue::{OffloadLimits, Path, PdAndMtu, SendLimits, Via, Writer};
use crate::tests::memory::{self, HeapMemory};
use crate::tests::request::Form;
use crate::tests::send::UNWRITTEN;

const MTU: u32 = 256;
const AV: [[u8; 16]; 3] = [[0x81; 16], [0x82; 16], [0x83; 16]];

/// Returns a rig whose send queue is deep enough for requests to be written in place.
fn rig_for(transport: Transport) -> (Rig, Poller) {
    let (mut rig, poller) = Rig::new(cq_shape());
    let offloads = OffloadLimits { max_tso: 100, multi_packet: true, ..Default::default() };
    let ds = SendLimits::largest_ds(transport, 64, 0);
    let limits = SendLimits { inline: 64, ds, message: MTU, offloads, ..sends().limits };
    let shape = SendShape { depth: 32, transport, limits, ..sends() };
    rig.create_as(QPN, false, shape, Some(receives()));
    (rig, poller)
}

impl Rig {
    fn newest_wqe(&mut self) -> Vec<u8> {
        self.sender().outstanding_wqes().pop().unwrap().bytes
    }
}

/// WQEs that lie well before the ring's end are written in place, and the others are staged.
#[test]
fn inline_data_of_every_length_lands_in_its_own_blocks_wherever_the_ring_ends() {
    const RING_BLOCKS: usize = 64;
    const SEND_PREFIX: usize = size_of::<CtrlSeg>() + size_of::<InlineSeg>();
    const WRITE_PREFIX: usize = SEND_PREFIX + size_of::<RaddrSeg>();
    const LONGEST: usize = MAX_DS * DS_BYTES - WRITE_PREFIX;
    for len in 1..=LONGEST {
        let (operation, prefix) =
            [(Operation::Send, SEND_PREFIX), (Operation::Write, WRITE_PREFIX)][len % 2];
        let blocks = (prefix + len).div_ceil(WQEBB_BYTES);
        let form = [Form::Inline, Form::Pieces(len / 3, len / 3), Form::InPlace(len)][len % 3];
        // These are the last block that is not staged, and each block where the ring's end cuts the
        // WQE.
        for start in [RING_BLOCKS - 16, RING_BLOCKS - 1 - len % blocks] {
            let (mut rig, _poller) = Rig::new(cq_shape());
            let shape = sends();
            let limits = SendLimits { inline: LONGEST, ds: MAX_DS, ..shape.limits };
            let shape = SendShape { limits, start: (0, start as u16 - 1), ..shape };
            rig.create_as(QPN, false, shape, Some(receives()));
            // A queue's first request is always staged.
            rig.send(QPN, Operation::Nop);
            let spec = Spec::inline(7, operation, Input::default().bytes(len), form);
            let sender = &mut rig.qps.get_mut(&QPN).unwrap().sender;
            assert!(sender.post_spec(&mut rig.model, spec));
            sender.ring(&mut rig.model, 0);

            let others = (RING_BLOCKS - 1 - blocks) * WQEBB_BYTES;
            let rest = sender.ring.read((start + blocks) * WQEBB_BYTES, others);
            assert!(rest == vec![UNWRITTEN; others], "{len} bytes at block {start}");
        }
    }
}

/// Posts the largest requests of each transport to a queue with room to spare, and measures them.
#[test]
fn a_queue_is_sized_for_exactly_its_largest_wqe() {
    use Transport::{Dc, Rc, Uc, Ud};
    let shapes = [(0, 1), (0, 2), (12, 2), (13, 2), (64, 3)];
    for (transport, (inline, sges)) in
        [Rc, Uc, Ud, Dc].into_iter().flat_map(|transport| shapes.map(|shape| (transport, shape)))
    {
        let (mut rig, _poller) = Rig::new(cq_shape());
        let limits =
            SendLimits { inline, sges, sges_after_header: sges, ds: MAX_DS, ..sends().limits };
        let limits = SendLimits { message: MTU, ..limits };
        rig.create_as(QPN, false, SendShape { transport, limits, ..sends() }, Some(receives()));
        let sq = rig.sender();
        let mtu = if transport == Dc { PdAndMtu::DC } else { MTU };
        let path = Path::without_ah(AV, PdAndMtu::new(sq.domain, mtu), MTU);
        let via = || match transport {
            Ud => Some(Via::Datagram(&path)),
            Dc => Some(Via::Dc(&path)),
            _ => None,
        };
        let (header, list) = (vec![1; inline], vec![Sge::new(8, 1, 1); sges]);
        let remote = RemoteRegion::new(8, MTU.into(), 1);
        // SAFETY: no device reads the queue.
        unsafe {
            let writer = via().into_iter().fold(sq.writer(), Writer::via);
            let request = if transport == Ud { writer.send() } else { writer.write(remote) };
            request.header(&header).gather_raw(&list).unwrap();
            if transport.is_reliable() {
                let writer = via().into_iter().fold(sq.writer(), Writer::via);
                writer.fetch_add(remote, 1).into_raw(8, 1).unwrap();
            }
        }
        let largest = sq.outstanding_wqes().iter().map(|wqe| wqe.bytes().len()).max().unwrap();
        let sized_for = SendLimits::largest_ds(transport, inline, sges) * DS_BYTES;
        assert_eq!(
            sized_for,
            largest.max(WQEBB_BYTES),
            "{transport:?}, {inline} bytes, {sges} SGEs"
        );
    }
}

#[test]
fn an_ethernet_queue_is_sized_for_exactly_the_l2_header_and_its_list() {
    let (mut rig, _poller) = Rig::new(cq_shape());
    let limits = SendLimits { sges: 2, sges_after_header: 2, ds: MAX_DS, ..sends().limits };
    let shape = SendShape { transport: Transport::Ethernet, limits, ..sends() };
    rig.create_as(QPN, false, shape, Some(receives()));
    let build = |sq: &mut _| {
        let (mut chain, header) = (Chain::<Ethernet>::new(sq), [1; EthSeg::L2_INLINE_BYTES]);
        // SAFETY: no device reads the queue.
        unsafe { chain.send_frame().header(&header).gather_raw(&[Sge::new(8, 1, 1); 2]) }
    };
    rig.sender().chain(build, |error, _| error).unwrap();
    assert_eq!(
        SendLimits::largest_ds(Transport::Ethernet, 0, 2) * DS_BYTES,
        rig.newest_wqe().len()
    );
}

#[test]
fn only_the_request_after_a_umr_is_fenced() {
    let (mut rig, _poller) = rig_for(Transport::Rc);
    let umr = |rig: &mut Rig, segments| {
        let mut wqe = rig.sender().writer().start(Operation::Map, Opcode::UMR, Writer::ANY, &[]);
        wqe.set_opmod(5);
        // SAFETY: no device reads the queue.
        unsafe { wqe.post_umr(iter::repeat_n([7; 16], segments)) }
    };
    let flags = |rig: &mut Rig, fence| {
        let request = rig.sender().writer().send();
        if fence { request.fence() } else { request }.empty().unwrap();
        CtrlSeg::from_bytes(*rig.newest_wqe().first_chunk().unwrap()).flags
    };
    let most = rig.sender().limits.ds - 1;
    assert!(matches!(umr(&mut rig, most + 1), Err(PostError::Unsupported(_))));

    umr(&mut rig, most).unwrap();
    let wqe = rig.newest_wqe();
    let (ctrl, body) = wqe.split_first_chunk().unwrap();
    assert_eq!((CtrlSeg::from_bytes(*ctrl).opmod(), body), (5, &vec![7; DS_BYTES * most][..]));
    assert_eq!(
        [false; 2].map(|fence| flags(&mut rig, fence)),
        [CtrlFlags::SMALL_FENCE, CtrlFlags::empty()]
    );
    umr(&mut rig, 1).unwrap();
    assert_eq!(flags(&mut rig, false), CtrlFlags::SMALL_FENCE);
    umr(&mut rig, 1).unwrap();
    assert_eq!(flags(&mut rig, true), CtrlFlags::FENCE);
}

#[test]
fn a_reduced_list_borrows_and_reports_its_reduced_length() {
    let (mut rig, mut poller) = rig_for(Transport::Rc);
    let borrows = Borrows::new(rig.sender().domain, 1u32.to_be_bytes());
    let request = rig.sender().writer().send().signaled(7);
    request.wqe.post_reduced(iter::once(Slice::new(Sge::new(8, 32, 1), &borrows)), 16).unwrap();
    let wqe = rig.newest_wqe();
    let segments = Vec::from_iter(Wqe::parse(&wqe, Transport::Rc).unwrap().segments());
    assert_eq!(segments, [Payload::Pointer(DataSeg::new(8, 32, 1))]);
    assert!(!rig.sender().queue().forget(borrows.id));
    rig.sender().rewind();
    rig.write(cqe(CqeOpcode::REQ, CqeFormat::Plain, QPN, 0, 0));
    assert_eq!(poller.poll_one().unwrap().result(), Ok(16));
}

#[test]
fn a_datagram_fits_both_its_path_and_its_qp() {
    let (mut rig, _poller) = rig_for(Transport::Ud);
    let own = rig.sender().domain;
    let send = |rig: &mut Rig, domain, made_at, mtu, len| {
        let path = Path::without_ah(AV, PdAndMtu::new(domain, made_at), mtu);
        let request = rig.sender().writer().via(Via::Datagram(&path)).send();
        // SAFETY: no device reads the queue.
        unsafe { request.gather_raw(&[Sge::new(8, len, 1)]) }
    };
    // A queue's first request is staged, and its second is not.
    for _ in 0..2 {
        for (made_at, path_mtu, mtu) in [(MTU, 128, 128), (1024, 1024, MTU)] {
            let refusal = PostError::AboveMtu { len: u64::from(mtu) + 1, mtu };
            assert_eq!(send(&mut rig, own, made_at, path_mtu, mtu + 1), Err(refusal));
        }
        assert_eq!(send(&mut rig, DomainId::unique(), MTU, MTU, 1), Err(PostError::WrongDomain));
        send(&mut rig, own, MTU, MTU, MTU).unwrap();
        assert!(rig.newest_wqe()[size_of::<CtrlSeg>()..].starts_with(AV.as_flattened()));
    }
    send(&mut rig, own, 1024, 1024, MTU).unwrap();
}

#[test]
fn the_hidden_nop_of_a_dc_initiator_goes_where_the_last_request_went() {
    let (mut rig, _poller) = rig_for(Transport::Dc);
    let pd_and_mtu = PdAndMtu::new(rig.sender().domain, PdAndMtu::DC);
    let path = Path::without_ah(AV, pd_and_mtu, 0);
    // This is the largest request that the queue takes.
    let remote = RemoteRegion::new(8, 64, 1);
    rig.sender().writer().via(Via::Dc(&path)).write(remote).inline(&[1; 64]).unwrap();
    assert_eq!(rig.newest_wqe().len(), DS_BYTES * rig.sender().limits.ds);
    rig.sender().post_hidden_nop().unwrap();
    assert_eq!(&rig.newest_wqe()[size_of::<CtrlSeg>()..], AV.as_flattened());
}

#[test]
fn frames_keep_their_bytes_and_their_limits() {
    let (mut rig, _poller) = rig_for(Transport::Ethernet);
    let (bytes, domain) = (Input::default().bytes(200), rig.sender().domain);
    let mut post = |build: &mut dyn FnMut(&mut Chain<'_, Ethernet>) -> Result<(), PostError>| {
        rig.sender().chain(|cursor| build(&mut Chain::new(cursor)), |error, _| error)?;
        Ok(rig.newest_wqe())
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

    let mut buffer = memory::buffers(&mut Input::default(), 1, domain);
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

/// An adopted QP's WQEs have room for a header or for a list, but not for both.
#[test]
fn a_frame_s_header_that_crowds_out_its_list_is_told_what_fits() {
    let (mut rig, _poller) = Rig::new(cq_shape());
    let limits = SendLimits { inline: 64, sges: 4, sges_after_header: 4, ds: 8, ..sends().limits };
    let shape = SendShape { transport: Transport::Ethernet, limits, ..sends() };
    rig.create_as(QPN, false, shape, Some(receives()));
    let mut post = |len| {
        let build = |cursor: &mut _| {
            let (mut chain, header) = (Chain::<Ethernet>::new(cursor), vec![1; len]);
            // SAFETY: no device reads the queue.
            unsafe { chain.send_frame().header(&header).gather_raw(&[Sge::new(8, 1, 1); 4]) }
        };
        rig.sender().chain(build, |error, _| error)
    };
    assert_eq!([post(34), post(35)], [Ok(()), Err(PostError::InlineTooLong { len: 35, max: 34 })]);
}

#[test]
fn a_receive_takes_a_range_of_a_region_that_its_queue_can_fill() {
    let memory = HeapMemory::new(64, 0xff);
    let host = memory.ptr().as_ptr().expose_provenance();
    for scatters in [false, true] {
        let (mut rig, mut poller) = Rig::new(cq_shape());
        rig.create_as(QPN, false, sends(), Some(RecvShape { scatters, ..receives() }));
        let RecvSide::Own(rq) = &mut rig.qps.get_mut(&QPN).unwrap().receives else {
            unreachable!()
        };
        let mut push = |id, domain, host, len| {
            let borrows = Borrows::new(domain, [0; 4]);
            let slice = Slice::new(Sge::new(0x1000, len, 1), &borrows);
            rq.driver.push_sink(id, Sink { slice, host })
        };
        assert_eq!(push(1, DomainId::unique(), host, 8), Err(PostError::WrongDomain));
        assert_eq!(push(2, rq.domain, host, 8), Ok(()));
        assert_eq!(push(3, rq.domain, host, i32::MAX as u32), Ok(()));
        assert_eq!(push(4, rq.domain, 0, 8).err(), scatters.then_some(Sink::UNREACHABLE));
        assert!(rq.driver.publish().is_ok());
        assert_eq!(rq.driver.outstanding(), if scatters { 2 } else { 3 });

        let format = if scatters { CqeFormat::Scatter32 } else { CqeFormat::Plain };
        rig.write(cqe(CqeOpcode::RESP_SEND, format, QPN, 0, 2));
        assert_eq!(statuses(&mut poller), [(2, None)]);
    }
    assert_eq!(memory.array(0), [0, 0, 0xff]);
}

/// Staging produces the same WQE, but costs a call and a copy.
#[test]
fn a_request_is_staged_only_if_the_largest_wqe_would_cross_the_ring_s_end() {
    let (mut rig, _poller) = Rig::new(cq_shape());
    let limits = SendLimits { ds: 8, ..sends().limits };
    let shape = SendShape { depth: 16, limits, start: (0, 28), ..sends() };
    rig.create_as(QPN, false, shape, Some(receives()));
    rig.send(QPN, Operation::Nop);
    let ring = rig.qps[&QPN].sender.ring.ptr().addr().get();
    let blocks = [(); 4].map(|()| {
        let mut block = 0;
        let fill = |room: &mut [u8]| {
            block = room.as_ptr().addr().wrapping_sub(ring) / WQEBB_BYTES;
            0
        };
        rig.sender().writer().send().inline_with(8, fill).unwrap();
        Some(block).filter(|&block| block < 32)
    });
    assert_eq!(blocks, [Some(29), Some(30), None, Some(0)]);
}

#[test]
fn a_refusal_names_the_fault_of_its_own_request() {
    let (mut rig, _poller) = rig_for(Transport::Rc);
    rig.send(QPN, Operation::Nop);
    let refusals =
        [65, 66].map(|len| rig.sender().writer().send().header(&vec![0; len]).gather(&[]));
    assert_eq!(refusals, [65, 66].map(|len| Err(PostError::InlineTooLong { len, max: 64 })));
}
