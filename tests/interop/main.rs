//! The driver against upstream rdma-core.

mod oracle;
