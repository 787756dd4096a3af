//! Any bytes as CQEs: through the parser, and through the poller of queues that are busy.

#![no_main]

use mlx5_hwdefs::{CQE_BYTES, Cqe, MiniCqe};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&steps, data)) = data.split_first() else { return };
    let script_len = usize::from(steps % 64) * mlx5_direct::tests::STEP_BYTES;
    let (script, cqes) = data.split_at(script_len.min(data.len()));
    for &bytes in cqes.as_chunks::<CQE_BYTES>().0 {
        let cqe = Cqe::from_bytes(bytes);
        assert_eq!(cqe.error().map_or(cqe, Cqe::from).to_bytes(), bytes);
        assert!(cqe.to_string().starts_with(&cqe.op_own.opcode().to_string()));
        let mini = MiniCqe::array(bytes)[0];
        let expanded = cqe.expand(cqe.run_len().unwrap_or(0), mini);
        assert_eq!((expanded.run_len(), expanded.byte_cnt), (None, mini.byte_cnt));
    }
    mlx5_direct::tests::run_then_garble(script, cqes);
});
