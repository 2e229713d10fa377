//! Columns and numbers, as all text reports show them.

use std::fmt::Display;
use std::io::{self, Write};

use comfy_table::{CellAlignment, presets};
use thousands::Separable;

use super::style::{Ink, Style};
use crate::text::printable;

/// Rows under a heading. A title that starts with `>` marks a column of numbers.
pub struct Table<'a> {
    titles: &'a [&'a str],
    table: comfy_table::Table,
}

impl<'a> Table<'a> {
    /// With only empty titles there is no heading.
    pub fn new(titles: &'a [&'a str]) -> Self {
        let mut table = comfy_table::Table::new();
        table.load_preset(presets::NOTHING);
        let heading = titles.iter().map(|title| printable(title.trim_start_matches('>')));
        if heading.clone().any(|title| !title.is_empty()) {
            table.add_row(heading);
        }
        Self { titles, table }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        self.table.add_row(cells.into_iter().map(|cell| printable(cell.as_ref()).into_owned()));
    }

    pub fn write(mut self, indent: &str, style: Style, out: &mut impl Write) -> io::Result<()> {
        for (column, title) in self.table.column_iter_mut().zip(self.titles) {
            column.set_padding((0, 2));
            column.set_cell_alignment(if title.starts_with('>') {
                CellAlignment::Right
            } else {
                CellAlignment::Left
            });
        }
        let mut lines = self.table.lines();
        if self.titles.iter().any(|title| !title.is_empty())
            && let Some(heading) = lines.next()
        {
            writeln!(out, "{indent}{}", style.paint(Ink::Heading, heading.trim_end()))?;
        }
        lines.try_for_each(|line| writeln!(out, "{indent}{}", line.trim_end()))
    }
}

pub fn number(value: u64) -> String {
    value.separate_with_commas()
}

/// A number with its noun, which takes an `s` unless there is just one.
pub fn counted(value: u64, noun: impl Display) -> String {
    format!("{} {noun}{}", number(value), if value == 1 { "" } else { "s" })
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.2}%", 100.0 * part as f64 / whole.max(1) as f64)
}
