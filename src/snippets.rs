//! Has rustdoc compile the snippets of the manual.

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/first-write.md")]
struct FirstWrite;

#[doc = include_str!("../docs/guide.md")]
struct Guide;

#[doc = include_str!("../docs/safety.md")]
struct Safety;

#[doc = include_str!("../docs/your-tests.md")]
struct YourTests;

#[doc = include_str!("../docs/harsh.md")]
struct Harsh;

#[doc = include_str!("../docs/cross-channel.md")]
struct CrossChannel;

#[doc = include_str!("../docs/offloads.md")]
struct Offloads;

#[doc = include_str!("../docs/tag-matching.md")]
struct TagMatching;

#[cfg(all(feature = "rdmacm", feature = "serde", feature = "tokio"))]
#[doc = include_str!("../docs/features.md")]
struct Features;
