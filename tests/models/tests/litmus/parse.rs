//! Reads a file of `litmus/`, and checks its quotes against the code.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result, bail, ensure};

use crate::order::{Order, fence_of};
use crate::source::Function;

#[derive(Clone, Default)]
pub struct Test {
    pub name: String,
    /// The words that are not 0 at first, as `name=value`.
    pub start: Vec<String>,
    pub harts: Vec<Vec<Step>>,
    /// The bad outcome, as `name=value` for results and for words at the end.
    pub never: Vec<String>,
}

#[derive(Clone)]
pub struct Step {
    /// Its file, its function and its text, for messages.
    pub origin: String,
    pub in_firmware: bool,
    pub action: Action,
}

#[derive(Clone)]
pub enum Action {
    /// With its operands, such as `r,rw`.
    Fence(String),
    Access(Access),
}

#[derive(Clone)]
pub struct Access {
    /// The instruction, if it were relaxed.
    pub plain: String,
    pub order: Order,
    pub word: String,
    pub operand: u32,
    /// The name of the value that is read.
    pub result: Option<String>,
}

#[derive(Default)]
struct Parser<'a> {
    tests: Vec<Test>,
    /// The file and the function that the last `in` named.
    place: Option<(&'a str, &'a str)>,
    /// How far this hart has come in each function.
    functions: HashMap<(&'a str, &'a str), Function>,
}

pub fn parse(text: &str) -> Result<Vec<Test>> {
    let mut parser = Parser::default();
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        if !line.is_empty() && !line.starts_with('#') {
            (parser.line(line)).with_context(|| format!("line {number}: {line}"))?;
        }
    }
    Ok(parser.tests)
}

impl<'a> Parser<'a> {
    fn line(&mut self, line: &'a str) -> Result<()> {
        if let Some(name) = line.strip_prefix("test ") {
            self.tests.push(Test {
                name: name.into(),
                ..Test::default()
            });
            return Ok(());
        }
        let (command, quote) = line.split_once("| ").unwrap_or((line, ""));
        if !quote.is_empty() {
            self.pass(quote)?;
        }
        let test = self.tests.last_mut().context("it is in no test")?;
        let owned = |words: &[&str]| words.iter().map(|&word| word.into()).collect();
        match &Vec::from_iter(command.split_whitespace())[..] {
            [] => {}
            ["start", values @ ..] => test.start = owned(values),
            ["never", values @ ..] => test.never = owned(values),
            ["hart"] => {
                test.harts.push(Vec::new());
                self.place = None;
                self.functions.clear();
            }
            ["in", file, function] => self.place = Some((file, function)),
            words => {
                let place = self.place.filter(|_| !quote.is_empty());
                let step = Step {
                    origin: match place {
                        Some((file, function)) => format!("{file}, {function}: {quote}"),
                        None => command.into(),
                    },
                    in_firmware: place.is_some_and(|(file, _)| file.starts_with("firmware/")),
                    action: action(words, quote)?,
                };
                (test.harts.last_mut().context("it is in no hart")?).push(step);
            }
        }
        Ok(())
    }

    fn pass(&mut self, quote: &str) -> Result<()> {
        let (file, name) = self.place.context("a quote needs an `in` before it")?;
        let function = match self.functions.entry((file, name)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Function::read(file, name)?),
        };
        ensure!(
            function.pass(quote),
            "{name} in {file} no longer has this, or not in this order; make the test match it"
        );
        Ok(())
    }
}

fn action(words: &[&str], quote: &str) -> Result<Action> {
    let (order, words) = match words {
        ["fence"] => return fence_of(quote).map(Action::Fence),
        ["fence", operands] if quote.is_empty() => return Ok(Action::Fence((*operands).into())),
        ["weak", rest @ ..] => (Order::Relaxed, rest),
        _ => (Order::of(quote), words),
    };
    let (plain, word, operand, result) = match *words {
        ["load", word, result] => ("lw".into(), word, "0", Some(result)),
        ["store", word, operand] => ("sw".into(), word, operand, None),
        [name @ ("add" | "and" | "or" | "swap"), word, operand] => {
            (format!("amo{name}.w"), word, operand, None)
        }
        [name @ ("add" | "and" | "or" | "swap"), word, operand, old] => {
            (format!("amo{name}.w"), word, operand, Some(old))
        }
        _ => bail!("there is no such step"),
    };
    Ok(Action::Access(Access {
        plain,
        order,
        word: word.into(),
        operand: operand.parse()?,
        result: result.map(String::from),
    }))
}
