//! Turning one test function into a test for each back end, device or link.

/// Makes the test `CASE::VARIANT` for each listed case and each listed variant.
///
/// A case is a function of the `Rig` that is in scope, and its test calls
/// `Rig::run("VARIANT", SETUP, CASE)`. `NAME = CASE` runs a case under another name, and `on SETUP`
/// replaces the default emulator. A variant on Soft-RoCE is ignored, since it needs the VM.
#[macro_export]
macro_rules! cases {
    ($variants:tt: $($name:ident $(= $case:ident)? $(on $setup:expr)?),+ $(,)?) => {$(
        $crate::cases!(@case $variants $name [$($case)? $name] [$($setup,)? mlx5_emulator::Emulator::new()]);
    )+};
    // The first function and the first set-up count, and any second one is the default.
    (@case [$($variant:ident),+] $name:ident [$case:ident $($_:ident)?] [$setup:expr $(, $default:expr)?]) => {
        mod $name {
            use super::*;
            $($crate::cases!(@tier $variant
                #[test]
                fn $variant() {
                    Rig::run(stringify!($variant), $setup, super::$case);
                }
            );)+
        }
    };
    (@tier rc_softroce $test:item) => { $crate::cases!(@tier softroce $test); };
    (@tier ud_softroce $test:item) => { $crate::cases!(@tier softroce $test); };
    (@tier softroce $test:item) => {
        #[ignore = "outside: the Soft-RoCE VM"]
        $test
    };
    (@tier $variant:ident $test:item) => { $test };
}
