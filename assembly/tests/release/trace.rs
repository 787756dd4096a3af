//! Runs the probe under qemu-user, which prints the registers before each instruction, and turns
//! that into what each post and each poll did to the device's memory.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{fmt, fs};

use crate::decode::{Effect, Orders, decode};
use crate::program::{Arch, Function, Program, hex, output};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    Wqes,
    SendRecord,
    RecvRecord,
    DoorbellPage,
    Cqes,
    CqRecord,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// With the address and the number of bytes.
    Load(Memory, u64, u64),
    Store(Memory, u64, u64),
    Barrier(Orders),
    /// Or a jump out of the case's function.
    Call,
    /// The one call that a post may make, now and then.
    StagedCommit,
    Locked,
}

/// One post or one poll of a round.
#[derive(Clone)]
pub(crate) struct Run {
    pub(crate) arch: Arch,
    pub(crate) case: String,
    pub(crate) is_post: bool,
    /// Whether a round has gone before, which has done what is done only at first.
    pub(crate) is_warm: bool,
    /// Whether it is warm, and a half that the benchmark measures.
    pub(crate) is_hot: bool,
    pub(crate) messages: usize,
    pub(crate) doorbells: usize,
    /// The doorbells that must be BlueFlame copies.
    pub(crate) copies: usize,
    /// Each with the address of its instruction.
    pub(crate) events: Vec<(u64, Event)>,
}

impl Run {
    /// Whether its QP stays on its thread.
    pub(crate) fn is_pinned(&self) -> bool {
        self.case.starts_with("pinned")
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (warmth, half) = (["first", "second"], ["poll", "post"]);
        let (warmth, half) = (warmth[usize::from(self.is_warm)], half[usize::from(self.is_post)]);
        write!(f, "the {warmth} {half} of {} on {}", self.case, self.arch.name())
    }
}

/// Builds `plain-verbs.c` under the names of both libraries.
fn build_libraries(arch: Arch, folder: &Path) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let bindings = fs::read_to_string(root.join("src/sys/library.rs")).unwrap();
    let names = bindings.split("\" fn ").skip(1).map(|rest| rest.split('(').next().unwrap());
    let script: String =
        names.map(|name| format!("EXTERN({name}) PROVIDE({name} = succeed);\n")).collect();
    fs::write(folder.join("rest.ld"), script).unwrap();
    // With no C library at link time it has no symbol versions, and so satisfies a request for any.
    output(
        (arch.tool("gcc").current_dir(folder))
            .args([
                "-std=gnu2x",
                "-O1",
                "-shared",
                "-fPIC",
                "-nostdlib",
                "-idirafter",
                "/usr/include",
            ])
            .args(["-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers"])
            .args(["-DROUND=1", "-DBATCH=1", "-o", "libibverbs.so.1"])
            .args(["assembly/plain-verbs.c", "benches/cost/c/rings.c"].map(|file| root.join(file)))
            .arg("rest.ld"),
    );
    std::os::unix::fs::symlink("libibverbs.so.1", folder.join("libmlx5.so.1")).unwrap();
}

/// What a case may call. A doorbell that is rung anywhere else is missed, which fails the count.
fn is_traced(function: &Function) -> bool {
    let modules = ["hw", "queue", "cq", "qp::QueuePair", "qp::control"];
    function.is_case()
        || function.name == "probe::mark"
        || modules.iter().any(|module| function.name.contains(&format!("mlx5_direct::{module}")))
}

/// qemu's name for a register, and the bits of it that `name` has.
fn register(name: &str) -> (String, u64) {
    match name.split_at(1) {
        ("x", number) => (format!("X{number:0>2}"), u64::MAX),
        ("w", number) => (format!("X{number:0>2}"), u32::MAX.into()),
        _ => (name.to_uppercase(), u64::MAX),
    }
}

/// The effects between each pair of marks.
fn follow(program: &Program, log: impl BufRead) -> Vec<Vec<(u64, Effect)>> {
    let (counter, last) = match program.arch {
        Arch::X86_64 => ("RIP", "RIP="),
        Arch::Aarch64 => ("PC", "PSTATE="),
    };
    let (mut runs, mut is_inside, mut dump) = (Vec::<Vec<_>>::new(), false, String::new());
    let mut is_committing = false;
    for line in log.lines().map(Result::unwrap) {
        if !line.trim_start().starts_with(['R', 'X', 'P']) {
            continue;
        }
        dump = dump + " " + &line.replace(" =", "=");
        if !line.starts_with(last) {
            continue;
        }
        let dump = std::mem::take(&mut dump);
        let values: HashMap<_, _> = dump.split(' ').filter_map(|it| it.split_once('=')).collect();
        let value = |name: &str| hex(values[name]).unwrap();
        let address = value(counter);
        let function = program.function_at(address).unwrap();
        if function.name == "probe::mark" {
            if address == function.addresses.start {
                is_inside = !is_inside;
                runs.extend(is_inside.then(Vec::new));
            }
        } else if is_inside {
            let registers = |name: &str| {
                let (name, mask) = register(name);
                value(&name) & mask
            };
            let effects = decode(program.arch, &program.instructions[&address], &registers);
            let entry = (address == function.addresses.start && !function.is_case())
                .then_some(Effect::Call);
            let run = runs.last_mut().unwrap();
            if function.is_case() {
                is_committing = false;
            } else if !is_committing && function.name.ends_with("::commit_staged") {
                is_committing = true;
                let site = run.pop_if(|(_, effect)| *effect == Effect::Call);
                run.push((site.map_or(address, |(site, _)| site), Effect::StagedCommit));
            }
            let effects = entry.into_iter().chain(effects);
            let effects = effects.filter(|&effect| !is_committing || effect != Effect::Call);
            run.extend(effects.map(|effect| (address, effect)));
        }
    }
    runs
}

fn event(effect: Effect, memory: &[(Memory, Range<u64>)]) -> Option<Event> {
    let find = |address: u64, bytes: u64| {
        let overlaps = |range: &Range<u64>| address < range.end && range.start < address + bytes;
        memory.iter().find(|(_, range)| !range.is_empty() && overlaps(range)).map(|&(kind, _)| kind)
    };
    Some(match effect {
        Effect::Load { address, bytes } => Event::Load(find(address, bytes)?, address, bytes),
        Effect::Store { address, bytes } => Event::Store(find(address, bytes)?, address, bytes),
        Effect::Barrier(orders) => Event::Barrier(orders),
        Effect::Call => Event::Call,
        Effect::StagedCommit => Event::StagedCommit,
        Effect::Locked => Event::Locked,
    })
}

/// Joins the probe's description of each run to its effects.
fn describe(arch: Arch, description: &str, effects: Vec<Vec<(u64, Effect)>>) -> Vec<Run> {
    let (mut runs, mut case, mut memory) = (Vec::new(), "", Vec::new());
    let mut effects = effects.into_iter();
    for line in description.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["case", name] => (case, memory) = (name, Vec::new()),
            ["memory", name, start, len] => {
                let kind = match name {
                    "wqes" => Memory::Wqes,
                    "send-record" => Memory::SendRecord,
                    "recv-record" => Memory::RecvRecord,
                    "doorbell-page" => Memory::DoorbellPage,
                    "cqes" => Memory::Cqes,
                    "cq-record" => Memory::CqRecord,
                    _ => panic!("the probe said {line:?}"),
                };
                let start: u64 = start.parse().unwrap();
                memory.push((kind, start..start + len.parse::<u64>().unwrap()));
            }
            ["run", half, heat, messages, doorbells, copies] => runs.push(Run {
                arch,
                case: case.into(),
                is_post: half == "post",
                is_warm: heat != "cold",
                is_hot: heat == "hot",
                messages: messages.parse().unwrap(),
                doorbells: doorbells.parse().unwrap(),
                copies: copies.parse().unwrap(),
                events: (effects.next().expect("each run has its marks").into_iter())
                    .filter_map(|(address, effect)| Some((address, event(effect, &memory)?)))
                    .collect(),
            }),
            _ => panic!("the probe said {line:?}"),
        }
    }
    assert!(effects.next().is_none() && !runs.is_empty());
    runs
}

pub(crate) fn trace(program: &Program) -> Vec<Run> {
    let (arch, folder) = (program.arch, tempfile::tempdir().unwrap());
    build_libraries(arch, folder.path());
    let ranges = program.functions.iter().filter(|function| is_traced(function));
    let ranges = ranges.map(|it| format!("{:#x}..{:#x}", it.addresses.start, it.addresses.end - 1));
    let description = folder.path().join("description");

    let mut command = Command::new(format!("qemu-{}", arch.name()));
    if arch.is_foreign() {
        command.arg("-L").arg(format!("/usr/{}-linux-gnu", arch.name()));
    }
    // qemu 8.1 renamed the first to the second.
    command.env("QEMU_SINGLESTEP", "1").env("QEMU_ONE_INSN_PER_TB", "1");
    command.args(["-d", "cpu,nochain", "-D", "/dev/stdout"]);
    command.args(["-dfilter", &ranges.collect::<Vec<_>>().join(",")]);
    command
        .args(["-E", &format!("LD_LIBRARY_PATH={}", folder.path().display())])
        .arg(&program.path);
    command.stdout(Stdio::piped()).stderr(fs::File::create(&description).unwrap());
    let mut qemu = command.spawn().expect("qemu-user is installed");

    let effects = follow(program, BufReader::new(qemu.stdout.take().unwrap()));
    let (status, description) = (qemu.wait().unwrap(), fs::read_to_string(description).unwrap());
    assert!(
        status.success(),
        "the probe failed: {status}: {:?}",
        description.rsplit("\nrun ").next()
    );
    describe(arch, &description, effects)
}
