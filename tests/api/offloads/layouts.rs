//! A transfer through any layout equals the plain copy that the layout describes.

use std::cell::RefCell;
use std::ops::Range;

use mlx5_direct::{Access, IndirectKey, Layout, Rc, Region, Shared};
use mlx5_testkit::driver::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::private;

cases!([direct]: a_transfer_through_any_layout_is_the_copy_that_it_describes);

const REGIONS: usize = 3;
/// Several packets, and several pages.
const REGION_BYTES: usize = 10_000;
const MOST_PIECES: usize = 51;

/// A layout, over regions by their index.
#[derive(Clone, Debug)]
enum Plan {
    List(Vec<(usize, Range<usize>)>),
    /// Each piece has its bytes and its stride.
    Interleaved(Vec<(usize, Range<usize>, u16, u16)>, u32),
    Alias(usize, Range<usize>, u64),
}

#[derive(Clone, Copy, Debug)]
enum Transfer {
    Send,
    Write,
    Read,
    PeerWrites,
    PeerReads,
}

fn range(len: impl Strategy<Value = usize>) -> impl Strategy<Value = Range<usize>> {
    (len, any::<Index>()).prop_map(|(len, start)| {
        let start = start.index(REGION_BYTES - len + 1);
        start..start + len
    })
}

fn plan() -> impl Strategy<Value = Plan> {
    let count = || prop_oneof![3 => 1..5usize, 1 => 1..=MOST_PIECES];
    let piece = || (0..REGIONS, range(prop_oneof![0..10usize, 0..5000usize]));
    let list = count().prop_flat_map(move |count| vec(piece(), count)).prop_map(Plan::List);
    let interleaved = (count(), 1..40usize).prop_flat_map(|(count, cycles)| {
        let most = REGION_BYTES / cycles / 2;
        let strided =
            (1..=most, prop_oneof![Just(0), 0..=most]).prop_flat_map(move |(bytes, skip)| {
                let len = (cycles - 1) * (bytes + skip) + bytes;
                (0..REGIONS, range(Just(len)), Just(bytes as u16), Just((bytes + skip) as u16))
            });
        vec(strided, count).prop_map(move |pieces| Plan::Interleaved(pieces, cycles as u32))
    });
    let alias = (piece(), 0..1u64 << 48)
        .prop_map(|((region, range), offset)| Plan::Alias(region, range, offset));
    prop_oneof![2 => list, 2 => interleaved, 1 => alias]
        .prop_filter("empty", |plan| !plan.places().is_empty())
}

impl Plan {
    /// Where each byte of the key lies, with the regions end to end.
    fn places(&self) -> Vec<usize> {
        let of =
            |region: usize, range: Range<usize>| range.map(move |at| region * REGION_BYTES + at);
        match self {
            Self::List(pieces) => {
                pieces.iter().flat_map(|(region, range)| of(*region, range.clone())).collect()
            }
            Self::Alias(region, range, _) => of(*region, range.clone()).collect(),
            Self::Interleaved(pieces, cycles) => {
                let mut places = Vec::new();
                for cycle in 0..*cycles as usize {
                    for (region, range, bytes, stride) in pieces {
                        let start = range.start + cycle * usize::from(*stride);
                        places.extend(of(*region, start..start + usize::from(*bytes)));
                    }
                }
                places
            }
        }
    }

    fn map(&self, qp: &mut End<Rc>, key: &mut IndirectKey, regions: &[Region<Shared>]) {
        let piece =
            |region: usize, range: &Range<usize>| regions[region].piece(range.clone()).unwrap();
        let mut map = |layout| {
            qp.map(key, layout, Access::REMOTE_READ | Access::REMOTE_WRITE).post().unwrap()
        };
        let (list, strided): (Vec<_>, Vec<_>);
        match self {
            Self::List(pieces) => {
                list = pieces.iter().map(|(region, range)| piece(*region, range)).collect();
                map(Layout::list(&list));
            }
            Self::Interleaved(pieces, cycles) => {
                strided = pieces
                    .iter()
                    .map(|(region, range, bytes, stride)| {
                        piece(*region, range).strided(*bytes, *stride)
                    })
                    .collect();
                map(Layout::interleaved(&strided, *cycles));
            }
            Self::Alias(region, range, offset) => {
                map(Layout::alias(piece(*region, range), *offset))
            }
        }
    }
}

/// One key and one connection serve every case, so each mapping replaces another.
struct Bench<'a> {
    rig: &'a Rig<'a>,
    a: End<Rc>,
    b: End<Rc>,
    key: IndirectKey,
    regions: [Region<Shared>; REGIONS],
    /// What the regions should hold.
    model: Vec<u8>,
}

impl Bench<'_> {
    fn check(&mut self, plan: &Plan, transfer: Transfer, ends: [Index; 2], seed: u64) {
        let Self { rig, a, b, key, regions, model } = self;
        let places = plan.places();
        plan.map(a, key, regions);
        assert_eq!(key.len(), places.len() as u64);
        let start = ends[0].index(places.len()) * (seed % 2) as usize;
        let len = if seed.is_multiple_of(3) {
            places.len() - start
        } else {
            1 + ends[1].index(places.len() - start)
        };
        let (part, remote, fresh) =
            (start..start + len, key.remote().at(start as u64), pattern(seed, len));
        let mut plain = rig.target(len);

        let copied_out = match transfer {
            Transfer::Send => {
                b.receive(0, rig.buffer(len)).unwrap();
                a.send().gather(&[key.slice(part.clone()).unwrap()]).unwrap();
                a.finish();
                Some(contents(&b.one()))
            }
            Transfer::Write => {
                a.write(plain.remote()).gather(&[key.slice(part.clone()).unwrap()]).unwrap();
                a.finish();
                Some(bytes_at(&plain, 0, len))
            }
            Transfer::PeerReads => {
                a.finish();
                b.read(remote).into_buffer(rig.buffer(len), len).unwrap();
                Some(contents(&b.finish()[0]))
            }
            Transfer::Read => {
                plain.write(0, &fresh).unwrap();
                a.read(plain.remote()).scatter(&[key.sink(part.clone()).unwrap()]).unwrap();
                a.finish();
                None
            }
            Transfer::PeerWrites => {
                a.finish();
                b.write(remote).buffer(rig.filled(&fresh)).unwrap();
                b.finish();
                None
            }
        };
        let actual =
            Vec::from_iter(regions.iter().flat_map(|region| bytes_at(region, 0, REGION_BYTES)));
        match copied_out {
            Some(bytes) => assert!(bytes.into_iter().eq(places[part].iter().map(|&at| model[at]))),
            // Where pieces overlap, any of their bytes may stay, since they are placed in any order.
            None => {
                let written = || places[part.clone()].iter().copied().zip(fresh.iter().copied());
                let stayed = written().filter(|&(at, byte)| actual[at] == byte);
                written().chain(stayed).for_each(|(at, byte)| model[at] = byte);
            }
        }
        assert!(actual == *model);
    }
}

fn transfers(rig: &Rig, cases: u32) {
    let (a, b) = rig.rc(|qp| qp.indirect_keys(MOST_PIECES).send_depth(4));
    let model = pattern(0, REGIONS * REGION_BYTES);
    let regions = std::array::from_fn(|n| private(rig, &model[n * REGION_BYTES..][..REGION_BYTES]));
    let key = rig.pd.indirect_key(MOST_PIECES).unwrap();
    let bench = RefCell::new(Bench { rig, a, b, key, regions, model });

    use Transfer::*;
    let strategy = (
        plan(),
        select(&[Send, Write, Read, PeerWrites, PeerReads][..]),
        any::<([Index; 2], u64)>(),
    );
    // A failure may have corrupted the bench, so it is reported as it is found.
    let rng_seed = RngSeed::Fixed(0x6d6c_7835);
    let config = Config {
        cases,
        rng_seed,
        max_shrink_iters: 0,
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |(plan, transfer, (ends, seed))| {
        bench.borrow_mut().check(&plan, transfer, ends, seed);
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
}

fn a_transfer_through_any_layout_is_the_copy_that_it_describes(rig: &Rig) {
    transfers(rig, 300);
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_transfers_through_layouts() {
    Rig::run("direct", mlx5_emulator::Emulator::new(), |rig| transfers(rig, 20_000));
}
