//! What an instruction does, from its disassembly and the registers before it ran.

use crate::program::{Arch, hex};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Load {
        address: u64,
        bytes: u64,
    },
    Store {
        address: u64,
        bytes: u64,
    },
    /// The strongest that the device can see. x86-64 keeps the first two orders with no instruction.
    Barrier(Orders),
    Call,
    /// The call that commits a staged WQE, and all the calls beneath it.
    StagedCommit,
    /// A lock prefix, or any other atomic read-modify-write.
    Locked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Orders {
    /// Earlier stores to host memory, before later ones.
    pub(crate) stores: bool,
    /// Earlier loads, before later loads and stores.
    pub(crate) loads: bool,
    /// Write-combining stores too.
    pub(crate) flushes: bool,
}

/// The value of a register, by its name in a disassembly.
pub(crate) type Registers<'a> = &'a dyn Fn(&str) -> u64;

pub(crate) fn decode(arch: Arch, instruction: &str, registers: Registers) -> Vec<Effect> {
    let (mut effects, arguments) = match arch {
        Arch::X86_64 => (x86_64(instruction, registers), ["rdi", "rsi", "rdx"]),
        Arch::Aarch64 => (aarch64(instruction, registers), ["x0", "x1", "x2"]),
    };
    // The C library is not traced, and a staged WQE reaches the ring through it.
    if effects == [Effect::Call] && instruction.contains("<memcpy@") {
        let [to, from, bytes] = arguments.map(registers);
        effects
            .extend([Effect::Load { address: from, bytes }, Effect::Store { address: to, bytes }]);
    }
    effects
}

fn starts_with_any(text: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| text.starts_with(prefix))
}

fn x86_64(instruction: &str, registers: Registers) -> Vec<Effect> {
    let barrier = |loads| vec![Effect::Barrier(Orders { stores: true, loads, flushes: true })];
    let instruction = instruction.split(" #").next().unwrap();
    let (mnemonic, operands) = instruction.split_once(' ').unwrap_or((instruction, ""));
    match mnemonic {
        "sfence" => return barrier(false),
        "mfence" => return barrier(true),
        "call" | "syscall" => return vec![Effect::Call],
        "lock" => return [vec![Effect::Locked], x86_64(operands, registers)].concat(),
        "rep" | "cs" | "data16" | "addr32" | "notrack" => return x86_64(operands, registers),
        "lea" | "nop" => return vec![],
        _ => {}
    }
    let mut effects = Vec::new();
    for (nth, operand) in operands.split(',').enumerate() {
        let Some((size, address)) = operand.trim_end_matches(']').split_once('[') else { continue };
        let bytes = match size.split(' ').next().unwrap() {
            "BYTE" => 1,
            "WORD" => 2,
            "DWORD" => 4,
            "QWORD" => 8,
            "XMMWORD" => 16,
            "YMMWORD" => 32,
            "ZMMWORD" => 64,
            _ => panic!("{instruction}: unknown size"),
        };
        let term = |term: &str| match term.split_once('*') {
            Some((index, scale)) => registers(index).wrapping_mul(scale.parse().unwrap()),
            None if term.starts_with("-0x") => hex(&term[1..]).unwrap().wrapping_neg(),
            None if term.starts_with("0x") => hex(term).unwrap(),
            None => registers(term),
        };
        let address = address.replace('-', "+-").split('+').map(term).fold(0, u64::wrapping_add);
        let readers =
            ["cmp", "test", "bt", "push", "jmp", "mul", "imul", "div", "idiv", "prefetch"];
        let writers = ["mov", "vmov", "set", "stos", "pextr", "vpextr", "vextract"];
        let is_target = nth == 0 && !starts_with_any(mnemonic, &readers);
        if !is_target || !starts_with_any(mnemonic, &writers) {
            effects.push(Effect::Load { address, bytes });
        }
        if is_target {
            effects.push(Effect::Store { address, bytes });
        }
        if mnemonic == "xchg" {
            effects.push(Effect::Locked);
        }
    }
    effects
}

fn aarch64(instruction: &str, registers: Registers) -> Vec<Effect> {
    let (mnemonic, operands) = instruction.split_once(' ').unwrap_or((instruction, ""));
    if let "dmb" | "dsb" = mnemonic {
        // A device is outside of the inner shareable domain.
        let reaches = !starts_with_any(operands, &["ish", "nsh"]);
        let stores = reaches && !operands.ends_with("ld");
        let loads = reaches && !operands.ends_with("st");
        let flushes = mnemonic == "dsb" && matches!(operands, "st" | "sy");
        return vec![Effect::Barrier(Orders { stores, loads, flushes })];
    }
    if let "bl" | "blr" | "svc" = mnemonic {
        return vec![Effect::Call];
    }
    let atomics = ["ldx", "ldax", "stx", "stlx", "cas", "swp", "ldadd", "ldclr", "ldset", "ldeor"];
    let is_atomic = starts_with_any(mnemonic, &atomics);
    let memory = operands.split_once(", [").filter(|(_, rest)| rest.starts_with(['x', 's']));
    let Some((data, rest)) = memory else { return vec![] };

    let number = |text: &str| text.trim_start_matches('#').parse::<i64>().unwrap().cast_unsigned();
    // An offset after the bracket is added only afterwards.
    let parts: Vec<_> = rest.split(']').next().unwrap().split(", ").collect();
    let offset = match parts[1..] {
        [] => 0,
        [immediate] if immediate.starts_with('#') => number(immediate),
        [index] => registers(index),
        [index, extension] => {
            let (kind, shift) = extension.split_once(' ').unwrap_or((extension, "0"));
            let index = registers(index);
            (if kind == "sxtw" { index as i32 as u64 } else { index }) << number(shift)
        }
        _ => panic!("{instruction}: unknown addressing"),
    };
    let (address, bytes) = (registers(parts[0]).wrapping_add(offset), width(mnemonic, data));
    let (load, store) = (Effect::Load { address, bytes }, Effect::Store { address, bytes });
    match mnemonic {
        _ if is_atomic => vec![Effect::Locked, load, store],
        _ if mnemonic.starts_with("st") => vec![store],
        _ => vec![load],
    }
}

/// The bytes that an aarch64 load or store moves to or from the registers `data`.
fn width(mnemonic: &str, data: &str) -> u64 {
    let size = |letter| match letter {
        Some('b') => 1,
        Some('h') => 2,
        Some('w' | 's') => 4,
        Some('q') => 16,
        _ => 8,
    };
    if let Some((list, lane)) = data.trim_start_matches('{').split_once('}') {
        let numbers: Vec<u64> = (list.split(['-', ',']))
            .map(|name| name.trim()[1..].split('.').next().unwrap().parse().unwrap())
            .collect();
        let count = (numbers[numbers.len() - 1] + 32 - numbers[0]) % 32 + 1;
        let (shape, element) = (list.rsplit('.').next().unwrap(), size(list.chars().last()));
        let is_whole = lane.is_empty() && !mnemonic.ends_with('r');
        return count
            * element
            * if is_whole { shape[..shape.len() - 1].parse().unwrap() } else { 1 };
    }
    let count = data.split(", ").count() as u64;
    match mnemonic.chars().last() {
        suffix @ Some('b' | 'h' | 'w') => count * size(suffix),
        _ => count * size(data.chars().next()),
    }
}

#[test]
fn addresses_and_widths_follow_the_manuals() {
    let registers = |name: &str| match name {
        "rax" | "x0" => 0x1000,
        _ => 3,
    };
    let load = |address, bytes| Effect::Load { address, bytes };
    let store = |address, bytes| Effect::Store { address, bytes };
    let check = |arch, instruction, effects: &[Effect]| {
        assert_eq!(decode(arch, instruction, &registers), effects, "{instruction}");
    };
    check(Arch::X86_64, "movaps XMMWORD PTR [rax+rcx*8-0x10],xmm0", &[store(0x1008, 16)]);
    check(Arch::X86_64, "cmp BYTE PTR [rax+0x3f],0x0", &[load(0x103f, 1)]);
    check(Arch::X86_64, "lea rdx,[rax+0x8]", &[]);
    check(
        Arch::X86_64,
        "lock inc QWORD PTR [rax]",
        &[Effect::Locked, load(0x1000, 8), store(0x1000, 8)],
    );
    check(Arch::Aarch64, "stp q0, q1, [x0, #-32]!", &[store(0xfe0, 32)]);
    check(Arch::Aarch64, "ldr w1, [x0], #4", &[load(0x1000, 4)]);
    check(Arch::Aarch64, "ldrh w1, [x0, w2, uxtw #1]", &[load(0x1006, 2)]);
    check(Arch::Aarch64, "st1 {v0.16b-v3.16b}, [x0]", &[store(0x1000, 64)]);
    check(Arch::Aarch64, "ld1 {v2.s}[1], [x0]", &[load(0x1000, 4)]);
    check(Arch::Aarch64, "mov v0.d[1], x0", &[]);
    check(Arch::Aarch64, "bl 400 <memcpy@plt>", &[Effect::Call, load(3, 3), store(0x1000, 3)]);
    let nothing = Orders { stores: false, loads: false, flushes: false };
    check(Arch::Aarch64, "dmb ish", &[Effect::Barrier(nothing)]);
}
