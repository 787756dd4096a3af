//! Has rustdoc compile the snippets of the manual.

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/guide/getting-started.md")]
struct FirstWrite;

#[doc = include_str!("../docs/guide/send-receive-poll.md")]
struct Guide;

#[doc = include_str!("../docs/guide/memory.md")]
struct Safety;

#[doc = include_str!("../docs/guide/testing-without-a-card.md")]
struct YourTests;

#[doc = include_str!("../docs/offloads/cross-channel.md")]
struct CrossChannel;

#[doc = include_str!("../docs/offloads/overview.md")]
struct Offloads;

#[doc = include_str!("../docs/offloads/tag-matching.md")]
struct TagMatching;

#[cfg(all(feature = "rdmacm", feature = "serde", feature = "tokio"))]
#[doc = include_str!("../docs/guide/connecting.md")]
struct Features;
