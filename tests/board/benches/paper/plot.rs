//! A bar for each contender, in a panel for each case.

use std::path::Path;

use plotters::prelude::*;

const PANEL: (u32, u32) = (420, 170);
const COLOURS: [RGBColor; 4] = [
    RGBColor(130, 130, 130),
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
];

/// A title, and the contenders' names and medians.
pub type Panel = (String, Vec<(&'static str, f64)>);

pub fn write(path: &Path, title: &str, panels: &[Panel]) -> Result<(), Box<dyn std::error::Error>> {
    let rows = panels.len().div_ceil(2);
    let size = (2 * PANEL.0, rows as u32 * PANEL.1 + 30);
    let page = SVGBackend::new(path, size).into_drawing_area();
    page.fill(&WHITE)?;
    let areas = page
        .titled(title, ("sans-serif", 18))?
        .split_evenly((rows, 2));
    for (area, (caption, bars)) in areas.iter().zip(panels) {
        let longest = bars.iter().fold(1e-9, |most, bar| bar.1.max(most));
        let last = bars.len() - 1;
        let mut chart = ChartBuilder::on(area)
            .caption(caption, ("sans-serif", 14))
            .margin(12)
            .x_label_area_size(20)
            .y_label_area_size(75)
            .build_cartesian_2d(0.0..1.05 * longest, (0..last).into_segmented())?;
        let name = |row: &SegmentValue<usize>| match row {
            SegmentValue::CenterOf(row) if *row <= last => bars[last - row].0.into(),
            _ => String::new(),
        };
        let mut mesh = chart.configure_mesh();
        mesh.disable_mesh()
            .x_labels(4)
            .y_label_formatter(&name)
            .draw()?;
        chart.draw_series(bars.iter().zip(COLOURS.iter().cycle()).enumerate().map(
            |(index, (bar, colour))| {
                let [from, to] = [last - index, last - index + 1].map(SegmentValue::Exact);
                let mut shape = Rectangle::new([(0.0, from), (bar.1, to)], colour.filled());
                shape.set_margin(3, 3, 0, 0);
                shape
            },
        ))?;
    }
    Ok(page.present()?)
}
