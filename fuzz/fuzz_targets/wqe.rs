//! Any bytes as a send WQE. What decodes must account for every ds that it claims.

#![no_main]

use mlx5_hwdefs::{DS_BYTES, InlineSeg, Opcode, Payload, Transport, Wqe, WqeDump};

fn segments_ds(wqe: &Wqe<'_>) -> usize {
    let av = wqe.av.map_or(0, |av| if av.is_extended() { 3 } else { 1 });
    let data = wqe.segments().map(|payload| match payload {
        Payload::Inline(bytes) => InlineSeg::ds(bytes.len()),
        Payload::Pointer(_) => 1,
    });
    1 + av + wqe.raddr.iter().len() + wqe.atomic.iter().len() + data.sum::<usize>()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for transport in [Transport::Rc, Transport::Uc, Transport::Ud] {
        let dump = format!("{:#}", WqeDump(bytes, transport));
        let parsed = Wqe::parse(bytes, transport);
        assert_eq!(dump.contains("malformed"), parsed.is_err());
        let Ok(wqe) = parsed else { continue };
        let own = &bytes[..wqe.ctrl.ds() * DS_BYTES];
        assert_eq!(Wqe::parse(own, transport), parsed, "it depends on bytes after its end");
        assert!(Wqe::parse(&own[..own.len() - 1], transport).is_err());
        assert!(wqe.ctrl.opcode() == Opcode::NOP || segments_ds(&wqe) == wqe.ctrl.ds());
        assert!(wqe.message_len() <= (wqe.ctrl.ds() as u64) << 31);
    }
});
