//! A case's results, as a table and as JSON.

use std::fmt;

use serde_json::{Value, json};

use super::{Sample, median};

#[derive(Default)]
pub(super) struct CaseReport {
    pub name: String,
    pub unit: String,
    pub contenders: Vec<Summary>,
    pub targets: Vec<Target>,
}

pub(super) struct Summary {
    pub name: String,
    pub samples: Vec<Sample>,
}

/// Bounds on the ratio of two medians, or on one median if there is no peer.
pub(super) struct Target {
    pub ours: String,
    pub peer: Option<String>,
    pub min: Option<f64>,
    pub max: Option<f64>,
}

impl Summary {
    fn values(&self) -> impl Iterator<Item = f64> {
        self.samples.iter().map(|sample| sample.value)
    }

    /// The range of the runs, as a fraction of their median.
    fn spread(&self) -> f64 {
        let range = self.values().fold(f64::MIN, f64::max) - self.values().fold(f64::MAX, f64::min);
        if range == 0.0 {
            0.0
        } else {
            range / median(self.values())
        }
    }

    fn median_of(&self, field: impl Fn(&Sample) -> Option<f64>) -> Option<f64> {
        self.samples
            .iter()
            .map(field)
            .collect::<Option<Vec<_>>>()
            .map(median)
    }

    fn cpu(&self) -> Option<f64> {
        self.median_of(|sample| sample.cpu_per_request)
    }

    fn memory(&self) -> [Option<f64>; 2] {
        [
            self.median_of(|sample| Some(sample.memory?.own as f64)),
            self.median_of(|sample| Some(sample.memory?.with_code as f64)),
        ]
    }
}

impl CaseReport {
    fn median(&self, name: &str) -> f64 {
        let summary = self.contenders.iter().find(|summary| summary.name == name);
        median(
            summary
                .unwrap_or_else(|| panic!("{} has no contender {name}", self.name))
                .values(),
        )
    }

    /// The figure that a target bounds, and whether it is within the bounds.
    fn judge(&self, target: &Target) -> (f64, bool) {
        let ours = self.median(&target.ours);
        let figure = match target.peer.as_ref().map(|peer| self.median(peer)) {
            // Two idle daemons are level, though both figures are zero.
            Some(peer) if peer == ours => 1.0,
            Some(peer) => ours / peer,
            None => ours,
        };
        (
            figure,
            target.min.is_none_or(|min| figure >= min)
                && target.max.is_none_or(|max| figure <= max),
        )
    }

    pub fn json(&self) -> Value {
        let contender = |summary: &Summary| {
            json!({
                "name": summary.name,
                "median": median(summary.values()),
                "spread": summary.spread(),
                "runs": summary.values().collect::<Vec<_>>(),
                "cpu_seconds_per_request": summary.cpu(),
                "own_memory_bytes": summary.memory()[0],
                "memory_with_code_bytes": summary.memory()[1],
            })
        };
        let target = |target: &Target| {
            let (figure, met) = self.judge(target);
            json!({
                "of": target.ours, "against": target.peer, "figure": figure,
                "at_least": target.min, "at_most": target.max, "met": met,
            })
        };
        json!({
            "name": self.name,
            "unit": self.unit,
            "contenders": self.contenders.iter().map(contender).collect::<Vec<_>>(),
            "targets": self.targets.iter().map(target).collect::<Vec<_>>(),
        })
    }
}

fn short(value: f64) -> String {
    match value {
        1e9.. => format!("{:.2}G", value / 1e9),
        1e6.. => format!("{:.2}M", value / 1e6),
        1e4.. => format!("{:.1}k", value / 1e3),
        0.001..0.1 => format!("{value:.4}"),
        _ => format!("{value:.2}"),
    }
}

impl fmt::Display for CaseReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self
            .contenders
            .iter()
            .map(|summary| summary.name.len())
            .max()
            .unwrap_or(0);
        let row = |f: &mut fmt::Formatter<'_>, name: &str, [a, b, c, d, e]: [&str; 5]| {
            writeln!(f, "  {name:width$} {a:>12} {b:>7} {c:>15} {d:>8} {e:>10}")
        };
        let cell =
            |value: Option<f64>, unit: f64| value.map_or("-".into(), |value| short(value / unit));
        writeln!(f, "{}", self.name)?;
        row(
            f,
            "",
            [
                &self.unit,
                "spread",
                "CPU µs/request",
                "own MiB",
                "with code",
            ],
        )?;
        for summary in &self.contenders {
            let value = short(median(summary.values()));
            let spread = format!("{:.0}%", 100.0 * summary.spread());
            let [own, with_code] = summary
                .memory()
                .map(|bytes| cell(bytes, f64::from(1 << 20)));
            row(
                f,
                &summary.name,
                [
                    &value,
                    &spread,
                    &cell(summary.cpu(), 1e-6),
                    &own,
                    &with_code,
                ],
            )?;
        }
        for target in &self.targets {
            let (figure, met) = self.judge(target);
            match &target.peer {
                Some(peer) => write!(f, "  {} / {peer} = {figure:.3}", target.ours)?,
                None => write!(f, "  {} = {figure:.2}", target.ours)?,
            }
            for (relation, bound) in [("least", target.min), ("most", target.max)] {
                if let Some(bound) = bound {
                    write!(
                        f,
                        " (target: at {relation} {bound}, {})",
                        if met { "met" } else { "MISSED" }
                    )?;
                }
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
