//! `mlx5-direct perf`: perftest's eight tests, with its flags, its output and its socket protocol.

// What to run, and the form of its results.
mod args;
mod cpu;
mod stats;

// The checked flags, and what the two ends tell each other of their QPs.
mod dest;
mod plan;

// The data path, and the control path.
mod handshake;
mod link;
mod queues;

// Connecting through the RDMA CM.
mod cm;

// What runs beside a measurement, and what is printed after it.
mod monitor;
mod report;

// The timed loops.
mod measure;

// One connection.
mod session;

use anyhow::{Context, Result};
use mlx5_direct::{Rc, Uc, Ud};

pub(crate) use self::args::Args;
use self::args::Connection;
use self::cm::Cm;
use self::dest::Dest;
use self::handshake::Peer;
use self::plan::{CycleBuffer, Plan};
use self::queues::{Post, Queues};
use self::report::{Files, Run, Table};
use self::session::Session;
use crate::common::flags::BackendChoice;
use crate::common::socket::Connector;

pub(crate) fn run(args: &Args) -> Result<()> {
    let (plan, files) = (Plan::new(args)?, Files::prepare(&args.output)?);
    let runs = match args.run.connection {
        Connection::Rc => run_on::<Rc>(&plan),
        Connection::Uc => run_on::<Uc>(&plan),
        Connection::Ud => run_on::<Ud>(&plan),
    }?;
    Table(&plan).comparison(&runs)?;
    files.write(&plan, &runs)?;
    runs.iter().try_for_each(|run| run.check_limits(&plan))
}

/// Makes one run, and a second through verbs if either end has `--compare`.
fn run_on<T: Post>(plan: &Plan) -> Result<Vec<Run>> {
    let Args { socket, run, path, .. } = plan.args;
    let mut backend = if run.compare { BackendChoice::Direct } else { path.backend };
    let (mut connector, mut runs) = (Connector::new(socket, "perftest"), Vec::new());
    let mut cm = Cm::new(plan.args);
    let announce = |address| Table(plan).note(format_args!(" Listening on    : {address}"));
    loop {
        // Whatever can fail at this end fails before the peer is involved, unless its address
        // decides the device.
        let (socket, chosen) =
            path.exchanges_by_cm().then(|| cm.meet(backend, announce)).transpose()?.unzip();
        let port = chosen.as_ref().unwrap_or(&path.port);
        let device = match port.open(backend) {
            Err(error) if run.compare => Err(error).context("--compare cannot run")?,
            device => device?,
        };
        let mut queues = Queues::<T>::new(plan, &device, port.ib_port, CycleBuffer::DEFAULT)?;
        let socket = socket.map_or_else(|| connector.connect(announce), Ok)?;
        let compares = run.compare && runs.is_empty();
        let (mut peer, agreed) = Peer::handshake(socket, plan, queues.settings.mtu, compares)?;
        if agreed.cycle != CycleBuffer::DEFAULT {
            drop(queues);
            queues = Queues::new(plan, &device, port.ib_port, agreed.cycle)?;
        }
        queues.settings.mtu = agreed.mtu;
        let mut connections = Vec::new();
        if path.rdma_cm {
            peer.exchange_dests(&Dest::NONE)?;
            connections = queues.connect_by_cm(|qp| cm.connect(qp))?;
            peer.exchange_dests(&Dest::NONE)?;
        }

        let settings = queues.settings.clone();
        let mut done = Run { settings, peer: agreed.program, rows: Vec::new() };
        Table(plan).banner(&done)?;
        if let Some(flag) = agreed.ooo_dp_flag {
            Table(plan).note(format_args!(
                " Warning: {} turns on OOO_DP if its card has it. Both ends must agree on that, \
                 and this one lacks it: give both {flag}.",
                done.peer
            ))?;
        }
        done.rows = Session::connect(queues, peer, connections)?.run()?;
        runs.push(done);
        if !agreed.compares || runs.len() == 2 {
            return Ok(runs);
        }
        if matches!(path.backend, BackendChoice::Auto) {
            backend = BackendChoice::Verbs;
        }
    }
}
