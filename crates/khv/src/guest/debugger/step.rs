//! Where one instruction leads. S-mode has no single step, so a step is a breakpoint there.
//!
//! The encodings are from the unprivileged specification's listings for RV64I and for C.

const SRET: u32 = 0x1020_0073;
const SYSTEM: u32 = 0x73;
const SIE: u32 = 0x104;

/// Gathers an immediate. Each part has a bit of the instruction, and the places in the immediate of
/// that bit and those below it. The first of all is the sign.
fn immediate(instruction: u32, parts: &[(u32, &[u32])]) -> u64 {
    let bits = parts.iter().flat_map(|&(top, places)| {
        (0..)
            .zip(places)
            .map(move |(down, &place)| (top - down, place))
    });
    let value = bits.fold(0, |value, (bit, place)| {
        value | i64::from(instruction >> bit & 1) << place
    });
    let unused = 63 - parts[0].1[0];
    (value << unused >> unused) as u64
}

/// The address after this instruction, unless it traps. `registers` has `pc`, then `x1` to `x31`.
pub fn next_address(instruction: u32, registers: &[u64; 32], sepc: u64) -> u64 {
    let field = |shift: u32, bits: u32| instruction >> shift & ((1 << bits) - 1);
    let x = |number: u32| {
        if number == 0 {
            0
        } else {
            registers[number as usize]
        }
    };
    let relative =
        |parts: &[(u32, &[u32])]| registers[0].wrapping_add(immediate(instruction, parts));
    let following = registers[0].wrapping_add(if instruction & 3 == 3 { 4 } else { 2 });
    let is_taken = |a: u64, b: u64| match field(12, 3) >> 1 {
        0 => a == b,
        2 => (a as i64) < b as i64,
        _ => a < b,
    } != (field(12, 1) == 1);

    match (instruction & 3, field(13, 3), instruction & 0x7f) {
        // jal, jalr and the branches.
        (3, _, 0x6f) => relative(&[
            (31, &[20, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 11]),
            (19, &[19, 18, 17, 16, 15, 14, 13, 12]),
        ]),
        (3, _, 0x67) => x(field(15, 5)).wrapping_add((instruction as i32 >> 20) as u64) & !1,
        (3, _, 0x63) if is_taken(x(field(15, 5)), x(field(20, 5))) => {
            relative(&[(31, &[12, 10, 9, 8, 7, 6, 5]), (11, &[4, 3, 2, 1, 11])])
        }
        _ if instruction == SRET => sepc,
        // c.j, c.beqz and c.bnez, then c.jr and c.jalr.
        (1, 5, _) => relative(&[(12, &[11, 4, 9, 8, 10, 6, 7, 3, 2, 1, 5])]),
        (1, kind @ (6 | 7), _) if (x(8 + field(7, 3)) == 0) == (kind == 6) => {
            relative(&[(12, &[8, 4, 3]), (6, &[7, 6, 2, 1, 5])])
        }
        (2, 4, _) if field(2, 5) == 0 && field(7, 5) != 0 => x(field(7, 5)) & !1,
        _ => following,
    }
}

/// Whether it reads or writes `sie`, which must then be as the guest left it.
pub fn uses_sie(instruction: u32) -> bool {
    instruction & 0x7f == SYSTEM && instruction >> 12 & 3 != 0 && instruction >> 20 == SIE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_jump_leads_where_the_assembler_aimed_it() {
        let mut registers = [0; 32];
        (registers[0], registers[1], registers[10]) = (0x10_0000, 0x5001, -1i64 as u64);
        for (instruction, expected, text) in [
            (0xa5ba50ef, 0xa5a5a, "jal ra, .-0x5a5a6"),
            (0x25ba506f, 0x1a5a5a, "jal zero, .+0xa5a5a"),
            (0xff908567, 0x4ffa, "jalr a0, -7(ra)"),
            (0xda054363, 0xff5a6, "blt a0, zero, .-0xa5a"),
            (0x4056063, 0x100004, "bltu a0, zero, .+64"),
            (0x5a1573e3, 0x100da6, "bgeu a0, ra, .+0xda6"),
            (0x4059063, 0x100004, "bne a1, zero, .+64"),
            (0x10200073, 0x77, "sret"),
            (0xbca9, 0xffa5a, "c.j .-0x5a6"),
            (0xaca9, 0x10025a, "c.j .+0x25a"),
            (0xdda9, 0xfff5a, "c.beqz a1, .-0xa6"),
            (0xed69, 0x1000da, "c.bnez a0, .+0xda"),
            (0xe581, 0x100002, "c.bnez a1, .+8"),
            (0x8082, 0x5000, "c.jr ra"),
            (0x8506, 0x100002, "c.mv a0, ra"),
            (0x9002, 0x100002, "c.ebreak"),
        ] {
            assert_eq!(
                next_address(instruction, &registers, 0x77),
                expected,
                "{text}"
            );
        }
    }
}
