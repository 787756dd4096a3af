//! The probe's file, as binutils read it.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    pub(crate) fn is_foreign(self) -> bool {
        self.name() != std::env::consts::ARCH
    }

    /// One of gcc and binutils.
    pub(crate) fn tool(self, name: &str) -> Command {
        match self.is_foreign() {
            true => Command::new(format!("{}-linux-gnu-{name}", self.name())),
            false => Command::new(name),
        }
    }
}

pub(crate) fn output(command: &mut Command) -> String {
    let fix = "`make test-assembly` and `make test-assembly-aarch64` install what these tests need";
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}: {fix}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
}

pub(crate) struct Function {
    pub(crate) name: String,
    pub(crate) addresses: Range<u64>,
}

impl Function {
    /// Whether it is the benchmark's side of a case, with the driver's hot path inlined.
    pub(crate) fn is_case(&self) -> bool {
        self.name.starts_with("mlx5_bench_loops::direct::") || self.name == "probe::post_pinned"
    }
}

pub(crate) struct Program {
    pub(crate) path: PathBuf,
    pub(crate) arch: Arch,
    /// In the order of their addresses.
    pub(crate) functions: Vec<Function>,
    /// By address, in Intel's syntax on x86-64.
    pub(crate) instructions: HashMap<u64, String>,
    /// The global offset table, through which x86-64 calls.
    table: HashMap<u64, u64>,
}

impl Program {
    pub(crate) fn read(path: PathBuf) -> Self {
        const EM_AARCH64: u8 = 183;
        let file = std::fs::read(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
        let arch = if file[18] == EM_AARCH64 { Arch::Aarch64 } else { Arch::X86_64 };
        let run = |tool, arguments: &[&str]| output(arch.tool(tool).args(arguments).arg(&path));

        let symbols = run("nm", &["--demangle", "--print-size", "--numeric-sort"]);
        let functions = symbols.lines().filter_map(|line| {
            let [start, len, "t" | "T", name] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            Some(Function { name: name.into(), addresses: hex(start)?..hex(start)? + hex(len)? })
        });

        let syntax = if arch == Arch::X86_64 { "-Mintel" } else { "-Maliases" };
        let listing = run("objdump", &["--disassemble", "--no-show-raw-insn", syntax]);
        let instructions = listing.lines().filter_map(|line| {
            let (address, text) = line.split_once(":\t")?;
            Some((hex(address)?, text.split_whitespace().collect::<Vec<_>>().join(" ")))
        });

        let mut table = HashMap::new();
        for line in run("objdump", &["--full-contents", "--section=.got"]).lines() {
            let mut words = line.split("  ").next().unwrap().split_whitespace().map_while(hex);
            let (Some(mut address), mut half) = (words.next(), || words.next()) else { continue };
            while let (Some(low), Some(high)) = (half(), half()) {
                table.insert(address, (low << 32 | high).swap_bytes());
                address += 8;
            }
        }
        let (functions, instructions) = (functions.collect(), instructions.collect());
        Self { path, arch, functions, instructions, table }
    }

    pub(crate) fn function_at(&self, address: u64) -> Option<&Function> {
        let after = self.functions.partition_point(|function| function.addresses.start <= address);
        self.functions[..after].last().filter(|function| function.addresses.contains(&address))
    }

    /// Where a call goes, if that is the same each time and is in this file.
    pub(crate) fn callee(&self, instruction: &str) -> Option<&Function> {
        let operand = instruction.strip_prefix("call ").or(instruction.strip_prefix("bl "))?;
        let first = |text: &str| hex(text.split(' ').next()?);
        self.function_at(match operand.split_once("# ") {
            Some((_, slot)) => *self.table.get(&first(slot)?)?,
            None => first(operand)?,
        })
    }

    /// The source line of an instruction, or of the call to the standard library that it is from.
    pub(crate) fn source(&self, address: u64) -> String {
        let mut command = self.arch.tool("addr2line");
        let lines = output(command.args(["-i", "-e"]).arg(&self.path).arg(format!("{address:#x}")));
        lines.lines().find(|line| !line.contains("/library/")).unwrap_or("??").into()
    }
}
