//! The exchange at `MASTER_ADDR`, which needs no device.

use std::io::{ErrorKind as IoKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use mlx5_testkit::net::taken_master_port;
use mlx5_transport::job::Bootstrap;
use mlx5_transport::{ErrorKind, Result};

use crate::support::{PATIENCE, assert_error};

const BRIEF: Duration = Duration::from_secs(2);

type Table = Vec<Vec<u8>>;

fn bootstrap(host: &str, port: u16, run: &str, rank: usize, size: usize) -> Bootstrap {
    let line = format!(
        "MASTER_ADDR={host} MASTER_PORT={port} TORCHELASTIC_RUN_ID={run} RANK={rank} WORLD_SIZE={size}"
    );
    let lookup = |name: &str| {
        line.split(' ')
            .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    };
    Bootstrap::from_variables(lookup).unwrap()
}

/// Each rank brings the job's name as many times as its number.
fn start(
    port: u16,
    run: &'static str,
    rank: usize,
    size: usize,
    timeout: Duration,
) -> JoinHandle<Result<Table>> {
    thread::spawn(move || {
        bootstrap("127.0.0.1", port, run, rank, size)
            .all_gather(run.repeat(rank).as_bytes(), timeout)
    })
}

fn assert_met(run: &str, ranks: Vec<JoinHandle<Result<Table>>>) {
    let expected: Table = (0..ranks.len()).map(|rank| run.repeat(rank).into()).collect();
    ranks.into_iter().for_each(|rank| assert_eq!(rank.join().unwrap().unwrap(), expected));
}

fn listen(port: u16) -> TcpListener {
    TcpListener::bind(("127.0.0.1", port)).unwrap()
}

/// Connects as soon as rank 0 listens there.
fn connect(port: u16) -> TcpStream {
    let attempt = |_| {
        TcpStream::connect(("127.0.0.1", port))
            .inspect_err(|_| thread::sleep(Duration::from_millis(10)))
            .ok()
    };
    (0..6000).find_map(attempt).expect("rank 0 listens")
}

#[test]
fn ranks_meet_again_and_again_and_leave_the_masters_port_alone() {
    let (master, port) = taken_master_port();
    thread::scope(|scope| {
        for rank in (0..5).rev() {
            scope.spawn(move || {
                let mut bootstrap = bootstrap("127.0.0.1", port, "a", rank, 5);
                for round in 0..3 {
                    let table =
                        bootstrap.all_gather(&[round + rank as u8; 4096], PATIENCE).unwrap();
                    assert!(table.into_iter().eq((0..5).map(|rank| vec![round + rank; 4096])));
                }
            });
        }
    });
    master.set_nonblocking(true).unwrap();
    assert_eq!(master.accept().unwrap_err().kind(), IoKind::WouldBlock);
}

#[test]
fn the_masters_address_can_be_a_name() {
    let (_master, port) = taken_master_port();
    // Where the name has an IPv6 address too, those ports are taken, so the ranks must try both.
    let _taken: Vec<_> = (1..=8).map(|next| TcpListener::bind(("::1", port + next))).collect();
    let start = |rank| {
        let mut bootstrap = bootstrap("localhost", port, "a", rank, 2);
        thread::spawn(move || bootstrap.all_gather("a".repeat(rank).as_bytes(), PATIENCE))
    };
    assert_met("a", vec![start(0), start(1)]);
}

#[test]
fn silent_and_talkative_neighbours_are_passed_by_and_told_nothing() {
    let (_master, port) = taken_master_port();
    let (silent, talkative) = (listen(port + 1), listen(port + 2));
    let guest = start(port, "a", 1, 2, PATIENCE);
    let (mut stream, _) = talkative.accept().unwrap();
    stream.write_all(b"220 a mail server is ready for you\r\n").unwrap();
    assert_met("a", vec![start(port, "a", 0, 2, PATIENCE), guest]);
    assert_eq!(silent.accept().unwrap().0.read(&mut [0; 64]).unwrap(), 0);
}

#[test]
fn jobs_on_the_same_and_the_next_port_keep_apart() {
    let (_master, port) = taken_master_port();
    let jobs = [(port, "a"), (port, "b"), (port + 1, "a")];
    let hosts = jobs.map(|(port, run)| start(port, run, 0, 3, PATIENCE));
    let guests = jobs.map(|(port, run)| [1, 2].map(|rank| start(port, run, rank, 3, PATIENCE)));
    for ((host, guests), (_, run)) in hosts.into_iter().zip(guests).zip(jobs) {
        assert_met(run, [host].into_iter().chain(guests).collect());
    }
}

#[test]
fn stray_connections_neither_join_nor_hold_up_the_job() {
    let (_master, port) = taken_master_port();
    let host = start(port, "a", 0, 2, PATIENCE);
    let mut strays: Vec<_> = (0..100).map(|_| connect(port + 1)).collect();
    let mut handshake = [0; 20];
    strays[99].read_exact(&mut handshake).unwrap();
    strays[99].write_all(&[&handshake[..], &[0xff; 10]].concat()).unwrap();
    strays[98].write_all(&[0; 5000]).unwrap();
    strays[97].write_all(&handshake).unwrap();
    assert_met("a", vec![host, start(port, "a", 1, 2, PATIENCE)]);
}

#[test]
fn rank_0_listens_on_the_masters_address_alone() {
    let (_master, port) = taken_master_port();
    let host = start(port, "a", 0, 2, PATIENCE);
    drop(connect(port + 1));
    TcpListener::bind(("127.0.0.2", port + 1)).expect("a wildcard listener would be in the way");
    assert_met("a", vec![host, start(port, "a", 1, 2, PATIENCE)]);
}

#[test]
fn every_rank_names_those_that_never_joined() {
    let (_master, port) = taken_master_port();
    // The guest runs out of time first, and rank 0 must tell it in time.
    let host = start(port, "a", 0, 5, PATIENCE);
    drop(connect(port + 1));
    for rank in [host, start(port, "a", 2, 5, BRIEF)] {
        let error =
            assert_error(rank.join().unwrap(), ErrorKind::Absent, "ranks 1, 3-4 of 5 never joined");
        assert_eq!(error.ranks(), [1, 3, 4]);
    }
}

#[test]
fn a_missing_rank_0_is_named_with_where_it_was_sought() {
    let (_master, port) = taken_master_port();
    let _silent = listen(port + 1);
    let outcome = start(port, "a", 1, 2, Duration::from_millis(200)).join().unwrap();
    let error =
        assert_error(outcome, ErrorKind::Absent, &format!("ports {} to {}", port + 1, port + 8));
    assert_eq!(error.ranks(), [0]);
}

#[test]
fn a_twin_and_a_rank_of_another_size_are_turned_away() {
    let (_master, port) = taken_master_port();
    let host = start(port, "a", 0, 3, PATIENCE);
    assert_error(
        start(port, "a", 1, 4, PATIENCE).join().unwrap(),
        ErrorKind::Exchange,
        "a job of 3 ranks",
    );
    let mut twins = vec![start(port, "a", 1, 3, PATIENCE), start(port, "a", 1, 3, PATIENCE)];
    let loser = loop {
        match twins.iter().position(JoinHandle::is_finished) {
            Some(loser) => break twins.remove(loser),
            None => thread::sleep(Duration::from_millis(5)),
        }
    };
    assert_error(loser.join().unwrap(), ErrorKind::Environment, "has joined as rank 1");
    assert_met("a", vec![host, twins.remove(0), start(port, "a", 2, 3, PATIENCE)]);
}

#[test]
fn rank_0_says_when_every_port_is_taken() {
    let (_master, port) = taken_master_port();
    let _taken: Vec<_> = (1..=8).map(|next| listen(port + next)).collect();
    assert_error(
        start(port, "a", 0, 2, PATIENCE).join().unwrap(),
        ErrorKind::Exchange,
        "choose another MASTER_PORT",
    );
}

#[test]
fn a_callers_all_gather_is_checked() {
    let gather = |table: Table| {
        Bootstrap::custom(1, 2, move |_| Ok(table.clone())).unwrap().all_gather(b"x", PATIENCE)
    };
    assert_eq!(gather(vec![vec![], b"x".into()]).unwrap().len(), 2);
    assert_error(gather(vec![b"x".into()]), ErrorKind::Exchange, "it must give 2");
    assert_error(gather(vec![b"x".into(), vec![]]), ErrorKind::Exchange, "own at index 1");
    let mut broken = Bootstrap::custom(0, 2, |_| Err("MPI is down".into())).unwrap();
    assert_error(broken.all_gather(b"", PATIENCE), ErrorKind::Exchange, "MPI is down");
    assert_error(broken.all_gather(&[0; 4097], PATIENCE), ErrorKind::InvalidInput, "limit of 4096");
    assert_error(
        Bootstrap::custom(2, 2, |_| unreachable!()),
        ErrorKind::InvalidInput,
        "no rank 2 of 2",
    );
}
