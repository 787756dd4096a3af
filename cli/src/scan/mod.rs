//! Finds the dumps and the error messages in a log.
//!
//! Ranks print between each other's rows, so each row goes to the open dump with the same prefix.
//! A new prefix may be another rank's, or the same rank's with a counter or clock that has moved.
//! The scanner reads ahead to tell which, since only a rank's prefix is repeated.

mod advice;
mod lines;
mod source;
mod status;

// What a dump or a message means.
mod failure;
mod finding;

// What a line holds.
mod rows;

mod message;

mod forms;

mod joiner;

// A dump, and the messages, that are being collected.
mod dump;

mod report;

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read};

use mlx5_hwdefs::{CQE_BYTES, DS_BYTES};

pub(crate) use self::dump::Damage;
use self::dump::{Dump, Outcome};
use self::joiner::Joiner;
use self::lines::Lines;
use self::message::{Item, Message, Subject};
use self::report::Report;
use self::rows::Row;
use self::source::Source;

/// The limit on open dumps, and on the rows and headings that are read ahead.
const MAX_PENDING: usize = 1024;

pub(crate) struct Scanner<R> {
    lines: Lines<R>,
    joiner: Joiner,
    at_end: bool,
    ahead: VecDeque<Item>,
    /// How many items of each source are ahead.
    ahead_by_source: HashMap<Source, usize>,
    open: Vec<Dump>,
    report: Report,
}

impl<R: Read> Iterator for Scanner<R> {
    type Item = io::Result<Outcome>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(outcome) = self.report.pop(false) {
                return Some(Ok(outcome));
            } else if let Some(item) = self.next_item() {
                self.take(item);
            } else if !self.at_end {
                if let Err(error) = self.read_line() {
                    self.at_end = true;
                    return Some(Err(error));
                }
            } else if !self.open.is_empty() {
                self.abandon(0);
            } else {
                return self.report.pop(true).map(Ok);
            }
        }
    }
}

impl<R: Read> Scanner<R> {
    pub(crate) fn new(input: R) -> Self {
        Self {
            lines: Lines::new(input),
            joiner: Joiner::default(),
            at_end: false,
            ahead: VecDeque::new(),
            ahead_by_source: HashMap::new(),
            open: Vec::new(),
            report: Report::default(),
        }
    }

    fn read_line(&mut self) -> io::Result<()> {
        match self.lines.next()? {
            Some((line, text)) => self.joiner.push(line, text),
            None => self.at_end = true,
        }
        self.joiner.drain(self.at_end, |item| {
            *self.ahead_by_source.entry(item.source.clone()).or_default() += 1;
            self.ahead.push_back(item);
        });
        Ok(())
    }

    /// Returns `None` if more lines are needed to tell which dump the next item belongs to.
    fn next_item(&mut self) -> Option<Item> {
        let next = self.ahead.front()?;
        let is_clear = self.at_end
            || self.ahead.len() >= MAX_PENDING
            || !matches!(&next.message, Message::Row(row) if self.may_continue(&next.source, row))
            || self.open.iter().any(|dump| dump.source == next.source);
        let item = if is_clear { self.ahead.pop_front()? } else { return None };
        match self.ahead_by_source.get_mut(&item.source) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.ahead_by_source.remove(&item.source)),
        }
        Some(item)
    }

    fn may_continue(&self, source: &Source, row: &Row) -> bool {
        self.open.iter().any(|dump| row.may_follow(source, &dump.source))
    }

    fn take(&mut self, Item { line, source, message }: Item) {
        self.report.advance();
        match message {
            Message::Heading(subject, len) => {
                // Ranks with no prefix print their headings between each other's rows.
                let is_over = |dump: &Dump| {
                    dump.subject != subject || !dump.is_empty() && subject != Subject::ErrorCqe
                };
                while let Some(at) =
                    self.open.iter().position(|dump| dump.source == source && is_over(dump))
                {
                    self.abandon(at);
                }
                self.start(Dump::new(source, line, subject, len));
            }
            Message::Row(row) => self.take_row(line, source, &row),
            Message::Fields(part, failure) => self.report.add_fields(line, source, part, failure),
            Message::CutOff => self.report.add(Err(Damage::Incomplete { line })),
        }
    }

    fn take_row(&mut self, line: u64, source: Source, row: &Row) {
        let is_own = |dump: &Dump| dump.source == source && dump.takes(row);
        let awaiting = self.open.iter().rposition(|dump| is_own(dump) && dump.awaits(row));
        let own = awaiting
            .or_else(|| self.regroup(&source, row))
            .or_else(|| self.open.iter().rposition(is_own));
        let at = match own.or_else(|| self.continued_dump(&source, row)) {
            Some(at) => at,
            None => match row.offset {
                None | Some(0) => match self.report.heading_of(&source, row) {
                    Some(line) => {
                        self.start(Dump::new(source.clone(), line, Subject::ErrorCqe, None))
                    }
                    None if row.has_title => return,
                    None => self.start(Dump::new(source.clone(), line, Subject::Unknown, None)),
                },
                Some(offset) => return self.take_unmatched(line, offset, row),
            },
        };
        self.open[at].source = source;
        if self.open[at].push(line, row, |outcome| self.report.add_dump(outcome)) {
            self.open.remove(at);
        }
    }

    /// Collects an error CQE's first rows in the oldest open dump. Where ranks share a prefix,
    /// those rows may have gone to several dumps.
    fn regroup(&mut self, source: &Source, row: &Row) -> Option<usize> {
        let is_ours = |dump: &Dump| dump.source == *source && dump.subject == Subject::ErrorCqe;
        let at = self.open.iter().position(is_ours).filter(|_| row.offset.is_none())?;
        let (oldest, others) = self.open[at..].split_first_mut()?;
        others.iter_mut().filter(|dump| is_ours(dump)).for_each(|dump| oldest.take_rows_from(dump));
        oldest.takes(row).then_some(at)
    }

    /// Finds the dump that continues under the new prefix `source`: the one with the closest
    /// prefix, among those whose prefix is not repeated.
    fn continued_dump(&self, source: &Source, row: &Row) -> Option<usize> {
        let ours = self.ahead.iter().filter(|item| item.source == *source);
        let rows = 1 + ours.take_while(|item| matches!(item.message, Message::Row(_))).count();
        let stands_alone = row.offset.is_none() && rows % (CQE_BYTES / DS_BYTES) == 0;
        self.closest(source, |dump| {
            dump.takes(row)
                && row.may_follow(source, &dump.source)
                && !self.ahead_by_source.contains_key(&dump.source)
                && (dump.is_empty() || !stands_alone)
        })
    }

    /// Reports a row that continues no dump, if it is the end of an error CQE.
    fn take_unmatched(&mut self, line: u64, offset: usize, row: &Row) {
        let is_last = offset == CQE_BYTES - DS_BYTES && finding::ends_bare_error_cqe(&row.bytes);
        if is_last && !row.has_title && self.open.iter().all(|dump| dump.subject == Subject::Other)
        {
            self.report.add(Err(Damage::CutOff { line }));
        }
    }

    /// Finds the suitable dump whose prefix is closest to `source`. The oldest wins a tie.
    fn closest(&self, source: &Source, suits: impl Fn(&Dump) -> bool) -> Option<usize> {
        let candidates = self.open.iter().enumerate().filter(|(_, dump)| suits(dump));
        candidates.min_by_key(|(_, dump)| dump.source.distance(source)).map(|(at, _)| at)
    }

    fn start(&mut self, dump: Dump) -> usize {
        if self.open.len() == MAX_PENDING {
            self.abandon(0);
        }
        self.open.push(dump);
        self.open.len() - 1
    }

    fn abandon(&mut self, at: usize) {
        self.open.remove(at).abandon().into_iter().for_each(|outcome| self.report.add(outcome));
    }
}
