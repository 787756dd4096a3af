//! One way to do a case of the driver.

use std::ffi::c_void;

use super::site::Kit;

/// In the order of the tables' columns. Only the engines' cases have `raw`, and they lack `floor`.
pub(super) const PATHS: &[&str] = &["direct", "raw", "c", "post_send", "wr", "floor", "fallback"];
/// Those whose instructions are held to budgets.
pub(super) const BUDGETED: &[&str] = &["direct", "raw", "c"];

pub(super) trait Path {
    fn post(&mut self, kit: &mut Kit, first_id: u64);
    fn poll(&mut self, kit: &mut Kit) -> u64;
    /// Each `struct ibv_qp *`, in the order of their making.
    fn qps(&self) -> &[*mut c_void];
}
