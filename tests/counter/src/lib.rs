//! A QEMU plugin that counts the emulated board's instructions and traps.
//!
//! Given `out=FILE`, it appends a line each time a hart runs `MARK`. The line has the totals so
//! far: all instructions, the firmware's, the firmware's on that hart, returns from the firmware,
//! returns from a hypervisor, all instructions on that hart, and `wfi`s. A block that is left early,
//! by a fault, counts whole.
//!
//! Given `profile=FILE` as well, it also says where the instructions between two marks were.

mod profile;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::sync::OnceLock;

/// `slti x0, x0, 0x6b1`, one of the hints that are left for custom use.
const MARK: u32 = 0x6b10_2013;
const MRET: u32 = 0x3020_0073;
const WFI: u32 = 0x1050_0073;
const SRET: u32 = 0x1020_0073;
/// `csrrw` of `hstatus`, without its registers. KVM swaps that on its way in and on its way out.
const SWAP_HSTATUS: (u32, u32) = (0x6000_1073, 0xfff0_707f);
const FIRMWARE: Range<u64> = 0x8000_0000..0x8020_0000;
/// Linux's addresses are higher. KHV's hypervisor is the one program here that takes traps unpaged.
const UNPAGED: Range<u64> = 0..1 << 40;

#[derive(Clone, Copy)]
enum Count {
    Other,
    Firmware,
    Traps,
    HalfExits,
    Sleeps,
}

/// `qemu_plugin_u64`: one word of each hart's part of a scoreboard.
#[repr(C)]
#[derive(Clone, Copy)]
struct Entry {
    scoreboard: usize,
    offset: usize,
}

type Block = *mut c_void;
type Instruction = *mut c_void;
const ADD: c_int = 0;
const NO_REGISTERS: c_int = 0;

unsafe extern "C" {
    safe fn qemu_plugin_scoreboard_new(size: usize) -> usize;
    safe fn qemu_plugin_register_vcpu_tb_trans_cb(id: u64, call: extern "C" fn(u64, Block));
    fn qemu_plugin_u64_sum(entry: Entry) -> u64;
    fn qemu_plugin_u64_get(entry: Entry, hart: c_uint) -> u64;
    fn qemu_plugin_tb_n_insns(block: Block) -> usize;
    fn qemu_plugin_tb_vaddr(block: Block) -> u64;
    fn qemu_plugin_tb_get_insn(block: Block, index: usize) -> Instruction;
    fn qemu_plugin_insn_data(of: Instruction, into: *mut u32, size: usize) -> usize;
    fn qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(of: Block, op: c_int, to: Entry, by: u64);
    fn qemu_plugin_register_vcpu_tb_exec_cb(
        of: Block,
        call: extern "C" fn(c_uint, *mut c_void),
        flags: c_int,
        data: *mut c_void,
    );
    fn qemu_plugin_register_vcpu_insn_exec_cb(
        of: Instruction,
        call: extern "C" fn(c_uint, *mut c_void),
        flags: c_int,
        data: *mut c_void,
    );
}

static STATE: OnceLock<(usize, File)> = OnceLock::new();

fn entry(count: Count) -> Entry {
    Entry {
        scoreboard: STATE.wait().0,
        offset: 8 * count as usize,
    }
}

extern "C" fn mark(hart: c_uint, _: *mut c_void) {
    // SAFETY: the scoreboard is never freed, and has a word for each count and hart.
    let (sum, own) = unsafe {
        let counts = [
            Count::Other,
            Count::Firmware,
            Count::Traps,
            Count::HalfExits,
            Count::Sleeps,
        ];
        let own = [Count::Firmware, Count::Other].map(|it| qemu_plugin_u64_get(entry(it), hart));
        (counts.map(|count| qemu_plugin_u64_sum(entry(count))), own)
    };
    let [other, firmware, traps, half_exits, sleeps] = sum;
    let (all, exits) = (other + firmware, half_exits / 2);
    let (own_firmware, own) = (own[0], own[0] + own[1]);
    let line = format!("{all} {firmware} {own_firmware} {traps} {exits} {own} {sleeps}\n");
    // The reader counts the lines, and so notices a failure.
    let _ = (&STATE.wait().1).write_all(line.as_bytes());
    profile::mark(hart);
}

extern "C" fn entered(hart: c_uint, runs: *mut c_void) {
    // SAFETY: `translated` passed a reference that lives for ever.
    unsafe { &*runs.cast::<profile::Runs>() }.count(hart);
}

extern "C" fn translated(_: u64, block: Block) {
    // SAFETY: QEMU keeps the block and its instructions for the length of this call.
    unsafe {
        let add = |count, by| {
            qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(block, ADD, entry(count), by);
        };
        let (address, length) = (qemu_plugin_tb_vaddr(block), qemu_plugin_tb_n_insns(block));
        let in_firmware = FIRMWARE.contains(&address);
        add(
            if in_firmware {
                Count::Firmware
            } else {
                Count::Other
            },
            length as u64,
        );
        if let Some(runs) = profile::runs_of(address, length) {
            let runs = std::ptr::from_ref(runs).cast_mut().cast();
            qemu_plugin_register_vcpu_tb_exec_cb(block, entered, NO_REGISTERS, runs);
        }
        for instruction in (0..length).map(|index| qemu_plugin_tb_get_insn(block, index)) {
            let mut word = 0;
            qemu_plugin_insn_data(instruction, &mut word, 4);
            let (swap, mask) = SWAP_HSTATUS;
            match word {
                MARK => {
                    let nothing = std::ptr::null_mut();
                    qemu_plugin_register_vcpu_insn_exec_cb(
                        instruction,
                        mark,
                        NO_REGISTERS,
                        nothing,
                    );
                }
                MRET => add(Count::Traps, 1),
                WFI => add(Count::Sleeps, 1),
                SRET if UNPAGED.contains(&address) => add(Count::HalfExits, 2),
                _ if word & mask == swap && word >> 7 & 31 != 0 => add(Count::HalfExits, 1),
                _ => {}
            }
        }
    }
}

/// The first version of the interface with scoreboards and `qemu_plugin_insn_data` as used here.
#[unsafe(export_name = "qemu_plugin_version")]
pub static VERSION: c_int = 3;

/// Called once by QEMU.
///
/// # Safety
///
/// `arguments` must point to `count` C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qemu_plugin_install(
    id: u64,
    _: *const c_void,
    count: c_int,
    arguments: *const *const c_char,
) -> c_int {
    let open = |key: &str| {
        // SAFETY: the caller's promise.
        let mut all = (0..count as usize).map(|at| unsafe { CStr::from_ptr(*arguments.add(at)) });
        let path = all.find_map(|text| text.to_str().ok()?.strip_prefix(key))?;
        Some(File::options().append(true).open(path))
    };
    let (Some(Ok(file)), Ok(places)) = (open("out="), open("profile=").transpose()) else {
        eprintln!("khv-counter: give out=FILE and perhaps profile=FILE, with files that exist");
        return 1;
    };
    if let Some(file) = places {
        profile::enable(file);
    }
    // A cache line each, so that harts do not slow one another down.
    STATE.get_or_init(|| (qemu_plugin_scoreboard_new(64), file));
    qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
    0
}
