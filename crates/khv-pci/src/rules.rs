//! What becomes of each bit of the configuration space. Offsets are from the PCI Express base
//! specification, chapter 7.

use crate::{Function, SIZE};

pub const COMMAND: u8 = 0x04;
pub const BARS: std::ops::Range<u8> = 0x10..0x28;
const HAS_CAPABILITIES: u32 = 1 << 20;
const CAPABILITIES: u8 = 0x34;
const HEADER_END: u8 = 0x40;

const POWER_MANAGEMENT: u8 = 0x01;
const MSI: u8 = 0x05;
const EXPRESS: u8 = 0x10;
const MSI_X: u8 = 0x11;
const ADVANCED_FEATURES: u8 = 0x13;

/// The bits of one 32-bit register. Any that is in none of these is read-only.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rule {
    /// Writes reach the function.
    pub passed: u32,
    /// Writes only change what the guest reads.
    pub kept: u32,
    /// Writing a one resets the function.
    pub resets: u32,
    /// These read as zero.
    pub hidden: u32,
    /// These read as one.
    pub claimed: u32,
    /// These of `passed` turn messages on.
    pub enables: u32,
}

/// A rule for each register of a function whose memory BARs have these sizes.
pub fn of(function: &impl Function, sizes: [u64; 6]) -> [Rule; SIZE / 4] {
    let mut rules = [Rule::default(); SIZE / 4];
    // Bus mastering and INTx are the guest's. Memory decoding stays on.
    (rules[1].passed, rules[1].kept) = (0x404, 0x143);
    // The cache line's size and the latency timer; other functions, and the self-test.
    (rules[3].kept, rules[3].hidden) = (0xffff, 0xff80_0000);
    let mut upper_half = None;
    for (offset, size) in BARS.step_by(4).zip(sizes) {
        let rule = &mut rules[usize::from(offset / 4)];
        match upper_half.take() {
            Some(bits) => rule.kept = bits,
            // It is not used, or is in I/O space.
            None if size == 0 => rule.hidden = u32::MAX,
            None => {
                rule.kept = size.wrapping_neg() as u32 & !0xf;
                let is_wide = function.read(offset) & 6 == 4;
                upper_half = is_wide.then_some((size.wrapping_neg() >> 32) as u32);
            }
        }
    }
    // The expansion ROM, and the note of the interrupt's line.
    (rules[12].hidden, rules[15].kept) = (u32::MAX, 0xff);

    if function.read(COMMAND) & HAS_CAPABILITIES != 0 {
        let next = |at: &u8| Some((function.read(*at) >> 8) as u8 & !3);
        let list = std::iter::successors(Some(function.read(CAPABILITIES) as u8 & !3), next);
        // A list that is longer than this has a loop.
        for at in list.take_while(|&at| at >= HEADER_END).take(SIZE / 4) {
            let own = capability(function, at);
            let places = rules[usize::from(at / 4)..].iter_mut();
            places.zip(own).for_each(|(place, rule)| *place = rule);
        }
    }
    rules
}

/// The rules for the first registers of the capability at `at`.
fn capability(function: &impl Function, at: u8) -> Vec<Rule> {
    let (first, none) = (function.read(at), Rule::default());
    let passed = |passed| Rule { passed, ..none };
    let kept = |kept| Rule { kept, ..none };
    match first as u8 {
        // Waking up would wipe the BARs, so it only seems to sleep, and says that it forgets nothing.
        POWER_MANAGEMENT => vec![
            none,
            Rule {
                claimed: 8,
                ..kept(0x103)
            },
        ],
        // A message is DMA, so the fence confines it wherever the guest aims it.
        MSI => {
            let (is_wide, has_masks) = (first & 1 << 23 != 0, first & 1 << 24 != 0);
            let control = Rule {
                enables: 1 << 16,
                ..passed(0x71 << 16)
            };
            [control, passed(!3)]
                .into_iter()
                .chain(is_wide.then_some(passed(u32::MAX)))
                .chain([passed(0xffff)])
                .chain(has_masks.then_some(passed(u32::MAX)))
                .collect()
        }
        MSI_X => vec![Rule {
            enables: 1 << 31,
            ..passed(3 << 30)
        }],
        // The payload's size and the link's settings must agree with the root's port.
        EXPRESS => {
            let has_reset = at
                .checked_add(4)
                .is_some_and(|it| function.read(it) & 1 << 28 != 0);
            let control = Rule {
                resets: u32::from(has_reset) << 15,
                ..kept(0x7fff)
            };
            vec![none, none, control, none, kept(0x0fcb)]
        }
        ADVANCED_FEATURES => vec![
            none,
            Rule {
                resets: first >> 25 & 1,
                ..none
            },
        ],
        _ => Vec::new(),
    }
}
