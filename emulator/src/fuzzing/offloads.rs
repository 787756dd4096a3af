//! The segments of the offloads, for a [`Program`] to post.

use mlx5_hwdefs::{
    ChecksumFlags, DS_BYTES, EthSeg, KlmSeg, MaskedAtomic, MkeyAccess, MkeyContextSeg, MkeyMask,
    Opcode, Rendezvous, RepeatEntrySeg, RepeatHeaderSeg, TmWqe, Tmh, TmhOp, UmrCtrlSeg, UmrFlags,
    WaitEnableSeg,
};

use super::program::Program;

impl Program<'_> {
    /// The opcode modifier, and the operands with the segment for the reply.
    pub(super) fn masked_operands(&mut self, opcode: Opcode) -> (u8, Vec<u8>) {
        let (opmod, size) =
            self.input.pick(&[(MaskedAtomic::OPMOD_32, 4), (MaskedAtomic::OPMOD_64, 8)]);
        let operands = if opcode == Opcode::ATOMIC_MASKED_CS { 4 * size } else { DS_BYTES };
        let operands = vec![self.input.byte(); operands];
        (opmod, [&operands[..], &self.segment(size as u32).to_bytes()].concat())
    }

    /// A list, an interleaved list or an invalidation. Entries may name any key, its own too.
    pub(super) fn umr(&mut self) -> Vec<u8> {
        let (entries, piece) = (self.input.byte() % 4, self.input.pick(&[1, 8, 700]));
        let (cycles, stride) = self.input.pick(&[(0, 0), (0, 0), (3, 704), (u32::MAX, 0)]);
        let cycle = u32::from(entries) * u32::from(piece);
        let header = RepeatHeaderSeg::new(cycle, cycles, entries.into()).to_bytes();
        let mut list = Vec::from_iter((cycles > 0).then_some(header));
        for _ in 0..entries {
            let segment = self.segment(1);
            let (addr, key) = (segment.addr.get(), segment.lkey.get());
            list.push(match cycles {
                0 => KlmSeg::new(addr, piece.into(), key).to_bytes(),
                _ => RepeatEntrySeg::new(addr, piece, stride, key).to_bytes(),
            });
        }
        let len = u64::from(cycle) * u64::from(cycles.max(1));
        let access = MkeyAccess::from_bits_retain(0x7c);
        let (check, context) = match entries {
            0 => (UmrFlags::CHECK_QPN, MkeyContextSeg::INVALID),
            _ => (UmrFlags::empty(), MkeyContextSeg::new(access, 0, 0, 0, len)),
        };
        let mask = MkeyMask::FREE | MkeyMask::LEN | MkeyMask::START_ADDR | MkeyMask::ACCESS;
        let ctrl = UmrCtrlSeg::new(UmrFlags::INLINE | check, list.len(), mask);
        list.resize(UmrCtrlSeg::list_ds(list.len()), [0; DS_BYTES]);
        [&ctrl.to_bytes()[..], &context.to_bytes(), list.as_flattened()].concat()
    }

    /// An Ethernet segment, with the headers of a TCP or UDP packet inline.
    pub(super) fn eth_segment(&mut self, opcode: Opcode) -> Vec<u8> {
        let (protocol, l4_len) = self.input.pick(&[(6, 20), (6, 20), (17, 8)]);
        let len = self.input.pick(&[0, 8, 24, 200]) + l4_len;
        let mut header = vec![0xff; 12];
        header.extend(self.input.pick(&[&[][..], &[0x81, 0, 0, 5]]));
        let (ip, ip_len) = self.input.pick(&[
            ([0x08, 0x00, 0x45, 0, 0, 20 + len, 0, 0, 0, 0, 64, protocol], 20),
            ([0x86, 0xdd, 0x60, 0, 0, 0, 0, len, protocol, 64, 0, 0], 40),
        ]);
        let l4 = header.len() + 2 + ip_len;
        header.extend(ip);
        // To TCP, this says that its header has no options.
        header.resize(l4 + usize::from(l4_len), 0x50);
        self.input.corrupt(&mut header, 3);
        if opcode == Opcode::ENHANCED_MPSW {
            header.clear();
        }
        let flags = ChecksumFlags::from_bits_retain(self.input.byte() & 0xc0);
        let segment = EthSeg::new(flags, self.input.pick(&[100, 1460, 7]), header.len() as u16);
        let mut bytes = [&segment.to_bytes()[..EthSeg::HEADER_OFFSET], &header].concat();
        bytes.resize(bytes.len().next_multiple_of(DS_BYTES), 0);
        bytes
    }

    pub(super) fn wait_or_enable(&mut self, opcode: Opcode) -> Vec<u8> {
        let (qpn, count) = (self.input.pick(&self.fixture.qps).queue.number, self.input.byte() % 8);
        let segment = match opcode {
            Opcode::WAIT => WaitEnableSeg::wait(self.fixture.cq.number, count.into()),
            _ => WaitEnableSeg::enable(qpn, count.into()),
        };
        segment.to_bytes().into()
    }

    /// The opcode modifier of a CALC, and its operands.
    pub(super) fn calc(&mut self) -> (u8, Vec<u8>) {
        let operands = (0..self.input.byte() % 4).flat_map(|_| self.segment(16).to_bytes());
        let operands = operands.collect();
        (self.input.byte() % 8, operands)
    }

    pub(super) fn list_operation(&mut self) -> Vec<u8> {
        let (index, buffer) = (u16::from(self.input.byte() % 8), self.segment(300));
        let append = TmWqe::append(index, 0, 0, buffer);
        let wqe = self.input.pick(&[append, append, TmWqe::remove(index), TmWqe::nop()]);
        let (segments, ds) = wqe.reporting(self.input.pick(&[0, 0, 1, 2])).encode(0, 0);
        segments[1..ds].concat()
    }

    /// The start of an eager message or of a rendezvous.
    pub(super) fn tag_headers(&mut self) -> Vec<u8> {
        let source = self.segment(1);
        let rendezvous = Rendezvous::new(0, 0, source.addr.get(), source.lkey.get(), 200);
        self.input
            .pick(&[Tmh::new(TmhOp::EAGER, 0, 0).to_bytes().into(), rendezvous.to_bytes().into()])
    }
}
