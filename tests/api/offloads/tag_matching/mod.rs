//! Hardware tag matching.

mod failures;
mod matches;
mod rendezvous;

use mlx5_direct::tag_matching::TagEvent;
use mlx5_testkit::driver::tag_matching::*;
use mlx5_testkit::driver::*;
