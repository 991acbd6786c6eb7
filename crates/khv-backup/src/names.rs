//! What backups and their disks are called.

use std::time::{Duration, SystemTime};

const LONGEST: usize = 64;

/// The name for a backup that starts now. Such names sort by time.
pub fn of_backup() -> String {
    at(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// ISO 8601 without colons, which qemu-img would take for a protocol and FAT refuses.
fn at(since_1970: Duration) -> String {
    let seconds = since_1970.as_secs();
    let (mut year, mut month, mut day) = (1970u64, 1, seconds / 86_400);
    loop {
        let leap =
            year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let days = match month {
            2 => 28 + u64::from(leap),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if day < days {
            break;
        }
        (year, month, day) = (year + month / 12, month % 12 + 1, day - days);
    }
    let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    let (day, millis) = (day + 1, since_1970.subsec_millis());
    format!("{year}{month:02}{day:02}T{hour:02}{minute:02}{second:02}.{millis:03}Z")
}

/// A name that is safe for a file and in a URI, and that none of `taken` is, even on FAT.
pub fn of_disk<'a>(wish: &str, taken: impl Iterator<Item = &'a str> + Clone) -> String {
    let plain = |c: char| {
        if c.is_ascii_alphanumeric() || ".-".contains(c) {
            c
        } else {
            '_'
        }
    };
    let stem: String = wish
        .trim_start_matches(['.', '-'])
        .chars()
        .map(plain)
        .take(LONGEST)
        .collect();
    let stem = if stem.is_empty() { "disk" } else { &stem };
    let mut name = stem.to_owned();
    for number in 2.. {
        if !taken.clone().any(|it| it.eq_ignore_ascii_case(&name)) {
            break;
        }
        name = format!("{stem}-{number}");
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_is_named_after_its_time_in_utc() {
        let names = [0, 951_868_799_999, 4_107_542_400_000].map(|it| at(Duration::from_millis(it)));
        let expected = [
            "19700101T000000.000Z",
            "20000229T235959.999Z",
            "21000301T000000.000Z",
        ];
        assert_eq!(names, expected);
    }

    #[test]
    fn a_daemon_cannot_name_a_file_elsewhere_or_that_of_another_disk() {
        let name = |wish| of_disk(wish, ["root", "root-2"].into_iter());
        let names = ["../../etc/x", "", "-f a:b\n", "Root"].map(name);
        assert_eq!(names, ["_.._etc_x", "disk", "f_a_b_", "Root-3"]);
    }
}
