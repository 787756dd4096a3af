//! Joins the two lines of a message, and keeps the outcomes in the log's order meanwhile.

use std::collections::VecDeque;

use super::dump::{Damage, Outcome};
use super::failure::Failure;
use super::finding::{Entry, Finding};
use super::message::{Pair, Part};
use super::rows::Row;
use super::source::Source;

/// The most messages and rows between the two lines of a message.
const MAX_WAIT: u64 = 1024;
/// The most from a CQE's fields to its first row, and to its last.
const TO_FIRST_ROW: u64 = 16;
const TO_LAST_ROW: u64 = 64;

/// The first line of a message.
struct Start {
    line: u64,
    /// The number of messages and rows before it.
    position: u64,
    source: Source,
    pair: Pair,
    failure: Failure,
    has_rows: bool,
}

enum Slot {
    Waiting(Start),
    Done(Outcome),
}

#[derive(Default)]
pub(super) struct Report {
    position: u64,
    slots: VecDeque<Slot>,
}

/// Either line of a message is enough, if it is the one that has the cause.
fn explain(line: u64, failure: Failure) -> Outcome {
    let finding = failure.status().map(|_| Finding::new(line, Entry::Failure(failure)));
    finding.ok_or(Damage::Incomplete { line })
}

impl Report {
    /// Returns the next outcome, unless it is a message whose second line may yet come.
    pub(super) fn pop(&mut self, at_end: bool) -> Option<Outcome> {
        match self.slots.pop_front()? {
            Slot::Done(outcome) => Some(outcome),
            Slot::Waiting(start) if at_end || self.position - start.position > MAX_WAIT => {
                Some(explain(start.line, start.failure))
            }
            waiting => {
                self.slots.push_front(waiting);
                None
            }
        }
    }

    /// Counts a message or a row.
    pub(super) fn advance(&mut self) {
        self.position += 1;
    }

    pub(super) fn add(&mut self, outcome: Outcome) {
        self.slots.push_back(Slot::Done(outcome));
    }

    /// Adds a dump's outcome. An error CQE takes the place of the line that gave its fields.
    pub(super) fn add_dump(&mut self, mut outcome: Outcome) {
        if let Ok(Finding { line, entry: Entry::Failure(cqe) }) = &mut outcome {
            let is_near = |start: &Start| start.position + TO_LAST_ROW >= self.position;
            let own = self.starts(Pair::Cqe).filter(|(_, start)| is_near(start));
            let own = own.chain(self.starts(Pair::Ring));
            let own = own.filter(|(_, start)| start.failure.describes(cqe));
            let nearest =
                own.min_by_key(|(_, start)| (!start.has_rows, start.line.abs_diff(*line)));
            if let Some((at, start)) = nearest {
                *line = if start.pair == Pair::Cqe { start.line } else { *line };
                self.slots[at] = Slot::Done(outcome);
                return;
            }
        }
        self.add(outcome);
    }

    pub(super) fn add_fields(&mut self, line: u64, source: Source, part: Part, failure: Failure) {
        let own = |pair| self.starts(pair).find(|(_, start)| start.source == source);
        match part {
            Part::Whole => self.add(Ok(Finding::new(line, Entry::Failure(failure)))),
            Part::First(pair) => {
                // UCX's prefix names the thread, which has thus moved on.
                if let Some((at, start)) = own(Pair::Ucx) {
                    self.slots[at] = Slot::Done(explain(start.line, start.failure));
                }
                let position = self.position;
                let start = Start { line, position, source, pair, failure, has_rows: false };
                self.slots.push_back(Slot::Waiting(start));
            }
            Part::Last(pair) => {
                let closest =
                    || self.starts(pair).min_by_key(|(_, start)| start.source.distance(&source));
                match own(pair).or_else(closest) {
                    Some((at, start)) => {
                        self.slots[at] = Slot::Done(explain(start.line, failure.or(start.failure)));
                    }
                    None => self.add(explain(line, failure)),
                }
            }
        }
    }

    /// Returns the line of fields whose dump starts with `row`.
    pub(super) fn heading_of(&mut self, source: &Source, row: &Row) -> Option<u64> {
        let (at, _) = self.starts(Pair::Cqe).find(|(_, start)| {
            let is_near = start.position + TO_FIRST_ROW >= self.position;
            is_near && !start.has_rows && row.may_follow(source, &start.source)
        })?;
        let Slot::Waiting(start) = &mut self.slots[at] else { return None };
        start.has_rows = true;
        Some(start.line)
    }

    /// Returns the unfinished messages of one kind and their slots, the oldest first.
    fn starts(&self, pair: Pair) -> impl Iterator<Item = (usize, &Start)> {
        self.slots.iter().enumerate().filter_map(move |(at, slot)| match slot {
            Slot::Waiting(start) if start.pair == pair => Some((at, start)),
            _ => None,
        })
    }
}
