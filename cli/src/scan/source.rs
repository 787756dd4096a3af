//! The process that printed a line, as far as the line's prefix identifies it.

/// Only the end of a longer prefix is kept.
const MAX_PREFIX: usize = 256;

/// The words of a prefix, without its time stamps.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Source(String);

impl Source {
    /// `prefix` is ASCII.
    pub(super) fn new(prefix: &str) -> Self {
        let prefix = prefix[prefix.len().saturating_sub(MAX_PREFIX)..].replace("cqe_dump", "");
        let is_numeric = |byte: &u8| byte.is_ascii_digit() || b".,:".contains(byte);
        let pieces = prefix.as_bytes().chunk_by(|a, b| is_numeric(a) == is_numeric(b));
        let kept = pieces.flat_map(|piece| if is_time(piece) { b" " } else { piece });
        let kept: String = kept.map(|&byte| char::from(byte)).collect();
        let words = kept.split(|c: char| !c.is_ascii_alphanumeric());
        Self(words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" "))
    }

    /// Like [`new`](Self::new), but without the driver's name, which a dump's rows do not repeat.
    pub(super) fn of_message(prefix: &str) -> Self {
        let names = ["ib_mlx5_log.c", "mlx5: ", "mlx5_core ", "infiniband ", "mlx5_warn", "mlx5 "];
        let end = names.iter().filter_map(|name| prefix.rfind(name)).min();
        Self::new(&prefix[..end.unwrap_or(prefix.len())])
    }

    pub(super) fn ends_like(&self, other: &Self) -> bool {
        self.0.rsplit(' ').next() == other.0.rsplit(' ').next()
    }

    /// Weighs the words that differ. A long number counts little, since it is probably a time.
    pub(super) fn distance(&self, other: &Self) -> usize {
        let is_long_number =
            |word: &str| word.len() >= 6 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
        let weigh = |ours: &Self, theirs: &Self| -> usize {
            let mut theirs = theirs.0.split(' ');
            let unlike = ours.0.split(' ').filter(|word| theirs.next() != Some(word));
            unlike.map(|word| if is_long_number(word) { 1 } else { MAX_PREFIX }).sum()
        };
        weigh(self, other) + weigh(other, self)
    }
}

/// Whether `piece` holds `hh:mm:ss`, or is seconds with three decimals or more.
fn is_time(piece: &[u8]) -> bool {
    let is_clock = |text: &[u8]| {
        text.iter().enumerate().all(|(at, byte)| match at % 3 {
            2 => *byte == b':',
            _ => byte.is_ascii_digit(),
        })
    };
    let mut parts = piece.split(|byte| *byte == b'.');
    let has_decimals = parts.nth(1).is_some_and(|decimals| {
        decimals.iter().take_while(|byte| byte.is_ascii_digit()).count() >= 3
    });
    piece.windows(8).any(is_clock) || has_decimals && parts.next().is_none()
}
