//! The operations and types by name, and the host's own calculation of each result.

use std::cmp::Ordering;

use anyhow::{Result, bail};
use clap::ValueEnum;
use mlx5_direct::cross_channel::{Calc, Operand};

use crate::common::flags;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Operation {
    Add,
    #[value(alias = "band")]
    And,
    #[value(alias = "bor")]
    Or,
    #[value(alias = "bxor")]
    Xor,
    Maxloc,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Type {
    Int64,
    Uint64,
    Float64,
}

/// A valid pair of operation and type.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arithmetic {
    operation: Operation,
    kind: Type,
    pub(super) calc: Calc,
}

impl Arithmetic {
    pub(super) fn new(operation: Operation, kind: Type) -> Result<Self> {
        let calc = match (operation, kind) {
            (Operation::Add, Type::Float64) => Calc::AddFloats,
            (Operation::Add, _) => Calc::AddIntegers,
            (Operation::And, _) => Calc::And,
            (Operation::Or, _) => Calc::Or,
            (Operation::Xor, _) => Calc::Xor,
            (Operation::Maxloc, Type::Uint64) => Calc::MaxLocation,
            (Operation::Maxloc, _) => {
                bail!("maxloc compares unsigned integers only: use -t uint64")
            }
        };
        Ok(Self { operation, kind, calc })
    }

    /// Parses `-o`. Each operand's location is its index in the list.
    pub(super) fn parse(self, list: &str) -> Result<Vec<Operand>> {
        let operand = |(text, location): (&str, u64)| match self.parse_one(text.trim()) {
            Ok(operand) => Ok(operand.at(location)),
            Err(fix) => bail!("operand {} of -o is {text:?}: {fix}", location + 1),
        };
        list.split(',').zip(0..).map(operand).collect()
    }

    fn parse_one(self, text: &str) -> Result<Operand, String> {
        match self.kind {
            Type::Uint64 => flags::number::<u64>(text).map(Operand::from),
            Type::Int64 => (text.parse().or_else(|_| flags::number::<i64>(text)))
                .map(Operand::from)
                .map_err(|_| format!("use a whole number from {} to {}", i64::MIN, i64::MAX)),
            Type::Float64 => (text.parse::<f64>().ok().filter(|value| value.is_finite()))
                .map(Operand::from)
                .ok_or_else(|| "use a finite number, such as 1.5 or -2e10".into()),
        }
    }

    /// Returns the CALC of `first` and `rest`, by code that neither engine shares.
    pub(super) fn expect(self, first: Operand, rest: &[Operand]) -> Operand {
        let first = if self.operation == Operation::Maxloc { first } else { first.at(0) };
        rest.iter().fold(first, |a, &b| match (self.operation, self.kind) {
            (Operation::Add, Type::Int64) => a.to_i64().wrapping_add(b.to_i64()).into(),
            (Operation::Add, Type::Uint64) => a.to_u64().wrapping_add(b.to_u64()).into(),
            (Operation::Add, Type::Float64) => (a.to_f64() + b.to_f64()).into(),
            (Operation::And, _) => (a.to_u64() & b.to_u64()).into(),
            (Operation::Or, _) => (a.to_u64() | b.to_u64()).into(),
            (Operation::Xor, _) => (a.to_u64() ^ b.to_u64()).into(),
            (Operation::Maxloc, _) => match a.to_u64().cmp(&b.to_u64()) {
                Ordering::Less => b,
                Ordering::Equal if b.location() < a.location() => b,
                _ => a,
            },
        })
    }

    pub(super) fn show(self, operand: Operand) -> String {
        match (self.operation, self.kind) {
            (Operation::Maxloc, _) => format!("{} at {}", operand.to_u64(), operand.location()),
            (_, Type::Int64) => operand.to_i64().to_string(),
            (_, Type::Uint64) => operand.to_u64().to_string(),
            (_, Type::Float64) => format!("{:?}", operand.to_f64()),
        }
    }

    /// Whether `got` is the result that was expected. Only `maxloc` promises a location.
    pub(super) fn matches(self, got: Operand, expected: Operand) -> bool {
        got.to_u64() == expected.to_u64()
            && (self.operation != Operation::Maxloc || got.location() == expected.location())
    }
}
