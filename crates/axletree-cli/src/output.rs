//! Printing that never panics: results go to standard output, and all else to standard error.

use std::fmt::Display;
use std::io::{self, Write};

use axletree::Device;
use axletree::llm::Placement;

use crate::failure::Result;

pub(crate) fn print(text: impl Display) -> Result {
    let mut stdout = io::stdout().lock();
    write!(stdout, "{text}")?;
    Ok(stdout.flush()?)
}

pub(crate) fn print_line(line: impl Display) -> Result {
    print(format_args!("{line}\n"))
}

pub(crate) fn print_json(json: &serde_json::Value) -> Result {
    print_line(format_args!("{json:#}"))
}

pub(crate) fn status(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub(crate) fn notice(sentence: impl Display) {
    status(format_args!("notice: {sentence}"));
}

/// Such as `CUDA0, CPU (avx2)`: the devices that hold weights.
pub(crate) fn device_names(placement: &Placement) -> String {
    let name = |device: &Device| match device.info().feature("tier") {
        Some(tier) => format!("{} ({tier})", device.name()),
        None => device.name().to_owned(),
    };
    let holders = placement.devices().iter().filter(|used| used.weights > 0);
    holders.map(|used| name(&used.device)).collect::<Vec<_>>().join(", ")
}

/// A Markdown table whose first `text_columns` are aligned left, and the others right.
pub(crate) fn print_table<const N: usize>(header: [&str; N], text_columns: usize, rows: &[[String; N]]) -> Result {
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).fold(header[column].len(), usize::max)
    });
    let heading = [header.map(String::from), widths.map(|width| "-".repeat(width))];
    heading.iter().chain(rows).try_for_each(|row| {
        let cell = |(column, (text, width)): (usize, (&String, usize))| {
            if column < text_columns { format!("{text:<width$}") } else { format!("{text:>width$}") }
        };
        print_line(format_args!("| {} |", row.iter().zip(widths).enumerate().map(cell).collect::<Vec<_>>().join(" | ")))
    })
}
