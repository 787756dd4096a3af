//! Has rustdoc compile the snippets of the manual. The transport includes its own pages.

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/guide/getting-started.md")]
struct GettingStarted;

#[doc = include_str!("../docs/guide/concepts.md")]
struct Concepts;

#[cfg(all(feature = "rdmacm", feature = "serde"))]
#[doc = include_str!("../docs/guide/connecting.md")]
struct Connecting;

#[cfg(feature = "tokio")]
#[doc = include_str!("../docs/guide/send-receive-poll.md")]
struct SendReceivePoll;

#[doc = include_str!("../docs/guide/memory.md")]
struct Memory;

#[doc = include_str!("../docs/guide/errors.md")]
struct Errors;

#[doc = include_str!("../docs/guide/backends.md")]
struct Backends;

#[doc = include_str!("../docs/guide/testing-without-a-card.md")]
struct TestingWithoutACard;

#[doc = include_str!("../docs/offloads/overview.md")]
struct Offloads;

#[doc = include_str!("../docs/offloads/tag-matching.md")]
struct TagMatching;

#[doc = include_str!("../docs/offloads/cross-channel.md")]
struct CrossChannel;

#[doc = include_str!("../docs/reference/formats.md")]
struct Formats;
