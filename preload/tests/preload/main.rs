//! The preloaded library, judged from outside against libmlx5 and by other people's programs.

mod corners;
mod differential;
mod loading;
mod programs;
mod rdma_core_suite;
mod setup;
mod threads;
