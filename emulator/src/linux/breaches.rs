//! What follows a broken rule: the run stops, a warning is printed, or a test catches it.

use std::collections::HashSet;

use crate::config::{Config, report};
use crate::nic::rules::{Breach, Rule};

/// Bounds what a program that breaks rules without end makes the emulator keep and print.
const MOST_KEPT: usize = 1000;

#[derive(Default)]
pub(super) struct Breaches {
    /// Rule violations, while a test expects them.
    pub caught: Option<Vec<Breach>>,
    printed: HashSet<(Rule, String)>,
}

impl Breaches {
    /// Deals with a breach, and gives it back if it stops the run.
    pub(super) fn judge(&mut self, breach: Breach, config: &Config) -> Option<Breach> {
        let rule = breach.rule();
        match &mut self.caught {
            Some(caught) => caught.extend((caught.len() < MOST_KEPT).then_some(breach)),
            None if !config.strict => {
                if self.is_new(rule, breach.queue()) {
                    report(breach);
                }
            }
            None if rule.is_confirmed() || config.pedantic => return Some(breach),
            // UCX breaks this one on every card, so a warning would only be noise.
            None if rule == Rule::WqeReserved => {}
            None => {
                if self.is_new(rule, "") {
                    report(format!(
                        "warning: {breach}\n  No source shows that a card minds, so the program \
                         goes on and this is said once. --pedantic stops it here."
                    ));
                }
            }
        }
        None
    }

    fn is_new(&mut self, rule: Rule, queue: &str) -> bool {
        self.printed.len() < MOST_KEPT && self.printed.insert((rule, queue.to_owned()))
    }
}
