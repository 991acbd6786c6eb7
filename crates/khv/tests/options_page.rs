//! docs/options.md, which is made from the options themselves.

use std::fmt::Write;
use std::{env, fs};

use khv::config::RunOptions;
use khv_options::{Form, KINDS, Key};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/options.md");
const INTRODUCTION: &str = r#"<!-- Made from the options: KHV_WRITE_MANUAL=1 cargo test -p khv --test options_page -->
# Every option

Look up here what a guest or a device can be told. Each option is a key in
[guest.toml](guest-toml.md), and a flag of the program that acts on it. So these two serve the same
disk:

```toml
[[disk]]
path = "root.img"
read_only = true
```

```sh
khv-blk --guest web --disk root.img --read-only
```

A key that is marked `...` takes an array, and its flag can be repeated. A program's `--help` also
lists the flags that are of use only when you start it yourself, such as `--socket-path`.
"#;

fn cell(text: &str) -> String {
    text.split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .replace('|', "\\|")
}

fn row(key: &Key) -> String {
    let help = cell(&key.flag.get_help().expect("an option has help").to_string());
    let (meaning, default) = match help.split_once(" [default: ") {
        Some((meaning, default)) => (meaning, default.trim_end_matches(']').into()),
        None => match key.flag.get_default_values() {
            [value] if key.flag.get_action().takes_values() => {
                (&*help, value.display().to_string())
            }
            _ => (&*help, String::new()),
        },
    };
    let choices = key.flag.get_possible_values();
    let choices: Vec<_> = choices
        .iter()
        .map(|it| format!("`{}`", it.get_name()))
        .collect();
    let value = match key.form() {
        Form::Truth => "true or false".into(),
        _ if !choices.is_empty() => choices.join(" or "),
        _ => cell(&key.flag.get_value_names().unwrap()[0]),
    };
    let many = if key.is_repeated() { " ..." } else { "" };
    format!(
        "| `{}` | `--{}` | {value}{many} | {default} | {meaning} |\n",
        key.name,
        key.long()
    )
}

fn is_common(key: &&Key) -> bool {
    KINDS
        .iter()
        .all(|kind| kind.keys().get(&key.name).is_some())
}

fn table<'a>(keys: impl Iterator<Item = &'a Key>) -> String {
    let rows: String = keys.map(row).collect();
    format!("| key | flag | value | default | meaning |\n|---|---|---|---|---|\n{rows}")
}

fn page() -> String {
    let mut page = format!(
        "{INTRODUCTION}\n## The guest\n\nThese keys stand at the top of the file. The flags are those of \
         `khv run`.\n\n{}",
        table(RunOptions::keys().all().iter())
    );
    page += "\n## Every device\n\nEach of the tables below can have these keys too.\n\n";
    page += &table(KINDS[0].keys().all().iter().filter(is_common));
    for kind in &KINDS {
        let (name, program) = (kind.table, kind.program);
        let count = match kind.many {
            true => format!("any number of `[[{name}]]` tables"),
            false => format!("one `[{name}]` table"),
        };
        write!(
            page,
            "\n## `{name}`\n\nA file can have {count}. The flags are those of `{program}`."
        )
        .unwrap();
        if let Some(key) = kind.main_key() {
            write!(
                page,
                "\n`{name} = \"...\"` is short for a table with only `{key}`."
            )
            .unwrap();
        }
        let own = kind.keys().all().iter().filter(|key| !is_common(key));
        write!(page, "\n\n{}", table(own)).unwrap();
    }
    page
}

#[test]
fn the_manual_has_every_option_as_it_is() {
    if env::var_os("KHV_WRITE_MANUAL").is_some() {
        fs::write(PAGE, page()).unwrap();
    }
    assert!(
        fs::read_to_string(PAGE).unwrap() == page(),
        "docs/options.md is behind; run the command in its first line"
    );
}
