//! Addresses and region tokens, as bytes and as text. What parses must survive a round trip.

#![no_main]

use mlx5_direct::{Address, RemoteRegion};

macro_rules! check {
    ($type:ty, $prefix:literal, $bytes:expr) => {{
        let from_bytes = <$type>::from_bytes($bytes).ok();
        let hex: String = $bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(format!("{}{hex}", $prefix).parse().ok(), from_bytes);
        assert!(from_bytes.is_none_or(|value| value.to_bytes() == *$bytes), "two encodings");

        let text = String::from_utf8_lossy($bytes);
        let from_text = [text.parse().ok(), format!("{}{text}", $prefix).parse().ok()];
        for value in from_text.into_iter().chain([from_bytes]).flatten() {
            assert_eq!(<$type>::from_bytes(&value.to_bytes()).unwrap(), value);
            let pasted = format!(" '{}'\r\n", value.to_string().to_uppercase());
            assert_eq!(pasted.parse::<$type>().unwrap(), value);
        }
    }};
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    // A fuzzer would never guess the checksum, and so never reach the checks behind it.
    let sealed = [data, &crc32fast::hash(data).to_be_bytes()].concat();
    for bytes in [data, &sealed] {
        check!(Address, "mlx5-qp-", bytes);
        check!(RemoteRegion, "mlx5-mr-", bytes);
    }
});
