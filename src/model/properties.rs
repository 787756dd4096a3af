//! Properties over random scripts.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::STEP_BYTES;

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
            let mut dice = super::Dice::new(u128::from(seed).to_le_bytes());
            [(); N].map(|()| dice.noise() as u8)
        };
        seeds.into_iter().flat_map(chunk).collect()
    })
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn the_rings_follow_the_model(script in chunks::<STEP_BYTES>(300)) {
        super::run(&script);
    }

    #[test]
    fn no_cqe_can_lose_or_repeat_a_request(script in chunks::<STEP_BYTES>(60), cqes in chunks::<64>(60)) {
        super::run_then_garble(&script, &cqes);
    }
}

proptest! {
    #![proptest_config(seeded(10_000))]

    #[test]
    #[ignore = "long: run by make test-full"]
    fn full_the_rings_follow_the_model(script in chunks::<STEP_BYTES>(600)) {
        super::run(&script);
    }
}
