//! Transfers, atomics and local copies on a kernel RDMA stack.

use mlx5_direct::Backend;
use mlx5_transport::job::Copier;

use crate::support::{VARIANTS, domain};
use crate::{atomics, copier, transfers};

#[test]
#[ignore = "long: run by make test-full, in the Soft-RoCE VM"]
fn full_transfers_atomics_and_copies() {
    mlx5_testkit::softroce::test(|| {
        for variant in VARIANTS.into_iter().filter(|variant| variant.1 == Backend::Verbs) {
            transfers::transfers_match_a_plain_copy(variant, 12);
            atomics::nothing_is_lost_or_seen_twice(variant);
        }
        let pd = domain(Backend::Verbs);
        copier::copies_any_length(&pd, &mut Copier::new(&pd).unwrap(), &[0, 1, 4097, 600_000]);
    });
}
