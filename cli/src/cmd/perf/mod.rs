//! `mlx5-direct perf`: perftest's eight tests, with its flags, its output and its socket protocol.

mod args;
mod figures;
mod handshake;
mod key;
mod measure;
mod plan;
mod queues;
mod report;
mod session;
mod watch;

use anyhow::{Context, Result};
use mlx5_direct::{Rc, Uc, Ud};

pub(crate) use self::args::Args;
use self::args::Connection;
use self::handshake::{Cycle, Peer};
use self::plan::Plan;
use self::queues::{Queues, Verbs};
use self::report::{Files, Run, Table};
use self::session::Session;
use crate::common::flags::BackendChoice;
use crate::common::peer::Meeting;

pub(crate) fn run(args: &Args) -> Result<()> {
    let plan = Plan::new(args)?;
    let (table, files) = (Table::new(&plan), Files::prepare(&args.output)?);
    let runs = match args.run.connection {
        Connection::Rc => play::<Rc>(&plan, &table),
        Connection::Uc => play::<Uc>(&plan, &table),
        Connection::Ud => play::<Ud>(&plan, &table),
    }?;
    table.comparison(&runs)?;
    files.write(&plan, table.unit, &runs)
}

/// Makes one connection, and a second through verbs if either end compares.
fn play<T: Verbs>(plan: &Plan, table: &Table) -> Result<Vec<Run>> {
    let Args { socket, run, path, .. } = plan.args;
    let mut backend = if run.compare { BackendChoice::Direct } else { path.backend };
    let (mut meeting, mut runs) = (None, Vec::new());
    loop {
        // All that can fail at this end does so before the peer is involved.
        let device = match backend.open(path.options()) {
            Err(error) if run.compare => Err(error).context("--compare cannot run")?,
            device => device?,
        };
        let mut queues = Queues::<T>::open(plan, &device, Cycle::USUAL)?;
        let meeting = match &mut meeting {
            Some(meeting) => meeting,
            None => meeting.insert(Meeting::arrange(socket, "perftest")?),
        };
        if let Some(address) = meeting.listens_on() {
            table.note(format_args!(" Listening on    : {address}"))?;
        }
        let compares = run.compare && runs.is_empty();
        let peer = Peer::greet(meeting.meet()?, plan, queues.settings.mtu, compares)?;
        if peer.cycle != Cycle::USUAL {
            drop(queues);
            queues = Queues::open(plan, &device, peer.cycle)?;
        }
        let continues = runs.is_empty() && (compares || peer.continues);

        let mut done = Run {
            device: device.info().name.clone(),
            backend: device.backend(),
            path: queues.path.clone(),
            peer: peer.program.clone(),
            settings: queues::Settings { mtu: peer.mtu, ..queues.settings },
            rows: Vec::new(),
        };
        table.banner(&done)?;
        done.rows = Session::connect(plan, table, queues, peer)?.run()?;
        runs.push(done);
        if !continues {
            return Ok(runs);
        }
        if matches!(path.backend, BackendChoice::Auto) {
            backend = BackendChoice::Verbs;
        }
    }
}
