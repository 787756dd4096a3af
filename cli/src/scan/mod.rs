//! Finds the dumps in a log.
//!
//! Ranks print between each other's rows, so each row goes to the open dump with the same prefix.
//! A prefix that is new may be another rank's, or hold a counter or a clock of an unknown kind.
//! The lines that follow tell which: a rank's prefix comes again.

mod advice;
mod dump;
mod finding;
mod forms;
mod lines;
mod source;

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read};

use mlx5_hwdefs::{CQE_BYTES, DS_BYTES};

pub(crate) use self::dump::Damage;
use self::dump::{Dump, Outcome};
use self::finding::{Entry, Finding};
use self::forms::{Form, Row, Subject, UcxQp};
use self::lines::Lines;
use self::source::Source;

/// The dumps that may be open at once, and the rows and headings that are read ahead.
const WINDOW: usize = 1024;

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
    coming: HashMap<Source, usize>,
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
            coming: HashMap::new(),
            open: Vec::new(),
            found: VecDeque::new(),
        }
    }

    fn read_line(&mut self) -> io::Result<()> {
        match self.lines.next()? {
            Some((line, text)) => forms::read(&text, |source, form| {
                *self.coming.entry(source.clone()).or_default() += 1;
                self.ahead.push_back(Item { line, source, form });
            }),
            None => self.at_end = true,
        }
        Ok(())
    }

    /// Gives none while it takes more lines to place the next.
    fn next_item(&mut self) -> Option<Item> {
        let next = self.ahead.front()?;
        let is_clear = self.at_end
            || self.ahead.len() >= WINDOW
            || !matches!(next.form, Form::Row(_))
            || self.open.is_empty()
            || self.open.iter().any(|dump| dump.source == next.source);
        let item = if is_clear { self.ahead.pop_front()? } else { return None };
        match self.coming.get_mut(&item.source) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.coming.remove(&item.source)),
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
            Form::UcxQp(qp) => self.take_ucx_qp(line, &source, qp),
        }
    }

    fn take_row(&mut self, line: u64, source: Source, row: &Row) {
        let is_own = |dump: &Dump| dump.source == source && dump.takes(row);
        let awaiting = self.open.iter().rposition(|dump| is_own(dump) && dump.awaits(row));
        let own = awaiting
            .or_else(|| self.regroup(&source, row))
            .or_else(|| self.open.iter().rposition(is_own));
        let at = match own.or_else(|| self.adopter(&source, row)) {
            Some(at) => at,
            None => match row.offset {
                None | Some(0) => {
                    self.start(Dump::new(source.clone(), line, Subject::Unknown, None))
                }
                Some(offset) => return self.take_stray(line, offset, row),
            },
        };
        self.open[at].source = source;
        if self.open[at].push(line, row, |outcome| self.found.push_back(outcome)) {
            self.open.remove(at);
        }
    }

    /// Under one prefix, the rows before an error CQE's last may have gone to several dumps.
    fn regroup(&mut self, source: &Source, row: &Row) -> Option<usize> {
        let is_ours = |dump: &Dump| dump.source == *source && dump.subject == Subject::ErrorCqe;
        let at = self.open.iter().position(is_ours).filter(|_| row.offset.is_none())?;
        let (oldest, others) = self.open[at..].split_first_mut()?;
        others.iter_mut().filter(|dump| is_ours(dump)).for_each(|dump| oldest.borrow_rows(dump));
        oldest.takes(row).then_some(at)
    }

    /// The dump that goes on under the prefix `source`: the likest whose own never comes again.
    fn adopter(&self, source: &Source, row: &Row) -> Option<usize> {
        let ours = self.ahead.iter().filter(|item| item.source == *source);
        let rows = 1 + ours.take_while(|item| matches!(item.form, Form::Row(_))).count();
        let stands_alone = row.offset.is_none() && rows % (CQE_BYTES / DS_BYTES) == 0;
        self.likest(source, |dump| {
            dump.takes(row)
                && !self.coming.contains_key(&dump.source)
                && (dump.is_empty() || !stands_alone)
        })
    }

    /// A row whose predecessor is missing matters if it is the end of an error CQE.
    fn take_stray(&mut self, line: u64, offset: usize, row: &Row) {
        if offset == CQE_BYTES - DS_BYTES && finding::ends_error_cqe(&row.bytes) {
            let is_known = self.open.iter().any(|dump| dump.subject != Subject::Other);
            self.found.extend((!is_known).then_some(Err(Damage::CutOff { line })));
        }
    }

    fn take_ucx_qp(&mut self, line: u64, source: &Source, qp: UcxQp) {
        let first = self.likest(source, |dump| matches!(dump.subject, Subject::Ucx(..)));
        self.found.push_back(match first.map(|at| self.open.remove(at)) {
            Some(Dump { line, subject: Subject::Ucx(syndrome, vendor_syndrome), .. }) => {
                Ok(Finding::new(line, Entry::ucx(syndrome, vendor_syndrome, qp)))
            }
            _ => Err(Damage::CutOff { line }),
        });
    }

    /// Of equals, the oldest.
    fn likest(&self, source: &Source, suits: impl Fn(&Dump) -> bool) -> Option<usize> {
        let candidates = self.open.iter().enumerate().filter(|(_, dump)| suits(dump));
        candidates.min_by_key(|(_, dump)| dump.source.distance(source)).map(|(at, _)| at)
    }

    fn start(&mut self, dump: Dump) -> usize {
        if self.open.len() == WINDOW {
            self.abandon(0);
        }
        self.open.push(dump);
        self.open.len() - 1
    }

    fn abandon(&mut self, at: usize) {
        self.found.extend(self.open.remove(at).abandon());
    }
}
