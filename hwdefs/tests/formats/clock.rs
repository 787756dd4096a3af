//! Cycles to nanoseconds, against `mlx5dv_ts_to_ns` itself.

use std::fmt::Write;

use mlx5_hwdefs::ClockInfo;

/// A clock of 156.25 MHz with a 41-bit counter, read just before it wraps.
const CLOCK: ClockInfo = ClockInfo {
    nsec: 1_700_000_000_000_000_000,
    last_cycles: (1 << 41) - 1000,
    frac: 5_000_000,
    mult: 53_687_091,
    shift: 23,
    mask: (1 << 41) - 1,
};

#[test]
fn stamps_convert_as_libmlx5_converts_them() {
    let ClockInfo { nsec, last_cycles, frac, mult, shift, mask } = CLOCK;
    let mut source = format!(
        "struct mlx5dv_clock_info clock = {{ .nsec = {nsec}, .last_cycles = {last_cycles}, \
         .frac = {frac}, .mult = {mult}, .shift = {shift}, .mask = {mask} }};\n"
    );
    let mut ours = String::new();
    // Beyond 2^38 cycles, half an hour here, libmlx5's 64-bit product overflows.
    for distance in (0..38).flat_map(|bit| [1u64 << bit, (1 << bit) - 1]) {
        for stamp in [last_cycles + distance, last_cycles - distance] {
            writeln!(source, r#"printf("%lu\n", mlx5dv_ts_to_ns(&clock, {stamp}));"#).unwrap();
            writeln!(ours, "{}", CLOCK.nanoseconds(stamp)).unwrap();
        }
    }
    let program = format!("#include <infiniband/mlx5dv.h>\nint main(void) {{ {source} }}");
    assert_eq!(ours, mlx5_testkit::c::run(&program));
}

#[test]
fn half_a_wrap_ahead_is_the_last_stamp_in_the_future() {
    let clock = ClockInfo { nsec: 1000, last_cycles: 250, frac: 0, mult: 4, shift: 1, mask: 255 };
    assert_eq!([121, 122].map(|stamp| clock.nanoseconds(stamp)), [1254, 744]);
}

#[test]
fn a_cycle_shorter_than_the_fraction_does_not_underflow() {
    let clock = ClockInfo { frac: 255, mult: 128, shift: 8, ..CLOCK };
    assert_eq!(clock.nanoseconds(clock.last_cycles - 1), clock.nsec);
}
