//! Properties over random scripts.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::tests::{Dice, STEP_BYTES, run, run_then_garble};

fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x6d6c_7835),
        failure_persistence: None,
        ..Config::default()
    }
}

fn chunks<const N: usize>(most: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u64>(), 0..most).prop_map(|seeds| {
        let chunk = |seed: u64| {
            let mut dice = Dice::new(u128::from(seed).to_le_bytes());
            [(); N].map(|()| dice.noise() as u8)
        };
        seeds.into_iter().flat_map(chunk).collect()
    })
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn follows_the_model(script in chunks::<STEP_BYTES>(300)) {
        run(&script);
    }

    #[test]
    fn survives_any_bytes_as_cqes(script in chunks::<STEP_BYTES>(60), cqes in chunks::<64>(60)) {
        run_then_garble(&script, &cqes);
    }
}

proptest! {
    #![proptest_config(seeded(4000))]

    #[test]
    #[ignore = "long: run by make test-full"]
    fn full_any_script_follows_the_model(script in chunks::<STEP_BYTES>(600)) {
        run(&script);
    }
}
