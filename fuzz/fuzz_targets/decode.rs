//! Any bytes as a log, for `mlx5-direct decode`. No text before a dump may hide or change it.

#![no_main]

/// If the fuzzer learns this prefix, it can only open dumps that the heading then closes.
const DUMP: &str = "
Kq7 mlx5: node: got completion with error:
Kq7 00000000 00000000 00000000 00000000
Kq7 00000000 00000000 00000000 00000000
Kq7 00000002 00000000 00000000 00000000
Kq7 00000000 00008813 10012abe 0dd0c1d3
";

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let log = [data, DUMP.as_bytes()].concat();
    let mut found = false;
    for outcome in mlx5_direct_cli::decode(&log) {
        match outcome {
            Ok((text, json)) => {
                assert!(text.starts_with("line "));
                found |= json["qpn"] == 0x012abe && json["syndrome"] == 0x13;
            }
            Err(damage) => assert!(damage.contains("cut off")),
        }
    }
    // After a UTF-16 byte-order mark, the dump decodes as other text.
    assert!(found || matches!(data, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]));
});
