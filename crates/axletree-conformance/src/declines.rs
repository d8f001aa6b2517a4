//! Pins what a backend declines, since a declined case fails nothing by itself.

use std::collections::BTreeMap;
use std::path::Path;

use crate::{Outcome, Report};

const UPDATE_VARIABLE: &str = "AXLETREE_UPDATE_DECLINED";

impl Report {
    /// Panics unless a whole suite's declined cases are those counted in `file`. With `AXLETREE_UPDATE_DECLINED=1`,
    /// writes the file instead.
    ///
    /// For the tests of Axletree's own backends, and no part of the stable interface.
    #[doc(hidden)]
    #[track_caller]
    pub fn assert_declines_as_in(&self, file: impl AsRef<Path>) {
        let (file, current) = (file.as_ref(), self.declined());
        let pinned = std::fs::read_to_string(file).unwrap_or_default();
        if pinned == current {
            return;
        }
        if std::env::var_os(UPDATE_VARIABLE).is_some_and(|value| value == "1") {
            return std::fs::write(file, current).expect("the file is in the source tree");
        }
        let only_in = |sign: char, one: &str, other: &str| -> String {
            let lines = one.lines().filter(|line| other.lines().all(|known| known != *line));
            lines.map(|line| format!("{sign} {line}\n")).collect()
        };
        panic!(
            "{} declines other cases than {} lists; if that is meant, set {UPDATE_VARIABLE}=1 and test again\n{}{}",
            self.device,
            file.display(),
            only_in('-', &pinned, &current),
            only_in('+', &current, &pinned),
        );
    }

    /// A line for each reason, with the count of its cases in each group.
    fn declined(&self) -> String {
        let mut reasons = BTreeMap::<String, BTreeMap<&str, usize>>::new();
        for case in &self.cases {
            let Outcome::Unsupported(reason) = &case.outcome else { continue };
            let group = case.name.split('/').next().unwrap_or_default();
            *reasons.entry(reason.replace(&self.device, "DEVICE")).or_default().entry(group).or_default() += 1;
        }
        let line = |(reason, groups): (&String, &BTreeMap<&str, usize>)| {
            let counts: Vec<_> = groups.iter().map(|(group, count)| format!("{group} {count}")).collect();
            format!("{reason}: {}\n", counts.join(", "))
        };
        reasons.iter().map(line).collect()
    }
}
