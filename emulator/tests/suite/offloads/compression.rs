//! CQE compression. libmlx5 can ask for it but cannot read it, so these tests read the ring.

use mlx5_emulator::Nic;
use mlx5_testkit::verbs::{flag, op, state};

use crate::pair::{DEFAULT, End, Request, Setup, paused};

pub(super) const HASH: u64 = 1;
const ENTRIES: u32 = 128;

/// The offsets of a CQE's fields.
const BYTE_CNT: usize = 44;
const QPN: usize = 56;
const WQE_COUNTER: usize = 60;
const OP_OWN: usize = 63;
/// Values of the opcode and of the format, which lie in `op_own`.
const INVALID: u8 = 15;
const COMPRESSED: u8 = 3;

/// A receiver's CQ, read as the format is described and with no help from `mlx5-hwdefs`.
struct Reader {
    end: End,
    dbrec: u64,
    ring: u64,
    size: u64,
    index: u32,
}

impl Reader {
    fn pair(size: u64) -> (End, Self) {
        let setup = Setup { depth: 128, ..DEFAULT };
        let (mut sender, mut end) = (End::new(setup), End::new(setup));
        end.cq = end.verbs.create("dv_cq", &[end.context, (ENTRIES - 1).into(), size, HASH, 0]);
        let [dbrec, ring] = end.verbs.call("export_cq", &[end.cq]);
        end.new_qp();
        sender.connect(&end, state::RTS);
        end.connect(&sender, state::RTS);
        end.receive(128);
        (sender, Self { end, dbrec, ring, size, index: 0 })
    }

    fn slot(&self, ahead: u32) -> u64 {
        self.ring + u64::from((self.index + ahead) % ENTRIES + 1) * self.size - 64
    }

    /// The lengths in each run. A plain CQE is a run of one.
    fn runs(&mut self) -> Vec<Vec<u64>> {
        let word = |bytes: &[u8]| u32::from_be_bytes(bytes[..4].try_into().unwrap());
        let mut runs = Vec::new();
        loop {
            let cqe = self.end.verbs.peek(self.slot(0), 64);
            let (opcode, format, owner) = (cqe[OP_OWN] >> 4, cqe[OP_OWN] >> 2 & 3, cqe[OP_OWN] & 1);
            if opcode == INVALID || u32::from(owner) != self.index / ENTRIES % 2 {
                self.end.verbs.poke(self.dbrec, &self.index.to_be_bytes());
                return runs;
            }
            let counter = u16::from_be_bytes([cqe[WQE_COUNTER], cqe[WQE_COUNTER + 1]]);
            assert_eq!((word(&cqe[QPN..]), counter.into()), (self.end.qpn, self.index));
            let mini = |nth: u32| {
                let array = self.slot(if nth < 8 { 1 } else { nth / 8 * 8 });
                word(&self.end.verbs.peek(array + u64::from(nth % 8) * 8 + 4, 4)).into()
            };
            let run: Vec<u64> = match format {
                COMPRESSED => (0..word(&cqe[BYTE_CNT..])).map(mini).collect(),
                _ => vec![word(&cqe[BYTE_CNT..]).into()],
            };
            (0..run.len()).for_each(|nth| {
                self.end.verbs.poke(self.slot(nth as u32) + OP_OWN as u64, &[INVALID << 4])
            });
            self.index += run.len() as u32;
            runs.push(run);
        }
    }
}

fn burst(nic: &Nic, sender: &End, reader: &mut Reader, count: u64) -> Vec<usize> {
    sender.send_lengths(100..100 + count);
    nic.run_until_idle();
    assert_eq!(sender.poll().len() as u64, count);
    let runs = reader.runs();
    assert_eq!(runs.concat(), Vec::from_iter(100..100 + count));
    runs.iter().map(Vec::len).collect()
}

#[test]
fn a_burst_becomes_runs_of_up_to_64() {
    paused().test(|nic| {
        for size in [64, 128] {
            let ((sender, mut reader), before) = (Reader::pair(size), nic.stats());
            for count in [1, 2, 8, 9, 17] {
                assert_eq!(burst(nic, &sender, &mut reader, count), [count as usize]);
            }
            assert_eq!(burst(nic, &sender, &mut reader, 70), [64, 6]);
            assert_eq!(nic.stats().compressed_cqes - before.compressed_cqes, 106);

            // libmlx5 has seen no receive complete, so the rest are published past it.
            let [dbrec] = reader.end.verbs.call("export_qp", &[reader.end.qp]);
            reader.end.verbs.poke(dbrec, &200u32.to_be_bytes());
            assert_eq!(burst(nic, &sender, &mut reader, 40), [40], "across the ring's end");
        }
    });
}

#[test]
fn a_completion_that_the_title_cannot_describe_ends_the_run() {
    paused().test(|nic| {
        let (sender, mut reader) = Reader::pair(64);
        let solicited = Request { flags: flag::SOLICITED, ..sender.request(op::SEND, 99) };
        // The first is delivered within its CQE.
        for odd in [sender.request(op::SEND, 8), sender.request(op::SEND_IMM, 99), solicited] {
            let len = odd.sges[0][1];
            sender.send_lengths([100, 101]);
            sender.post(odd);
            sender.send_lengths([102, 103]);
            nic.run_until_idle();
            assert_eq!(reader.runs(), [vec![100, 101], vec![len], vec![102, 103]]);
        }
    });
}

#[test]
fn a_compressed_send_has_its_own_counter_and_opcode() {
    for compressed in [true, false] {
        paused().compress_sends(compressed).test(|nic| {
            let (_peer, reader) = Reader::pair(64);
            let end = &reader.end;
            end.start(op::WRITE, 100);
            end.post(Request { flags: 0, ..end.request(op::WRITE, 100) });
            // This one takes two blocks.
            end.post(Request {
                flags: flag::SIGNALED | flag::INLINE,
                ..end.request(op::WRITE, 60)
            });
            end.start(op::READ, 200);
            nic.run_until_idle();
            let [title, array] = [0, 1].map(|ahead| end.verbs.peek(reader.slot(ahead), 64));
            assert_eq!(title[OP_OWN], if compressed { COMPRESSED << 2 } else { 0 });
            if compressed {
                assert_eq!(title[BYTE_CNT..][..4], [0, 0, 0, 3]);
                let minis = [
                    [0, 0, 8, 0, 0, 0, 0, 0],
                    [0, 2, 8, 0, 0, 0, 0, 0],
                    [0, 4, 0x10, 0, 0, 0, 0, 200],
                ];
                assert_eq!(array[..24], minis.concat());
            }
        });
    }
}

#[test]
fn a_gap_in_an_srqs_indexes_ends_the_run() {
    paused().test(|nic| {
        let (mut sender, mut end) = (End::new(DEFAULT), End::new(Setup { srq: true, ..DEFAULT }));
        end.cq = end.verbs.create("dv_cq", &[end.context, (ENTRIES - 1).into(), 64, HASH, 0]);
        end.new_qp();
        sender.connect(&end, state::RTS);
        end.connect(&sender, state::RTS);
        end.receive(6);
        // The list becomes 0, 1, 3, 4, 5.
        let [dbrec, entries, stride] = end.verbs.call("export_srq", &[end.srq]);
        end.verbs.poke(entries + stride + 2, &3u16.to_be_bytes());
        end.verbs.poke(dbrec, &5u32.to_be_bytes());
        sender.send_lengths(100..105);
        nic.run_until_idle();
        let [_, ring] = end.verbs.call("export_cq", &[end.cq]);
        let titles = [0, 2].map(|slot| end.verbs.peek(ring + slot * 64, 64));
        let runs = titles.map(|title| (title[WQE_COUNTER + 1], title[BYTE_CNT + 3]));
        assert_eq!(runs, [(0, 2), (3, 3)]);
    });
}
