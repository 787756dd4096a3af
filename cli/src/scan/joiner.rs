//! Reads lines as messages and rows, and joins those that a mailer or an editor has wrapped.
//!
//! A line waits for the next only if it may be such a start, so a growing log is explained at once.

use std::collections::VecDeque;

use super::failure::Failure;
use super::forms::{self, Form, Match};
use super::message::Pair::Mlx5Ib;
use super::message::Part::{First, Last};
use super::message::{Item, Message};
use super::rows::{Rest, rows};
use super::source::Source;

/// More than the length of any form, from its first phrase to its last field.
const REACH: usize = 320;

struct Line {
    number: u64,
    text: String,
    /// That of a message which has been taken from the start of the line.
    source: Option<Source>,
}

impl Line {
    /// Returns the text without a mail's quoting.
    fn unquoted(&self) -> &str {
        self.text.trim_start_matches(['>', ' '])
    }

    fn stands_alone(&self) -> bool {
        let is_whole = |found: Option<Match>| found.is_some_and(|found| found.is_whole);
        let starts = forms::starts(&self.text);
        starts.iter().any(|(at, form)| is_whole(form.read(&self.text[*at..])))
            || rows(&self.text).is_some()
    }
}

/// The first line cannot be read until the next has come.
struct NeedsMore;

/// Whether the number that ends `found` may go on in the next line, as after a terminal's wrapping.
fn is_broken_in_a_number(
    form: &Form,
    text: &str,
    found: &Match,
    at_end: bool,
) -> Result<bool, NeedsMore> {
    let (read, rest) = text.split_at(found.len);
    let Message::Fields(_, fields) = found.message else { return Ok(false) };
    // mlx5's vendor syndrome is a byte, so most lines that end with one need not wait.
    let is_other =
        |other: Failure| other != fields && other.vendor_syndrome <= Some(u8::MAX.into());
    let with = |more: &str| {
        let joined = form.read(&format!("{read}{more}")).filter(|it| it.len > found.len);
        joined.filter(|it| matches!(it.message, Message::Fields(_, other) if is_other(other)))
    };
    if rest.is_empty() && !at_end && with("1").is_some() {
        return Err(NeedsMore);
    }
    // Other lines start with digits too, but do not end there or go on as this message does.
    let Some(next) = rest.strip_prefix('\n').and_then(|rest| rest.lines().next()) else {
        return Ok(false);
    };
    Ok(with(next).is_some_and(|joined| {
        joined.len == found.len + next.len() || joined.is_whole && !found.is_whole
    }))
}

#[derive(Default)]
pub(super) struct Joiner {
    lines: VecDeque<Line>,
}

impl Joiner {
    /// `text` is lower-case ASCII words.
    pub(super) fn push(&mut self, number: u64, text: String) {
        if !text.is_empty() {
            self.lines.push_back(Line { number, text, source: None });
        }
    }

    /// Passes to `found` all that further lines cannot change.
    pub(super) fn drain(&mut self, at_end: bool, mut found: impl FnMut(Item)) {
        while !self.lines.is_empty() && self.step(at_end, &mut found).is_ok() {}
    }

    fn step(&mut self, at_end: bool, found: &mut impl FnMut(Item)) -> Result<(), NeedsMore> {
        if let Some((at, Match { message, len, .. })) = self.find_message(at_end)? {
            let Line { number: line, text, source } = &self.lines[0];
            let source = source.clone().unwrap_or_else(|| match message {
                // Both lines name the device, and no rows follow them.
                Message::Fields(First(Mlx5Ib) | Last(Mlx5Ib), _) => Source::new(&text[..at]),
                _ => Source::of_message(&text[..at]),
            });
            found(Item { line: *line, source: source.clone(), message });
            self.consume(at + len, source);
            return Ok(());
        }
        let Line { number: line, text, source } = &self.lines[0];
        if let Some((at, rows)) = rows(text) {
            let source = source.clone().unwrap_or_else(|| Source::new(&text[..at]));
            let item =
                |row| Item { line: *line, source: source.clone(), message: Message::Row(row) };
            rows.into_iter().map(item).for_each(found);
        } else if let Some(rest) = Rest::of(text) {
            match self.lines.get(1).map(Line::unquoted) {
                None if !at_end => return Err(NeedsMore),
                Some(next) if rest.starts_with(next) => {
                    self.lines[0].text = format!("{text} {next}");
                    self.lines.remove(1);
                    return Ok(());
                }
                _ => {}
            }
        }
        self.lines.pop_front();
        Ok(())
    }

    /// Returns the first message that starts in the first line, and where it starts.
    fn find_message(&self, at_end: bool) -> Result<Option<(usize, Match)>, NeedsMore> {
        let starts = forms::starts(&self.lines[0].text);
        if starts.is_empty() {
            return Ok(None);
        }
        let mut text = self.lines[0].text.clone();
        self.lines.iter().skip(1).for_each(|line| text.extend(["\n", line.unquoted()]));
        let is_over =
            || at_end || self.lines.iter().skip(1).next_back().is_some_and(Line::stands_alone);
        for (at, form) in starts {
            let found = form.read(&text[at..]);
            let is_whole = found.as_ref().is_some_and(|found| found.is_whole);
            if !is_whole && text.len() - at < REACH && !is_over() {
                return Err(NeedsMore);
            } else if let Some(mut found) = found {
                if is_broken_in_a_number(form, &text[at..], &found, at_end)? {
                    found.message = Message::CutOff;
                }
                return Ok(Some((at, found)));
            }
        }
        Ok(None)
    }

    /// Drops the first `len` bytes of the joined lines. More from `source` may follow on the last.
    fn consume(&mut self, mut len: usize, source: Source) {
        while let Some(line) = self.lines.pop_front() {
            if let Some(rest) = line.text.get(len..) {
                self.lines.push_front(Line { text: rest.into(), source: Some(source), ..line });
                return;
            }
            len -= line.text.len() + 1;
            if let Some(next) = self.lines.front_mut() {
                next.text = next.unquoted().into();
            }
        }
    }
}
