//! DC, Ethernet frames and changes to keys, through both drivers.

use mlx5_direct::Operation::{CompareSwap, FetchAdd, Read, Send as Message, Write};
use mlx5_direct::{Access, Buffer, Dc, Ethernet, Layout, LinkLayer, Memory, Rc, RemoteRegion, Sge};
use mlx5_hwdefs::{DS_BYTES, EthSeg};
use mlx5_testkit::pattern;
use mlx5_testkit::verbs::{op, qp_type};
use proptest::collection::vec;
use proptest::prelude::*;

use super::libmlx5::SHIM;
use super::mirror::{CHECKSUMS, INLINE, MOST_REQUESTS, Mirror, Request};
use super::script::{Form, Send, Shape, send, shape};
use super::sends::{inline_padding, wr_opcode};
use super::{paused, runner};

const CASES: u32 = 12;

/// `mirror.c` takes this opcode for a request to lay out an indirect key.
const LAY_OUT: u64 = op::DRIVER1;

fn scripts<S: Strategy>(step: S, run: impl Fn(Shape, Vec<S::Value>)) {
    let outcome = runner(CASES).run(&(shape(), vec(step, MOST_REQUESTS)), |(shape, steps)| {
        run(shape, steps);
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
}

fn sge_of(bytes: &[u8]) -> Sge {
    Sge::new(bytes.as_ptr().expose_provenance() as u64, bytes.len() as u32, 0)
}

#[test]
fn dc_requests_are_the_same() {
    for link_layer in [mlx5_emulator::LinkLayer::InfiniBand, mlx5_emulator::LinkLayer::Roce] {
        let step =
            || (send(&[Message, Write, Read, CompareSwap, FetchAdd]), 0..1u32 << 24, any::<u64>());
        paused().link_layer(link_layer).test(|_| scripts(step(), dc));
    }
}

fn dc(mut shape: Shape, steps: Vec<(Send, u32, u64)>) {
    let port = mlx5_direct::Device::open_default().unwrap().port(1).unwrap();
    if port.link_layer != LinkLayer::InfiniBand {
        let gid = port.default_gid().unwrap();
        shape.route = super::libmlx5::Route {
            has_grh: true,
            gid: gid.gid.octets(),
            gid_index: gid.index,
            ..shape.route
        };
    }
    let (route, peer) = shape.destination();
    let mut mirror = Mirror::<Dc>::new(qp_type::DRIVER, |qp| qp.route(route));
    // SAFETY: the domain is alive.
    let ah = unsafe { (SHIM.create_ah)(mirror.pd.as_raw(), &shape.route) };
    let (first, region) = (
        mirror.qp.destination(&peer).unwrap(),
        mirror.pd.shared(Memory::zeroed(8).unwrap(), Access::empty()).unwrap(),
    );

    for (
        Send { operation, form, signaled, fence, immediate, remote, operands, mut list, .. },
        dctn,
        dc_key,
    ) in steps
    {
        let target = mlx5_direct::Address::new(dctn, 0)
            .with_lid(peer.lid())
            .with_gid(peer.gid().unwrap())
            .with_dc_key(dc_key);
        let (to, is_message) =
            (first.with_dc_target(&target).unwrap(), matches!(operation, Message | Write));
        let inline = (is_message && form == Form::Inline)
            .then(|| pattern(dc_key, operands.0 as usize % 201));
        list.truncate(3);
        if let Some(bytes) = &inline {
            list = vec![sge_of(bytes)];
        } else if matches!(operation, CompareSwap | FetchAdd) {
            list = vec![Sge::new(region.iova(), 8, region.lkey())];
        }
        // The compare operand of a fetch-and-add follows the address vector and the remote address.
        let compare = (operation == FetchAdd).then_some(88..96);
        let padding = |end| inline_padding(inline.as_ref().map_or(0, Vec::len), end);
        mirror.compare((fence, signaled), compare, padding, |qp, options| {
            let (start, at) = (qp.to(&to), RemoteRegion::new(remote.0, u64::MAX, remote.1));
            // SAFETY: the paused device never follows the list.
            let posted = unsafe {
                match operation {
                    Read => options.on(start.read(at)).scatter_raw(&list),
                    CompareSwap => options
                        .on(start.compare_swap(at, operands.0, operands.1))
                        .into_raw(list[0].addr, list[0].lkey),
                    FetchAdd => options
                        .on(start.fetch_add(at, operands.0))
                        .into_raw(list[0].addr, list[0].lkey),
                    _ => {
                        let request =
                            if operation == Write { start.write(at) } else { start.send() };
                        let request = immediate
                            .into_iter()
                            .fold(options.on(request), |request, word| request.immediate(word));
                        match &inline {
                            Some(bytes) => request.inline(bytes),
                            None => request.gather_raw(&list),
                        }
                    }
                }
            };
            posted.unwrap();
            Request {
                remote_addr: remote.0,
                rkey: remote.1,
                operands: operands.into(),
                immediate: immediate.unwrap_or(0),
                flags: if inline.is_some() { INLINE } else { 0 },
                ah,
                dctn,
                dc_key,
                ..Request::new(wr_opcode(operation, immediate.is_some()), &list)
            }
        });
    }
}

#[derive(Clone, Debug)]
enum Frame {
    Inline(usize),
    Buffers(Vec<usize>),
    AfterHeader(Vec<usize>),
    Tso { header: usize, mss: u16, payload: Vec<usize> },
}

/// On a device that needs no inline header libmlx5 leaves it out, and we do not: difference 5.
#[test]
fn frames_are_the_same() {
    let lens = || vec(18..300usize, 1..=3);
    let frame = prop_oneof![
        (18..=200usize).prop_map(Frame::Inline),
        (18..=30usize).prop_map(Frame::Inline),
        lens().prop_map(Frame::Buffers),
        lens().prop_map(Frame::AfterHeader),
        (18..=128usize, 1..=u16::MAX, lens()).prop_map(|(header, mss, payload)| Frame::Tso {
            header,
            mss,
            payload
        }),
    ];
    let emulator = paused().link_layer(mlx5_emulator::LinkLayer::Roce).inline_headers(true);
    emulator
        .test(|_| scripts((frame, any::<(bool, (bool, bool), u64)>()), |_, steps| frames(steps)));
}

/// A frame, whether to fill in its checksums, its options, and the seed of its bytes.
type Step = (Frame, (bool, (bool, bool), u64));

fn frames(steps: Vec<Step>) {
    let mut mirror = Mirror::<Ethernet>::new(qp_type::RAW_PACKET, |qp| qp.tso());
    let pd = mirror.pd.clone();
    for (frame, (checksums, options, seed)) in steps {
        let bytes = pattern(seed, 300);
        let buffers = |lens: &[usize]| {
            let filled = lens.iter().map(|&len| {
                let mut buffer = pd.buffer(len).unwrap();
                buffer.extend_from_slice(&bytes[300 - len..]).unwrap();
                buffer
            });
            let link = |mut list: Buffer, next| {
                list.link(next);
                list
            };
            let list = filled.reduce(link).unwrap();
            (list.list().map(Buffer::sge).collect::<Vec<_>>(), list)
        };
        let (mut list, payload) = match &frame {
            Frame::Inline(len) => (vec![sge_of(&bytes[..*len])], None),
            Frame::Buffers(lens) | Frame::AfterHeader(lens) | Frame::Tso { payload: lens, .. } => {
                let (list, payload) = buffers(lens);
                (list, Some(payload))
            }
        };
        if let Frame::AfterHeader(_) = frame {
            list.insert(0, sge_of(&bytes[..18]));
        }
        let padding = |end| match frame {
            Frame::Inline(len) => inline_padding(len - 18, end),
            Frame::Tso { header, .. } => {
                let start = DS_BYTES + EthSeg::HEADER_OFFSET + header;
                start..start.next_multiple_of(DS_BYTES)
            }
            _ => 0..0,
        };
        mirror.compare(options, None, padding, |qp, options| {
            if let Frame::Tso { header, mss, .. } = frame {
                options
                    .on(qp.send_segmented(&bytes[..header], mss))
                    .buffer(payload.unwrap())
                    .unwrap();
                let (header, header_len, mss) = (bytes.as_ptr(), header as u32, mss.into());
                return Request {
                    header,
                    header_len,
                    mss,
                    flags: CHECKSUMS,
                    ..Request::new(op::TSO, &list)
                };
            }
            let request = options.on(qp.send_frame());
            let (request, mut flags) =
                if checksums { (request.checksums(), CHECKSUMS) } else { (request, 0) };
            match frame {
                Frame::Inline(len) => {
                    flags |= INLINE;
                    request.inline(&bytes[..len]).unwrap();
                }
                Frame::Buffers(_) => request.buffer(payload.unwrap()).unwrap(),
                _ => request.header(&bytes[..18]).buffer(payload.unwrap()).unwrap(),
            }
            Request { flags, ..Request::new(op::SEND, &list) }
        });
    }
}

/// A range of a region; in an interleaved layout, its length is the bytes of a cycle.
type Part = (usize, usize, u16);

#[derive(Clone, Debug)]
enum Change {
    Bind(Part),
    InvalidateWindow,
    InvalidateKey,
    SendInvalidating(u32, usize),
    List(Vec<Part>),
    Interleaved(Vec<Part>, u32),
}

#[test]
fn changes_to_keys_and_the_fences_after_them_are_the_same() {
    let part = || (0..1000usize, 1..100usize, 0..100u16);
    let change = prop_oneof![
        part().prop_map(Change::Bind),
        Just(Change::InvalidateWindow),
        Just(Change::InvalidateKey),
        (any::<u32>(), 0..100usize).prop_map(|(key, len)| Change::SendInvalidating(key, len)),
        vec(part(), 1..=15).prop_map(Change::List),
        (vec(part(), 1..=15), 1..10u32)
            .prop_map(|(parts, cycles)| Change::Interleaved(parts, cycles)),
    ];
    let access = proptest::sample::subsequence(
        vec![Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC],
        0..=3,
    );
    let step = (change, access.prop_map(Access::from_iter), any::<(bool, bool)>());
    paused().test(|_| scripts(step, |_, steps| changes(steps)));
}

fn changes(steps: Vec<(Change, Access, (bool, bool))>) {
    const LOCAL_WRITE: u32 = 1;
    let mut mirror = Mirror::<Rc>::new(qp_type::RC, |qp| qp.windows().indirect_keys(15));
    mirror.qp.connect(&mirror.qp.address()).unwrap();
    let region = mirror.pd.shared(Memory::zeroed(4096).unwrap(), Access::WINDOWS).unwrap();
    let (mut window, mut key) = (mirror.pd.window().unwrap(), mirror.pd.indirect_key(15).unwrap());
    let piece = |&(start, len, _): &Part| region.piece(start..start + len).unwrap();
    let strided = |&(start, len, skip): &Part| {
        region.piece(start..).unwrap().strided(len as u16, len as u16 + skip)
    };

    for (change, access, options) in steps {
        let parts = match &change {
            Change::Bind(part) => std::slice::from_ref(part),
            Change::List(parts) | Change::Interleaved(parts, _) => parts,
            _ => &[],
        };
        let sge = |&(start, len, _): &Part| {
            Sge::new(region.iova() + start as u64, len as u32, region.lkey())
        };
        let (mut list, skips): (Vec<_>, Vec<u32>) =
            parts.iter().map(|part| (sge(part), u32::from(part.2))).unzip();
        let mut message = None;
        if let Change::SendInvalidating(_, len) = change {
            list.push(sge_of(message.insert(pattern(0, len))));
        }
        // The key's context starts at byte 64. libmlx5 writes only the fields that the mask names.
        let cleared = match change {
            Change::Bind(_) => vec![65..66, 67..68, 72..80, 96..128],
            Change::InvalidateWindow | Change::InvalidateKey => vec![65..68, 72..128],
            _ => vec![],
        };
        let padding = |end| inline_padding(message.as_ref().map_or(0, Vec::len), end);
        let (window_key, indirect_key) = (window.remote().rkey(), key.remote().rkey());
        let lay_out = Request {
            key: indirect_key,
            access: access.bits() | LOCAL_WRITE,
            ..Request::new(LAY_OUT, &list)
        };
        mirror.compare(options, cleared, padding, |qp, options| match &change {
            Change::Bind(part) => {
                options.on(qp.bind(&mut window, piece(part), access)).post().unwrap();
                Request {
                    key: window_key,
                    new_key: window.remote().rkey(),
                    access: access.bits(),
                    ..Request::new(op::BIND_MW, &list)
                }
            }
            Change::InvalidateWindow => {
                options.on(qp.invalidate(&mut window)).post().unwrap();
                Request { key: window_key, ..Request::new(op::LOCAL_INV, &[]) }
            }
            Change::InvalidateKey => {
                options.on(qp.invalidate(&mut key)).post().unwrap();
                Request { key: indirect_key, ..Request::new(op::LOCAL_INV, &[]) }
            }
            &Change::SendInvalidating(key, _) => {
                options
                    .on(qp.send_invalidating(RemoteRegion::new(0, 0, key)))
                    .inline(message.as_ref().unwrap())
                    .unwrap();
                Request { key, flags: INLINE, ..Request::new(op::SEND_WITH_INV, &list) }
            }
            Change::List(parts) => {
                let pieces: Vec<_> = parts.iter().map(piece).collect();
                options.on(qp.map(&mut key, Layout::list(&pieces), access)).post().unwrap();
                lay_out
            }
            &Change::Interleaved(ref parts, repeats) => {
                let pieces: Vec<_> = parts.iter().map(strided).collect();
                options
                    .on(qp.map(&mut key, Layout::interleaved(&pieces, repeats), access))
                    .post()
                    .unwrap();
                Request { skips: skips.as_ptr(), repeats, ..lay_out }
            }
        });
    }
}
