//! The settings of a matcher.

use std::sync::atomic::{AtomicU64, Ordering};

use mlx5_hwdefs::Rendezvous;

use super::TagMatcher;
use super::matching::Matching;
use super::peers::Peers;
use super::srq::TagSrq;
use crate::device::{Feature, Route};
use crate::error::{Error, ErrorKind, Result, at_most};
use crate::memory::ProtectionDomain;

/// UCX and rdma-core's tests never give a tag-matching SRQ fewer entries.
const MIN_UNEXPECTED: usize = 33;

/// Settings for a [`TagMatcher`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TagMatcherBuilder {
    pd: ProtectionDomain,
    tags: Option<usize>,
    unexpected: usize,
    peers: usize,
    send_depth: usize,
    max_inline: usize,
    route: Route,
}

impl ProtectionDomain {
    /// Starts building a [tag matcher](crate::tag_matching), which is an SRQ of type `IBV_SRQT_TM`.
    #[doc(alias = "IBV_SRQT_TM")]
    pub fn tag_matcher(&self) -> TagMatcherBuilder {
        TagMatcherBuilder {
            pd: self.clone(),
            tags: None,
            unexpected: 128,
            peers: 1,
            send_depth: 64,
            max_inline: 92,
            route: Route::new(),
        }
    }
}

impl TagMatcherBuilder {
    /// Sets the number of tags that the matcher can hold. By default, as many as the device allows.
    pub fn tags(self, tags: usize) -> Self {
        Self { tags: Some(tags), ..self }
    }

    /// Sets the number of buffers that the matcher can hold for unexpected messages: at least 33.
    /// Default 128.
    pub fn unexpected(self, unexpected: usize) -> Self {
        Self { unexpected, ..self }
    }

    /// Sets the number of connections that the matcher can hold. Default 1.
    pub fn peers(self, peers: usize) -> Self {
        Self { peers, ..self }
    }

    /// Sets, for each peer, the number of messages that can be on their way, and of rendezvous that
    /// can wait to be read. Default 64.
    pub fn send_depth(self, send_depth: usize) -> Self {
        Self { send_depth, ..self }
    }

    /// Sets the most inline bytes in a message, with its header: at least 32. Default 92.
    pub fn max_inline(self, max_inline: usize) -> Self {
        Self { max_inline, ..self }
    }

    /// Sets the port, GID and quality of service.
    pub fn route(self, route: Route) -> Self {
        Self { route, ..self }
    }

    /// Creates the matcher, as `ibv_create_srq_ex` does with `IBV_SRQT_TM`. The matcher has no peer
    /// and no buffer yet.
    ///
    /// # Errors
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) on the verbs back end, if the device lacks
    ///   tag matching, or if its first port needs a GRH.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) or [`Limit`](crate::ErrorKind::Limit) if
    ///   a setting is too low or too high.
    /// - [`NotFound`](crate::ErrorKind::NotFound) or [`PortDown`](crate::ErrorKind::PortDown) if
    ///   the route names no usable port or GID.
    pub fn build(self) -> Result<TagMatcher> {
        let Self { pd, tags, unexpected, peers, send_depth, max_inline, route } = self;
        let (device, name) = (pd.device(), &pd.device().info().name);
        device.direct_for(Feature::TagMatching)?;
        let unsupported = || Feature::TagMatching.refusal(device, Feature::LACKING);
        let limits = device.tag_limits().ok_or_else(unsupported)?;
        let tags = at_most("tags", tags.unwrap_or(limits.max_tags), limits.max_tags, name)?;
        at_most("unexpected", unexpected, limits.max_unexpected, name)?;
        for (setting, value, least) in [
            ("tags", tags, 1),
            ("unexpected", unexpected, MIN_UNEXPECTED),
            ("peers", peers, 1),
            ("send_depth", send_depth, 1),
            ("max_inline", max_inline, size_of::<Rendezvous>()),
        ] {
            if value < least {
                return Err(Error::invalid(format!(
                    "{setting} is {value}: ask for at least {least}"
                )));
            }
        }
        let egress = route.resolve(device)?;
        let (route, max_message) = (egress.route(), egress.port.max_message.min(i32::MAX as u32));
        let cq = device
            .completion_queue(peers.saturating_mul(send_depth).saturating_mul(2))
            .map_err(|error| error.guess("a matcher needs 2 × peers × send_depth"))?;
        let sending = pd.rc(&cq).route(route).send_depth(send_depth).recv_depth(send_depth);
        let srq = TagSrq::new(&pd, route, tags as u16, unexpected as u16).map_err(|error| {
            // libmlx5 does not keep the errno of that failure.
            let is_refused = matches!(error.kind(), ErrorKind::Os | ErrorKind::Unsupported);
            if is_refused && device.port(1).is_ok_and(|port| port.needs_grh) {
                let why =
                    "port 1 needs a GRH, and libmlx5 connects the SRQ's command QP without one";
                return Feature::TagMatching.refusal(device, why);
            }
            error
        })?;

        // Each matcher numbers its peers and tags in a range of its own, so it can refuse the
        // handles of another matcher.
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        Ok(TagMatcher {
            peers: Peers::new(peers),
            srq,
            matching: Matching::new(tags as u16),
            cq,
            sends_first: false,
            serial: SERIALS.fetch_add(1 << 44, Ordering::Relaxed),
            sending: sending.max_inline(max_inline),
            max_message,
            pd,
        })
    }
}
