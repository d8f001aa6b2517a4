//! Presents a session's profile: as a timeline, and as totals for each op.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{BufWriter, Write};
use std::time::Duration;

use serde_json::json;

use crate::{Error, ErrorKind, Event, Result};

/// Writes events as a JSON trace for Perfetto or Chrome, with a lane for each device and one for its copies.
pub fn write_trace(events: &[Event], writer: impl Write) -> Result<()> {
    write_json(events, BufWriter::new(writer))
        .map_err(|error| Error::new(ErrorKind::Io, format_args!("cannot write the trace: {error}")))
}

fn write_json(events: &[Event], mut writer: impl Write) -> std::io::Result<()> {
    let mut lanes: Vec<(&str, bool)> = events.iter().map(|event| (event.device.as_str(), event.is_copy)).collect();
    lanes.sort_unstable();
    lanes.dedup();
    let names = lanes.iter().enumerate().map(|(lane, &(device, is_copy))| {
        let name = if is_copy { format!("{device} copies") } else { device.into() };
        json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": lane + 1, "args": {"name": name}})
    });
    let origin = events.iter().map(|event| event.time.start).min();
    let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
    let slices = events.iter().map(|event| {
        json!({
            "ph": "X",
            "name": event.name,
            "cat": if event.is_copy { "copy" } else { "op" },
            "pid": 1,
            "tid": lanes.partition_point(|&lane| lane <= (event.device.as_str(), event.is_copy)),
            "ts": origin.map(|origin| micros(event.time.start - origin)),
            "dur": micros(event.time.end - event.time.start),
            "args": {"label": event.label, "bytes": event.bytes, "operations": event.operations},
        })
    });
    // One record at a time, since a long generation has millions.
    writer.write_all(b"{\"traceEvents\":[")?;
    for (index, record) in names.chain(slices).enumerate() {
        write!(writer, "{}\n{record}", if index == 0 { "" } else { "," })?;
    }
    writer.write_all(b"\n]}\n")?;
    writer.flush()
}

/// Events totalled by device and name. It displays as a table.
#[derive(Clone, Debug)]
pub struct Summary(Vec<SummaryRow>);

/// The total of one op, or of the copies, on one device.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SummaryRow {
    /// The device's name.
    pub device: String,
    /// The events' [name](Event::name).
    pub name: String,
    /// How many events there were.
    pub count: u64,
    /// The time that they took.
    pub time: Duration,
    /// That time as a fraction of all rows'.
    pub share: f64,
    /// The bytes that they had to move.
    pub bytes: u64,
    /// The arithmetic that they had to do.
    pub operations: u64,
}

impl SummaryRow {
    /// GB/s; 0 if no time passed.
    pub fn gigabytes_per_second(&self) -> f64 {
        per_nanosecond(self.bytes as f64, self.time)
    }

    /// GOP/s; 0 if no time passed.
    pub fn gigaops_per_second(&self) -> f64 {
        per_nanosecond(self.operations as f64, self.time)
    }
}

fn per_nanosecond(amount: f64, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { amount / time.as_nanos() as f64 }
}

impl Summary {
    /// Totals these events.
    pub fn new(events: &[Event]) -> Summary {
        let mut totals = BTreeMap::new();
        for event in events {
            let row = totals.entry((&event.device, &event.name)).or_insert_with(|| SummaryRow {
                device: event.device.clone(),
                name: event.name.clone(),
                ..SummaryRow::default()
            });
            row.count += 1;
            row.time += event.time.end - event.time.start;
            row.bytes = row.bytes.saturating_add(event.bytes);
            row.operations = row.operations.saturating_add(event.operations);
        }
        let mut rows: Vec<SummaryRow> = totals.into_values().collect();
        let total = rows.iter().map(|row| row.time).sum();
        rows.iter_mut().for_each(|row| row.share = per_nanosecond(row.time.as_nanos() as f64, total));
        rows.sort_by_key(|row| std::cmp::Reverse(row.time));
        Summary(rows)
    }

    /// The rows, longest first.
    pub fn rows(&self) -> &[SummaryRow] {
        &self.0
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device_width = self.0.iter().map(|row| row.device.len()).fold("device".len(), usize::max);
        let name_width = self.0.iter().map(|row| row.name.len()).fold("op".len(), usize::max);
        write!(f, "{:device_width$}  {:name_width$}    calls         ms   share     GB/s     GOP/s", "device", "op")?;
        self.0.iter().try_for_each(|row @ SummaryRow { device, name, count, .. }| {
            write!(
                f,
                "\n{device:device_width$}  {name:name_width$} {count:8} {:10.2} {:6.1}% {:8.1} {:9.1}",
                row.time.as_secs_f64() * 1e3,
                row.share * 100.0,
                row.gigabytes_per_second(),
                row.gigaops_per_second(),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    const AWKWARD: &str = "\"blk\\0\"\n</script>\u{7} 層";

    fn events() -> Vec<Event> {
        let origin = Instant::now();
        let event = |device: &str, name: &str, [start, end]: [u64; 2]| Event {
            device: device.into(),
            name: name.into(),
            label: AWKWARD.into(),
            is_copy: name == "transfer",
            time: origin + Duration::from_millis(start)..origin + Duration::from_millis(end),
            bytes: 6_000_000,
            operations: 30_000_000,
        };
        let gpu = [("transfer", [5, 6]), ("matmul Q4_0", [6, 8]), ("matmul Q4_0", [8, 12])];
        gpu.into_iter()
            .map(|(name, time)| event("GPU0", name, time))
            .chain([event("CPU", "add F32", [12, 15])])
            .collect()
    }

    fn parsed_trace(events: &[Event]) -> Vec<serde_json::Value> {
        let mut text = Vec::new();
        write_trace(events, &mut text).unwrap();
        serde_json::from_slice::<serde_json::Value>(&text).unwrap()["traceEvents"].as_array().unwrap().clone()
    }

    #[test]
    fn a_trace_has_a_named_lane_for_each_device_and_its_copies() {
        let records = parsed_trace(&events());
        let (names, slices) = records.split_at(3);
        let lane =
            |slice: &serde_json::Value| &names.iter().find(|name| name["tid"] == slice["tid"]).unwrap()["args"]["name"];
        assert_eq!(slices.iter().map(lane).collect::<Vec<_>>(), ["GPU0 copies", "GPU0", "GPU0", "CPU"]);
        assert_eq!([&slices[0]["ts"], &slices[2]["ts"], &slices[2]["dur"]], [0.0, 3000.0, 4000.0]);
        assert_eq!(slices[1]["args"]["label"], AWKWARD);
        assert!(parsed_trace(&[]).is_empty());
    }

    #[test]
    fn a_full_disk_is_an_error() {
        assert_eq!(write_trace(&events(), &mut [0; 10][..]).unwrap_err().kind(), ErrorKind::Io);
    }

    #[test]
    fn a_summary_gives_each_ops_share_and_rates() {
        let table = "\
device  op             calls         ms   share     GB/s     GOP/s
GPU0    matmul Q4_0        2       6.00   60.0%      2.0      10.0
CPU     add F32            1       3.00   30.0%      2.0      10.0
GPU0    transfer           1       1.00   10.0%      6.0      30.0";
        assert_eq!(Summary::new(&events()).to_string(), table);
    }
}
