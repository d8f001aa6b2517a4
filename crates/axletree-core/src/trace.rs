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

/// Events totalled by device and name. It displays as a table, longest first.
#[derive(Clone, Debug)]
pub struct Summary(Vec<((String, String), Total)>);

#[derive(Clone, Debug, Default)]
struct Total {
    count: u64,
    time: Duration,
    bytes: f64,
    operations: f64,
}

fn per_nanosecond(amount: f64, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { amount / time.as_nanos() as f64 }
}

impl Summary {
    /// Totals these events.
    pub fn new(events: &[Event]) -> Summary {
        let mut totals = BTreeMap::<_, Total>::new();
        for event in events {
            let total = totals.entry((&event.device, &event.name)).or_default();
            total.count += 1;
            total.time += event.time.end - event.time.start;
            total.bytes += event.bytes as f64;
            total.operations += event.operations as f64;
        }
        let mut rows: Vec<_> =
            totals.into_iter().map(|((device, name), total)| ((device.clone(), name.clone()), total)).collect();
        rows.sort_by_key(|(_, total)| std::cmp::Reverse(total.time));
        Summary(rows)
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device_width = self.0.iter().map(|((device, _), _)| device.len()).fold("device".len(), usize::max);
        let name_width = self.0.iter().map(|((_, name), _)| name.len()).fold("op".len(), usize::max);
        let whole = self.0.iter().map(|(_, total)| total.time).sum();
        write!(f, "{:device_width$}  {:name_width$}    calls         ms   share     GB/s     GOP/s", "device", "op")?;
        self.0.iter().try_for_each(|((device, name), Total { count, time, bytes, operations })| {
            write!(
                f,
                "\n{device:device_width$}  {name:name_width$} {count:8} {:10.2} {:6.1}% {:8.1} {:9.1}",
                time.as_secs_f64() * 1e3,
                per_nanosecond(time.as_nanos() as f64, whole) * 100.0,
                per_nanosecond(*bytes, *time),
                per_nanosecond(*operations, *time),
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
