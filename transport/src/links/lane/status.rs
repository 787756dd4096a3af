//! The registered words in which a DC peer's device sees whether its endpoint here is still open.
//!
//! A DC target acknowledges requests whether or not their endpoint has ended, and a reset packet can
//! be lost. So an acknowledgement alone proves nothing. A peer that needs proof WRITEs how far it has
//! sent into the second word, and then READs the first. An endpoint that ends changes the first word,
//! and then reads the second. One of the two always sees the other's store: either the peer learns of
//! the end, or the endpoint knows which messages it must still deliver.

use std::sync::atomic::{Ordering, fence};

use mlx5_direct::{Access, Memory, ProtectionDomain, Region, RemoteRegion, Shared};

use crate::error::Result;
use crate::links::error::LinkError;
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::status::{self, BYTES, SENT_OFFSET};

const PAGE: usize = 4096;

/// The words of all endpoints, by index. Pages are registered as the indexes grow.
#[derive(Default)]
pub(crate) struct StatusTable(Vec<Region<Shared>>);

fn place(endpoint: Endpoint) -> (usize, usize) {
    (endpoint.index() * BYTES / PAGE, endpoint.index() * BYTES % PAGE)
}

impl StatusTable {
    pub(crate) fn open(&mut self, endpoint: Endpoint, pd: &ProtectionDomain) -> Result<()> {
        let (page, offset) = place(endpoint);
        while self.0.len() <= page {
            let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
            self.0.push(pd.shared(Memory::zeroed(PAGE)?, access)?);
        }
        let _ = self.0[page].write(offset, &status::open(endpoint));
        Ok(())
    }

    pub(crate) fn remote(&self, endpoint: Endpoint) -> Option<RemoteRegion> {
        let (page, offset) = place(endpoint);
        Some(self.0.get(page)?.remote().at(offset as u64))
    }

    /// Marks an endpoint as ended. Returns the sequence number before which its peer may have
    /// been shown that all has arrived.
    pub(crate) fn end(&mut self, endpoint: Endpoint, cause: LinkError) -> Option<u32> {
        let ((page, offset), mut sent) = (place(endpoint), [0; 8]);
        let page = self.0.get_mut(page)?;
        page.write(offset, &status::ended(endpoint, cause)).ok()?;
        fence(Ordering::SeqCst);
        page.read(offset + SENT_OFFSET, &mut sent).ok()?;
        status::parse_sent(sent, endpoint)
    }
}
