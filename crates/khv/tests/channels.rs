//! The keys `channel` and `watchdog`.

use std::path::Path;
use std::time::Duration;

use khv::Spec;
use khv::config::Config;

fn parse(text: &str) -> Result<Config, String> {
    let file = format!("kernel = 'Image'\n{text}");
    Config::parse(file.as_bytes(), Path::new("guest.toml")).map_err(|all| all[0].to_string())
}

fn spec(text: &str) -> Spec {
    parse(text).unwrap().spec
}

#[test]
fn a_channel_is_the_same_as_a_table_and_as_the_flags_text() {
    let expected = spec("channel = ['a', 'b:1M:ro']").channels;
    assert_eq!((expected[0].size, expected[0].read_only), (None, false));
    assert_eq!(
        (expected[1].size, expected[1].read_only),
        (Some(1 << 20), true)
    );
    for text in [
        "[[channel]]\nname = 'a'\n[[channel]]\nname = 'b'\nsize = '1 MiB'\nread-only = true",
        "channel = [{ name = 'a' }, ' b : RO : 1024K ']",
        "channel = ['a:rw', { name = 'b', size = 0x100000, read_only = 'yes' }]",
    ] {
        assert_eq!(spec(text).channels, expected, "{text}");
    }
    assert_eq!(spec("[channel]\nname = 'a'").channels, expected[..1]);
}

#[test]
fn a_watchdog_takes_a_time_or_off() {
    let millis = |text| {
        spec(&format!("watchdog = {text}"))
            .watchdog
            .as_ref()
            .map(Duration::as_millis)
    };
    assert_eq!(
        ["'5s'", "5", "'250ms'"].map(millis),
        [Some(5000), Some(5000), Some(250)]
    );
    assert_eq!(["'off'", "false", "0", "'0s'"].map(millis), [None; 4]);
}

#[test]
fn each_mistake_is_named() {
    for (text, words) in [
        ("[[channel]]\nsize = '1M'", "needs the key name"),
        (
            "[[channel]]\nname = 'a'\nro = true",
            "did you mean read_only?",
        ),
        ("[[channel]]\nname = 'a'\nharts = 2", "move it above"),
        ("channel = '../a'", "cannot be a name"),
        ("channel = 'a:5000'", "ask for 8K"),
        ("channel = 'a:r0'", "neither ro nor"),
        ("watchdog = '1us'", "from 1 ms"),
        ("watchdog = true", "watchdog"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.contains(words), "{text}: {error}");
    }
}

#[test]
fn guests_that_disagree_on_a_size_or_name_a_channel_twice_do_not_pass_the_check() {
    let guests = [
        ("one", "channel = 'a:4K'"),
        ("two", "channel = ['a:8K', 'a']"),
    ];
    let guests = guests.map(|(label, text)| (label.to_owned(), parse(text).unwrap()));
    let problems = khv::config::check(&guests, None, &[]).unwrap();
    let problems = String::from_iter(problems.iter().map(ToString::to_string));
    assert!(
        problems.contains("8 KiB here, and 4 KiB in one"),
        "{problems}"
    );
    assert!(
        problems.contains("the channel a is given twice"),
        "{problems}"
    );
}
