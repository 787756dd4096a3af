//! The transport's guarantees under random operations and faults, under a flood, and with a peer of
//! the first release.

mod faults;
mod flood;
mod links;
mod messages;
mod released;

#[global_allocator]
static ALLOCATOR: mlx5_testkit::heap::Counting = mlx5_testkit::heap::Counting;
