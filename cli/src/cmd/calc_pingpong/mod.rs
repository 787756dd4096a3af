//! `mlx5-direct calc-pingpong`: two ends pass a running result back and forth through a chain.
//!
//! Each end answers a result with a CALC of it and its own operands but the first. The client
//! starts with all of its operands.

mod arithmetic;
mod pipeline;

use std::time::Instant;

use anyhow::{Context, Result, bail};
use mlx5_direct::cross_channel::Operand;

use self::arithmetic::{Arithmetic, Operation, Type};
use self::pipeline::Pipeline;
use crate::common::flags::{self, BackendChoice, RouteFlags};
use crate::common::pingpong::{self, DEFAULT_MTU, DONE, PeerFlags};
use crate::common::socket::Socket;

/// Starts the handshake. The number is the protocol's version.
const TAG: &str = "calc-pingpong/1";

#[derive(Debug, clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Args {
    #[command(flatten)]
    peer: PeerFlags,
    #[command(flatten)]
    device: RouteFlags,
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
    let mut iface = args.device.open(BackendChoice::Auto, None, args.peer.socket.timeout())?;
    pingpong::check_size(&iface, args.size)?;
    let mtu = iface.set_mtu(args.peer.mtu, DEFAULT_MTU)?;
    let mut pipeline = Pipeline::new(args, &iface, arithmetic.calc, &operands)?;

    let queues = &mut pipeline.queues;
    let qp = queues.manager.qp(queues.qpn)?;
    let local = iface.address(&qp);
    say!("  path:           {}", iface.describe(&qp, &queues.recv_cq, args.peer.events))?;
    say!("  engine:         {}", queues.manager.engine())?;

    let mut socket = args.peer.connect("calc-pingpong", &local)?;
    agree(&mut socket, args, mtu.bytes(), &operands)?;
    socket.send(pingpong::encode(&local))?;
    pipeline.connect(&pingpong::receive_address(&mut socket, &iface)?)?;
    socket.send(DONE)?;
    socket.receive(DONE)?;

    let (is_client, start) = (args.peer.socket.is_client(), Instant::now());
    let (mut expected, mut last) = (operands[0], operands[0]);
    for round in 0..args.peer.iters {
        last = pipeline.next_result().with_context(|| args.peer.in_round(round))?;
        if args.verbose {
            say!("{}: {}", args.peer.in_round(round), arithmetic.show(last))?;
        }
        if args.verify {
            // Both ends have run a CALC since the last result, except before the server's first.
            let calcs = if is_client || round > 0 { 2 } else { 1 };
            expected = (0..calcs).fold(expected, |sum, _| arithmetic.expect(sum, &operands[1..]));
            if !arithmetic.matches(last, expected) {
                let [got, expected] = [last, expected].map(|result| arithmetic.show(result));
                bail!("{}: the result is {got}, not {expected}", args.peer.in_round(round));
            }
        }
    }
    pipeline.flush().with_context(|| args.peer.in_round(args.peer.iters - 1))?;
    args.peer.report(args.size, start.elapsed())?;
    say!("last result: {}", arithmetic.show(last))?;
    if args.verify {
        say!("{} results verified on the host", args.peer.iters)?;
    }
    Ok(())
}

/// Checks that the peer was given the same flags.
fn agree(socket: &mut Socket, args: &Args, mtu: u32, operands: &[Operand]) -> Result<()> {
    let flags = [
        ("-c", args.calc as u64),
        ("-t", args.op_type as u64),
        ("-s", args.size as u64),
        ("-m", mtu.into()),
        ("-n", args.peer.iters.into()),
        ("-o", operands.len() as u64),
    ];
    socket.agree(TAG, &flags)?;
    let values: Vec<_> = operands.iter().map(|operand| ("-o", operand.to_u64())).collect();
    socket.agree(TAG, &values)
}
