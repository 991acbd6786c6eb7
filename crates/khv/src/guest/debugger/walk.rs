//! Translates one of a guest's virtual addresses, as its hart would. The tables are untrusted.

const PAGE_NUMBER: u64 = (1 << 44) - 1;

/// The physical address, if `satp` maps `address`. `read` gives the word at a physical address.
pub fn translate(satp: u64, address: u64, read: impl Fn(u64) -> Option<u64>) -> Option<u64> {
    let levels = match satp >> 60 {
        0 => return Some(address),
        // Sv39, Sv48 and Sv57.
        mode @ 8..=10 => mode - 5,
        _ => return None,
    };
    if !matches!(address as i64 >> (11 + 9 * levels), 0 | -1) {
        return None;
    }
    let mut table = (satp & PAGE_NUMBER) << 12;
    for shift in (0..levels).rev().map(|level| 12 + 9 * level) {
        let entry = read(table + (address >> shift & 511) * 8).filter(|it| it & 1 != 0)?;
        table = (entry >> 10 & PAGE_NUMBER) << 12;
        if entry & 0xe != 0 {
            // Svnapot defines one size, 64 KiB.
            let within =
                (1 << if shift == 12 && entry >> 63 != 0 {
                    16
                } else {
                    shift
                }) - 1;
            return Some(table & !within | address & within);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_pages_are_followed_and_a_table_that_leads_to_itself_is_not() {
        let satp = 8 << 60 | 1;
        let read = |at| match at {
            0x1ff8 => Some(0x8_0000 << 10 | 0xf),
            0x1000 => Some(1 << 10 | 1),
            _ => None,
        };
        assert_eq!(translate(satp, -0x1234i64 as u64, read), Some(0xbfff_edcc));
        assert_eq!(translate(satp, 0x7f_ffff_edcc, read), None);
        assert_eq!(translate(satp, 0x10, read), None);
        assert_eq!(translate(0, 0x10, read), Some(0x10));
    }
}
