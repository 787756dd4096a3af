//! What safe code must not be able to say.
//!
//! Each file in `cases/` has the compiler's errors beside it. `TRYBUILD=overwrite` rewrites them.

mod accepted;

#[test]
#[ignore = "outside: cargo"]
fn misuses_do_not_compile() {
    trybuild::TestCases::new().compile_fail("cases/*.rs");
}
