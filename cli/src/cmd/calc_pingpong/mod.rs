//! `mlx5-direct calc-pingpong`: two ends pass a running result back and forth through a chain.
//!
//! Each end answers a result with a CALC of it and its own operands but the first. The client
//! starts with all of its operands.

mod arithmetic;
mod queues;
mod rally;

use std::time::Instant;

use anyhow::{Context, Result, bail};
use mlx5_direct::cross_channel::Operand;

use self::arithmetic::{Arithmetic, Operation, Type};
use self::queues::Queues;
use self::rally::Rally;
use crate::common::flags::{self, PortFlags};
use crate::common::peer::{self, PeerFlags, Record, Socket};

/// Opens the handshake. The number is the version of all that follows.
const TAG: &str = "calc-pingpong/1";

#[derive(Debug, clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Args {
    #[command(flatten)]
    peer: PeerFlags,
    #[command(flatten)]
    device: PortFlags,
    /// The bytes that go each way in a round, of which the result takes 16
    #[arg(short, long, value_name = "BYTES", value_parser = size, default_value_t = 4096)]
    size: usize,
    /// The rounds for which receives are kept posted, up to 1024
    #[arg(short, long, value_name = "N", value_parser = flags::count, default_value_t = 500)]
    rx_depth: u32,
    /// The operation
    #[arg(short, long, value_name = "OPERATION", value_enum, ignore_case = true)]
    calc: Operation,
    /// The operands' type
    #[arg(short = 't', long, value_name = "TYPE", value_enum, ignore_case = true)]
    op_type: Type,
    /// The operands, with commas between them
    #[arg(short, long, value_name = "LIST", allow_hyphen_values = true)]
    operands: String,
    /// Post chains ahead that wait on the CQ, instead of posting each once its message is polled
    #[arg(short, long)]
    wait_cq: bool,
    /// Print each result that arrives
    #[arg(short, long)]
    verbose: bool,
    /// Check each result against the host's own arithmetic
    #[arg(short = 'V', long)]
    verify: bool,
}

fn size(text: &str) -> Result<usize, String> {
    match flags::number::<u32>(text)? as usize {
        size if size < Operand::BYTES => {
            Err("use 16 or more, since a result takes 16 bytes".into())
        }
        size => Ok(size),
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let arithmetic = Arithmetic::new(args.calc, args.op_type)?;
    let operands = arithmetic.parse(&args.operands)?;
    let device = args.device.options().open()?;
    let port = peer::port(&device, args.device.ib_port, args.size)?;
    let route = args.peer.connected(args.device.route().port(port.number), &port)?;
    let mut queues = Queues::open(args, &device, route, operands.len())?;

    let qp = queues.manager.qp(queues.qpn)?;
    let (address, doorbell) = (qp.address(), qp.doorbell());
    let record = Record::new(&address, port.needs_grh);
    let path = peer::describe(&device, doorbell, &queues.arrivals, args.peer.events);
    say!("  path:           {path}")?;
    say!("  engine:         {}", queues.manager.engine())?;
    say!("  local address:  {record}")?;
    let mut rally = Rally::new(args, arithmetic.calc, &operands, queues)?;

    let mut socket = args.peer.meet("calc-pingpong")?;
    agree(&mut socket, args, address.mtu().bytes(), &operands)?;
    socket.send_record(record)?;
    rally.connect(&socket.receive_record()?.address(&port)?)?;
    socket.send_done()?;
    socket.receive_done()?;

    let (is_client, start) = (args.peer.socket.host.is_some(), Instant::now());
    let (mut expected, mut last) = (operands[0], operands[0]);
    for round in 0..args.peer.iters {
        last = rally.next_result().with_context(|| args.peer.in_round(round))?;
        if args.verbose {
            say!("{}: {}", args.peer.in_round(round), arithmetic.show(last))?;
        }
        if args.verify {
            // Both ends have had a turn since the last result, unless this is the very first.
            let turns = if is_client || round > 0 { 2 } else { 1 };
            expected = (0..turns).fold(expected, |sum, _| arithmetic.expect(sum, &operands[1..]));
            if !arithmetic.agree(last, expected) {
                let [got, expected] = [last, expected].map(|result| arithmetic.show(result));
                bail!("{}: the result is {got}, not {expected}", args.peer.in_round(round));
            }
        }
    }
    rally.finish().with_context(|| args.peer.in_round(args.peer.iters - 1))?;
    args.peer.report(args.size, start.elapsed())?;
    say!("last result: {}", arithmetic.show(last))?;
    if args.verify {
        say!("{} results verified on the host", args.peer.iters)?;
    }
    Ok(())
}

/// Makes sure that the peer was given the same task.
fn agree(socket: &mut Socket, args: &Args, mtu: u32, operands: &[Operand]) -> Result<()> {
    let terms = [
        ("-c", args.calc as u64),
        ("-t", args.op_type as u64),
        ("-s", args.size as u64),
        ("-m", mtu.into()),
        ("-n", args.peer.iters.into()),
        ("-o", operands.len() as u64),
    ];
    socket.agree(TAG, &terms)?;
    let values: Vec<_> = operands.iter().map(|operand| ("-o", operand.to_u64())).collect();
    socket.agree(TAG, &values)
}
