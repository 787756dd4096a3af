//! Finds the dumps in a log.
//!
//! Ranks print between each other's rows, so each row goes to the open dump with the same prefix.
//! A new prefix may be another rank's, or the same rank's with a counter or clock that has moved.
//! The scanner reads ahead to tell which, since only a rank's prefix is repeated.

mod advice;
mod lines;
mod source;

// What a dump means.
mod finding;

// What a line holds.
mod forms;

// A dump that is being collected.
mod dump;

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read};

use mlx5_hwdefs::{CQE_BYTES, DS_BYTES};

pub(crate) use self::dump::Damage;
use self::dump::{Dump, Outcome};
use self::finding::{Entry, Failure, Finding};
use self::forms::{Form, Row, Subject};
use self::lines::Lines;
use self::source::Source;

/// The limit on open dumps, and on the rows and headings that are read ahead.
const MAX_PENDING: usize = 1024;

struct Item {
    line: u64,
    source: Source,
    form: Form,
}

pub(crate) struct Scanner<R> {
    lines: Lines<R>,
    at_end: bool,
    ahead: VecDeque<Item>,
    /// How many items of each source are ahead.
    ahead_by_source: HashMap<Source, usize>,
    open: Vec<Dump>,
    found: VecDeque<Outcome>,
}

impl<R: Read> Iterator for Scanner<R> {
    type Item = io::Result<Outcome>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.found.is_empty() {
            if let Some(item) = self.next_item() {
                self.take(item);
            } else if !self.at_end {
                if let Err(error) = self.read_line() {
                    self.at_end = true;
                    return Some(Err(error));
                }
            } else if self.open.is_empty() {
                return None;
            } else {
                self.abandon(0);
            }
        }
        self.found.pop_front().map(Ok)
    }
}

impl<R: Read> Scanner<R> {
    pub(crate) fn new(input: R) -> Self {
        Self {
            lines: Lines::new(input),
            at_end: false,
            ahead: VecDeque::new(),
            ahead_by_source: HashMap::new(),
            open: Vec::new(),
            found: VecDeque::new(),
        }
    }

    fn read_line(&mut self) -> io::Result<()> {
        match self.lines.next()? {
            Some((line, text)) => forms::read(&text, |source, form| {
                *self.ahead_by_source.entry(source.clone()).or_default() += 1;
                self.ahead.push_back(Item { line, source, form });
            }),
            None => self.at_end = true,
        }
        Ok(())
    }

    /// Returns `None` if more lines are needed to tell which dump the next item belongs to.
    fn next_item(&mut self) -> Option<Item> {
        let next = self.ahead.front()?;
        let is_clear = self.at_end
            || self.ahead.len() >= MAX_PENDING
            || !matches!(next.form, Form::Row(_))
            || self.open.is_empty()
            || self.open.iter().any(|dump| dump.source == next.source);
        let item = if is_clear { self.ahead.pop_front()? } else { return None };
        match self.ahead_by_source.get_mut(&item.source) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.ahead_by_source.remove(&item.source)),
        }
        Some(item)
    }

    fn take(&mut self, Item { line, source, form }: Item) {
        match form {
            Form::Heading(subject, len) => {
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
            Form::Row(row) => self.take_row(line, source, &row),
            Form::UcxQp(failure) => self.take_ucx_qp(line, &source, failure),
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
                None | Some(0) => {
                    self.start(Dump::new(source.clone(), line, Subject::Unknown, None))
                }
                Some(offset) => return self.take_unmatched(line, offset, row),
            },
        };
        self.open[at].source = source;
        if self.open[at].push(line, row, |outcome| self.found.push_back(outcome)) {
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
        let rows = 1 + ours.take_while(|item| matches!(item.form, Form::Row(_))).count();
        let stands_alone = row.offset.is_none() && rows % (CQE_BYTES / DS_BYTES) == 0;
        self.closest(source, |dump| {
            dump.takes(row)
                && !self.ahead_by_source.contains_key(&dump.source)
                && (dump.is_empty() || !stands_alone)
        })
    }

    /// Reports a row that continues no dump, if it is the end of an error CQE.
    fn take_unmatched(&mut self, line: u64, offset: usize, row: &Row) {
        if offset == CQE_BYTES - DS_BYTES && finding::ends_error_cqe(&row.bytes) {
            let is_known = self.open.iter().any(|dump| dump.subject != Subject::Other);
            self.found.extend((!is_known).then_some(Err(Damage::CutOff { line })));
        }
    }

    fn take_ucx_qp(&mut self, line: u64, source: &Source, failure: Failure) {
        let first = self.closest(source, |dump| matches!(dump.subject, Subject::Ucx(..)));
        self.found.push_back(match first.map(|at| self.open.remove(at)) {
            Some(Dump { line, subject: Subject::Ucx(syndrome, vendor_syndrome), .. }) => {
                Ok(Finding::new(
                    line,
                    Entry::Failure(Failure { syndrome, vendor_syndrome, ..failure }),
                ))
            }
            _ => Err(Damage::CutOff { line }),
        });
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
        self.found.extend(self.open.remove(at).abandon());
    }
}
