//! A QP's attachment to a multicast group.

use std::io;
use std::sync::Arc;

use super::Qp;
use super::handle::check;
use super::verbs::Gid;

/// Dropping it detaches the QP, which cannot be destroyed before that.
pub(crate) struct Attachment {
    qp: Arc<Qp>,
    gid: Gid,
    lid: u16,
}

impl Attachment {
    pub(crate) fn new(qp: &Arc<Qp>, gid: Gid, lid: u16) -> io::Result<Self> {
        let attach = qp.spec.pd.context.verbs.ibv_attach_mcast;
        // SAFETY: the QP is live, and the result keeps it so.
        check(unsafe { attach(qp.as_ptr(), &gid, lid) }).map(|()| Self { qp: qp.clone(), gid, lid })
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if !self.qp.is_inherited() {
            let detach = self.qp.spec.pd.context.verbs.ibv_detach_mcast;
            // SAFETY: the QP is live.
            unsafe { detach(self.qp.as_ptr(), &self.gid, self.lid) };
        }
    }
}
