//! Finds the lines that a test quotes in the code that it stands for.

use std::fs;

use anyhow::{Context, Result};
use xtask::workspace;

/// The words of a function in C or Rust, without its comments, that no quote has passed yet.
pub struct Function {
    words: Vec<String>,
}

impl Function {
    /// `file` is a path in the checkout.
    pub fn read(file: &str, name: &str) -> Result<Self> {
        let text = fs::read_to_string(workspace::path(file));
        let text = text.with_context(|| format!("cannot read {file}"))?;
        Self::find(&text, name).with_context(|| format!("{file} has no function {name}"))
    }

    /// Relies on the formatters: a function ends at a brace that is indented like its first line.
    fn find(text: &str, name: &str) -> Option<Self> {
        let text = without_comments(text);
        let defines = |line: &str| {
            let Some((before, _)) = line.split_once(&format!("{name}(")) else {
                return false;
            };
            let is_c = line.starts_with(char::is_alphabetic) && before.ends_with([' ', '*']);
            is_c || before.ends_with("fn ")
        };
        let mut lines = text.lines().skip_while(|line| !defines(line));
        let first = lines.next()?;
        let last = format!("{}}}", &first[..first.len() - first.trim_start().len()]);
        let body = lines.take_while(|line| *line != last);
        let words = body.flat_map(str::split_whitespace).map(String::from);
        Some(Self {
            words: words.collect(),
        })
    }

    /// Moves on to the end of `quote`, and says whether it was there. White space may differ.
    pub fn pass(&mut self, quote: &str) -> bool {
        let quote = Vec::from_iter(quote.split_whitespace());
        let found = (self.words.windows(quote.len())).position(|words| words == quote);
        if let Some(start) = found {
            self.words.drain(..start + quote.len());
        }
        found.is_some()
    }
}

fn without_comments(text: &str) -> String {
    let lines = text.lines().map(|line| match line.split_once("//") {
        Some((code, _)) => code,
        None => line,
    });
    let text = Vec::from_iter(lines).join("\n");
    let (mut code, mut rest) = (String::new(), text.as_str());
    while let Some((before, comment)) = rest.split_once("/*") {
        code += before;
        rest = comment.split_once("*/").map_or("", |(_, after)| after);
    }
    code + rest
}

#[test]
fn a_quote_is_lost_if_its_line_is_changed_moved_or_commented_out() {
    let holds = |body: &str| {
        let text = format!("void f(void)\n{{\n\t{body}\n}}\n\nvoid g(void)\n{{\n\tmb();\n}}\n");
        let mut function = Function::find(&text, "f").unwrap();
        function.pass("x = 1;") && function.pass("mb();")
    };
    assert!(holds("x\t= 1; /* Why. */ mb();"));
    for body in [
        "x = 1;",
        "x = 1; wmb();",
        "mb(); x = 1;",
        "x = 1; /* mb(); */",
        "x = 1; // mb();",
    ] {
        assert!(!holds(body), "{body}");
    }
}
