//! What one rank sends and checks.
//!
//! In step `n` of a round, each rank sends to rank + `n`. So a rank has one sender and one
//! receiver at a time, and a slow pair stands out.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mlx5_transport::job::{Job, Layout, Segment, Stride};

use super::Args;
use super::report::Row;
use crate::common::pattern;

const MESSAGE: u64 = 0;
/// The bytes after each block of a put, which the put must leave alone.
const GAP: usize = 8;
const UNTOUCHED: u8 = 0xa5;

/// What one rank sends another in one round. Both ranks can generate it.
struct Payload {
    message: Vec<u8>,
    put: Vec<u8>,
    /// What the target's word holds at first, and after each of the three atomics.
    words: [u64; 4],
}

#[derive(Clone, Copy)]
struct Shape {
    bytes: usize,
    block: usize,
    blocks: usize,
}

impl Shape {
    fn new(bytes: usize) -> Self {
        let block = (bytes / 16).clamp(1, 65536);
        Self { bytes, block, blocks: bytes / block }
    }

    fn payload(self, seed: u64, round: u32, from: usize, to: usize) -> Payload {
        let mut next =
            pattern::words(seed ^ (u64::from(round) << 32 | (from as u64) << 16 | to as u64));
        let [message, put] =
            [self.bytes, self.block * self.blocks].map(|len| pattern::data(next(), len));
        Payload { message, put, words: [(); 4].map(|()| next()) }
    }

    /// Returns what the target segment holds after `put`.
    fn spread(self, put: &[u8]) -> Vec<u8> {
        put.chunks(self.block).flat_map(|block| [block, &[UNTOUCHED; GAP]].concat()).collect()
    }

    fn target_len(self) -> usize {
        (self.block + GAP) * self.blocks
    }
}

pub(super) struct Exchange<'a> {
    args: &'a Args,
    job: &'a mut Job,
    shape: Shape,
    layout: Layout,
    source: Segment,
    target: Segment,
    word: Segment,
    row: Row,
}

impl<'a> Exchange<'a> {
    pub(super) fn new(args: &'a Args, job: &'a mut Job) -> Result<Self> {
        let shape = Shape::new(args.bytes as usize);
        let layout = Layout::strided(
            shape.block,
            &[Stride::new(shape.blocks, shape.block, shape.block + GAP)],
        )?;
        let (source, target) = (job.allocate(layout.len())?, job.allocate(shape.target_len())?);
        let word = job.allocate(size_of::<u64>())?;
        Ok(Self { args, job, shape, layout, source, target, word, row: Row::default() })
    }

    pub(super) fn run(mut self) -> Result<Row> {
        let (rank, size) = (self.job.rank(), self.job.size());
        let peers = (0..size).filter(|&peer| peer != rank || size == 1);
        self.row.links = peers.filter_map(|peer| Some(self.job.link(peer)?.to_string())).collect();

        let mut times = vec![Duration::ZERO; size];
        for round in 0..self.args.rounds {
            for step in 0..size {
                let (from, to) = ((rank + size - step) % size, (rank + step) % size);
                times[to] += self.step(round, from, to)?;
            }
        }
        let bytes = (self.shape.bytes + self.layout.len()) as f64 * f64::from(self.args.rounds);
        self.row.rates = times.iter().map(|time| bytes / 1e6 / time.as_secs_f64()).collect();
        Ok(self.row)
    }

    /// Returns the time that the message and the put took.
    fn step(&mut self, round: u32, from: usize, to: usize) -> Result<Duration> {
        let (job, shape) = (&mut *self.job, self.shape);
        let rank = job.rank();
        let ours = shape.payload(self.args.seed, round, rank, to);
        let theirs = shape.payload(self.args.seed, round, from, rank);
        let (mut target, mut word) =
            (vec![UNTOUCHED; shape.target_len()], theirs.words[0].to_ne_bytes());
        job.write(self.source.at(0), &ours.put)?;
        job.write(self.target.at(0), &target)?;
        job.write(self.word.at(0), &word)?;
        let message = job.receive(from, MESSAGE, vec![0; shape.bytes])?;
        job.barrier()?;

        let start = Instant::now();
        let sent = job.send(to, MESSAGE, &ours.message)?;
        let put = job.put(to, self.source.at(0), self.target.at(0), &self.layout)?;
        job.finish(sent)?;
        job.wait(put)?;
        let time = start.elapsed();

        let [first, sum, compared, swapped] = ours.words;
        let fetched = [
            job.fetch_add(to, self.word.at(0), sum.wrapping_sub(first))?,
            job.compare_swap(to, self.word.at(0), sum, compared)?,
            job.swap(to, self.word.at(0), swapped)?,
        ];
        let message = job.finish(message)?;
        job.barrier()?;

        job.read(self.target.at(0), &mut target)?;
        job.read(self.word.at(0), &mut word)?;
        let received = check_received(shape, &theirs, &message, &target, u64::from_ne_bytes(word));
        let checks = [(from, rank, received), (rank, to, check_fetched(&ours, fetched))];
        self.row.wrong.extend(checks.into_iter().filter_map(|(from, to, checked)| {
            Some(format!("rank {from} to rank {to}, round {}: {:#}", round + 1, checked.err()?))
        }));
        self.row.wrong.truncate(Row::MAX_WRONG);
        Ok(time)
    }
}

fn check_received(
    shape: Shape,
    sent: &Payload,
    message: &[u8],
    target: &[u8],
    word: u64,
) -> Result<()> {
    pattern::compare(message, &sent.message).context("the tagged message")?;
    pattern::compare(target, &shape.spread(&sent.put)).context("the strided put")?;
    ensure!(word == sent.words[3], "the atomics left {word:#x}, not {:#x}", sent.words[3]);
    Ok(())
}

fn check_fetched(sent: &Payload, fetched: [u64; 3]) -> Result<()> {
    for ((name, found), expected) in
        ["fetch-add", "compare-swap", "swap"].iter().zip(fetched).zip(sent.words)
    {
        ensure!(found == expected, "the {name} fetched {found:#x}, not {expected:#x}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_is_caught_in_the_gaps_too() {
        let shape = Shape::new(50);
        let sent = shape.payload(0, 1, 2, 3);
        let words = sent.words.map(u64::to_ne_bytes).concat();
        let check = |all: &[u8]| {
            let (message, rest) = all.split_at(shape.bytes);
            let (target, words) = rest.split_at(shape.target_len());
            let word =
                |index: usize| u64::from_ne_bytes(words[8 * index..][..8].try_into().unwrap());
            check_received(shape, &sent, message, target, word(3))
                .and(check_fetched(&sent, [0, 1, 2].map(word)))
        };
        let mut all = [sent.message.clone(), shape.spread(&sent.put), words].concat();
        check(&all).unwrap();
        for at in 0..all.len() {
            all[at] ^= 1;
            assert!(check(&all).is_err(), "byte {at}");
            all[at] ^= 1;
        }
    }

    #[test]
    fn each_round_and_pair_has_bytes_of_its_own() {
        let message = |(round, from, to)| Shape::new(8).payload(0, round, from, to).message;
        let all: std::collections::HashSet<_> =
            [(0, 0, 1), (0, 1, 0), (1, 0, 1), (0, 0, 0)].map(message).into();
        assert_eq!(all.len(), 4);
    }
}
