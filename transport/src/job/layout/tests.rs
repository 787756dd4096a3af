use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

/// Each byte's offset in the source and the destination, taken in steps of the given size.
fn walk(layout: &Layout, blocks: usize, bytes: usize) -> Vec<(usize, usize)> {
    let (mut cursor, mut pairs) = (Cursor::default(), Vec::new());
    while let Some(run) = layout.take(&mut cursor, blocks, bytes) {
        assert!(run.count() <= blocks && (1..=bytes).contains(&run.len()));
        for (from, to) in run.offsets(End::Source).zip(run.offsets(End::Destination)) {
            pairs.extend((0..run.first.len).map(|byte| (from + byte, to + byte)));
        }
    }
    pairs
}

fn check(layout: &Layout, expected: &[(usize, usize)], blocks: usize, bytes: usize) {
    assert_eq!(walk(layout, blocks, bytes), expected);
    assert_eq!(layout.len(), expected.len());
    assert_eq!(
        layout.extent(End::Source),
        expected.iter().map(|pair| pair.0 + 1).max().unwrap_or(0)
    );
    assert_eq!(
        layout.extent(End::Destination),
        expected.iter().map(|pair| pair.1 + 1).max().unwrap_or(0)
    );
}

proptest! {
    #[test]
    fn strides_visit_what_nested_loops_do(
        block in 0..5_usize,
        dimensions in vec((prop_oneof![1 => 0..1_usize, 30 => 1..4_usize], 0..13_usize, 0..13_usize), 0..=8),
        blocks in 1..9_usize,
        bytes in 1..20_usize,
    ) {
        let mut expected: Vec<_> = (0..block).map(|byte| (byte, byte)).collect();
        for &(count, from, to) in &dimensions {
            let inner = &expected;
            expected = (0..count).flat_map(|n| inner.iter().map(move |at| (at.0 + n * from, at.1 + n * to))).collect();
        }
        let strides: Vec<_> = dimensions.iter().map(|&(count, from, to)| Stride::new(count, from, to)).collect();
        check(&Layout::strided(block, &strides).unwrap(), &expected, blocks, bytes);
    }

    #[test]
    fn a_vector_visits_its_pieces(pieces in vec((0..6_usize, 0..6_usize, 0..4_usize), 0..20), bytes in 1..9_usize) {
        let expected: Vec<_> =
            pieces.iter().flat_map(|&(from, to, len)| (0..len).map(move |n| (from + n, to + n))).collect();
        let layout = Layout::vector(pieces.iter().map(|&(from, to, len)| Piece::new(from, to, len)));
        check(&layout.unwrap(), &expected, 3, bytes);
    }

    #[test]
    fn huge_numbers_are_refused_or_measured_exactly(block in huge(), dimensions in vec((huge(), huge(), huge()), 0..4)) {
        let wide = |number: usize| number as u128;
        let len = dimensions.iter().fold(wide(block), |len, stride| len.saturating_mul(wide(stride.0)));
        let extent = |step: fn(&(usize, usize, usize)) -> usize| {
            dimensions.iter().fold(wide(block), |sum, stride| sum.saturating_add(wide(stride.0 - 1) * wide(step(stride))))
        };
        let expected = [len, extent(|stride| stride.1), extent(|stride| stride.2)];
        let strides: Vec<_> = dimensions.iter().map(|&(count, from, to)| Stride::new(count, from, to)).collect();
        match Layout::strided(block, &strides) {
            Ok(layout) => {
                let measured = [layout.len(), layout.extent(End::Source), layout.extent(End::Destination)];
                assert_eq!(measured.map(wide), expected);
            }
            Err(_) => assert!(expected.iter().any(|&number| number > wide(usize::MAX))),
        }
    }
}

fn huge() -> impl Strategy<Value = usize> {
    prop_oneof![1..4_usize, (0..64_u32).prop_map(|bits| 1 << bits), Just(usize::MAX)]
}

/// The start in the source, the block length and the number of blocks of each run.
fn runs(layout: Result<Layout>) -> Vec<(usize, usize, usize)> {
    let (layout, mut cursor) = (layout.unwrap(), Cursor::default());
    std::iter::from_fn(|| layout.take(&mut cursor, usize::MAX, usize::MAX))
        .map(|run| (run.first.from, run.first.len, run.count()))
        .collect()
}

#[test]
fn what_is_contiguous_at_both_ends_is_merged() {
    let dense = [Stride::new(4, 8, 8), Stride::new(1, 5, 7), Stride::new(3, 32, 32)];
    assert_eq!(runs(Layout::strided(8, &dense)), [(0, 96, 1)]);
    let rows = [Stride::new(4, 16, 8), Stride::new(3, 64, 32)];
    assert_eq!(runs(Layout::strided(8, &rows)), [(0, 8, 12)]);
    let pieces =
        [Piece::new(0, 10, 4), Piece::new(9, 9, 0), Piece::new(4, 14, 4), Piece::new(8, 0, 1)];
    assert_eq!(runs(Layout::vector(pieces)), [(0, 8, 1), (8, 1, 1)]);
}

#[test]
fn nine_dimensions_and_pieces_that_wrap_are_refused() {
    let error = Layout::strided(1, &[Stride::new(2, 3, 3); 9]).unwrap_err();
    assert!(error.to_string().contains("limit of 8"), "{error}");
    assert!(Layout::vector([Piece::new(0, usize::MAX, 1)]).is_err());
    assert!(Layout::vector([Piece::new(0, 0, usize::MAX); 2]).is_err());
}

#[test]
fn the_method_follows_the_remote_end() {
    let rows =
        |block, count| Layout::strided(block, &[Stride::new(count, 2 * block, block)]).unwrap();
    let [served, busy, emulated] = [(Some(8), true), (Some(8), false), (None, false)];
    for (layout, remote, (sges, has_progress_thread), expected) in [
        (Layout::contiguous(8), End::Destination, served, Method::Rdma),
        (Layout::contiguous(8), End::Destination, emulated, Method::Rdma),
        (rows(64, 1000), End::Destination, served, Method::Rdma),
        (rows(64, 1000), End::Source, served, Method::Pack),
        (rows(64, 1000), End::Source, busy, Method::Rdma),
        (rows(1024, 1000), End::Source, served, Method::Rdma),
        (rows(8, 4), End::Source, served, Method::Rdma),
        (rows(8, 4), End::Source, emulated, Method::Pack),
        (rows(8192, 4), End::Source, emulated, Method::Rdma),
        (rows(8, 4).with_method(Method::Pack), End::Source, busy, Method::Pack),
    ] {
        assert_eq!(layout.choose(remote, sges, has_progress_thread), expected, "{layout:?}");
    }
}
