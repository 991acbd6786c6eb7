//! Version 0.0.4 of the text format.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};

/// A metric: its name, its type and its help.
#[derive(Clone, Copy, Debug)]
pub(super) struct Metric {
    name: &'static str,
    kind: &'static str,
    help: &'static str,
}

/// A counter if its name ends in `_total`, and otherwise a gauge.
pub(super) fn metric(name: &'static str, help: &'static str) -> Metric {
    let kind = match name.ends_with("_total") {
        true => "counter",
        false => "gauge",
    };
    Metric { name, kind, help }
}

/// A metric whose samples have a `quantile`.
pub(super) fn summary(name: &'static str, help: &'static str) -> Metric {
    let kind = "summary";
    Metric { name, kind, help }
}

/// A sample's labels, as they are printed.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(String);

impl Labels {
    /// These and one more, whose `value` may be any text.
    pub fn and(&self, name: &'static str, value: impl Display) -> Self {
        let mut text = self.0.clone() + if self.0.is_empty() { "" } else { "," };
        text += name;
        text += "=\"";
        // The format has no escape for most control characters, and this may go to a terminal.
        for c in khv_units::escape(&value.to_string(), &[]).chars() {
            text.extend(matches!(c, '"' | '\\').then_some('\\'));
            text.push(c);
        }
        Self(text + "\"")
    }
}

/// Samples in any order. Each metric's are printed together, and none twice.
#[derive(Debug, Default)]
pub struct Page(BTreeMap<&'static str, (Metric, BTreeMap<Labels, String>)>);

impl Page {
    /// `value` is a number.
    pub(super) fn add(&mut self, metric: Metric, labels: &Labels, value: impl Display) {
        let family = self.0.entry(metric.name);
        let (_, samples) = family.or_insert((metric, BTreeMap::new()));
        samples.insert(labels.clone(), value.to_string());
    }
}

impl Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (Metric { name, kind, help }, samples) in self.0.values() {
            writeln!(f, "# HELP khv_{name} {help}.\n# TYPE khv_{name} {kind}")?;
            for (Labels(labels), value) in samples {
                write!(f, "khv_{name}")?;
                if !labels.is_empty() {
                    write!(f, "{{{labels}}}")?;
                }
                write!(f, " {value}")?;
                f.write_char('\n')?;
            }
        }
        Ok(())
    }
}
