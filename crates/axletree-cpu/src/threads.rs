//! Chooses the default number of threads, and says why.

use std::collections::HashSet;
use std::path::Path;

use crate::{limits, os};

/// A thread count, and where it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Count {
    pub(crate) threads: usize,
    pub(crate) source: &'static str,
}

/// The most threads that can run at once, under the process's affinity and quota.
pub(crate) fn usable() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub(crate) fn default_count() -> Count {
    let portable = || {
        let all = sysinfo::System::physical_core_count().unwrap_or(usize::MAX);
        match os::fast_cores().filter(|&fast| fast > 0 && fast < all) {
            Some(fast) => Count { threads: fast, source: "performance cores" },
            None => Count { threads: usable().min(all), source: "physical cores" },
        }
    };
    let count = from_linux(Path::new("/")).unwrap_or_else(portable);
    if count.threads <= usable() { count } else { Count { threads: usable(), source: "container quota" } }
}

/// One thread for each of the fastest physical cores that the process may use, within its quota.
fn from_linux(root: &Path) -> Option<Count> {
    let read = |path: &str| std::fs::read_to_string(root.join(path)).ok();
    let allowed = allowed_cpus(root)?;
    let online = parse_list(&read("sys/devices/system/cpu/online")?)?;
    let usable: Vec<usize> = online.iter().copied().filter(|cpu| allowed.contains(cpu)).collect();
    let of_cpu = |cpu: usize, file: &str| read(&format!("sys/devices/system/cpu/cpu{cpu}/{file}"));

    // Intel lists its efficiency cores; Arm gives each core a capacity.
    let efficient = read("sys/devices/cpu_atom/cpus").and_then(|list| parse_list(&list)).unwrap_or_default();
    let capacity = |&cpu: &usize| -> usize {
        if efficient.contains(&cpu) {
            1
        } else {
            of_cpu(cpu, "cpu_capacity").and_then(|text| text.trim().parse().ok()).unwrap_or(1024)
        }
    };
    let best = usable.iter().map(capacity).max()?;
    let fast: Vec<usize> = usable.iter().copied().filter(|cpu| 3 * capacity(cpu) >= 2 * best).collect();
    let core = |&cpu: &usize| of_cpu(cpu, "topology/thread_siblings_list").unwrap_or_else(|| cpu.to_string());
    let cores = fast.iter().map(core).collect::<HashSet<_>>().len();

    Some(match limits::cpu_quota(root) {
        Some(threads) if threads < cores => Count { threads, source: "container quota" },
        _ if fast.len() < usable.len() => Count { threads: cores, source: "performance cores" },
        _ if usable.len() < online.len() => Count { threads: cores, source: "CPU affinity" },
        _ => Count { threads: cores, source: "physical cores" },
    })
}

pub(crate) fn allowed_cpus(root: &Path) -> Option<HashSet<usize>> {
    let status = std::fs::read_to_string(root.join("proc/self/status")).ok()?;
    parse_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)
}

/// Parses the kernel's `0-3,8` form.
pub(crate) fn parse_list(text: &str) -> Option<HashSet<usize>> {
    let mut cpus = HashSet::new();
    for part in text.trim().split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(cpus: usize, allowed: &str, files: impl IntoIterator<Item = (String, String)>) -> (usize, &'static str) {
        let status = ("proc/self/status".into(), format!("Name:\ttest\nCpus_allowed_list:\t{allowed}\n"));
        let online = ("sys/devices/system/cpu/online".into(), format!("0-{}\n", cpus - 1));
        let root = limits::tests::machine(files.into_iter().chain([status, online]));
        let Count { threads, source } = from_linux(root.path()).unwrap();
        (threads, source)
    }

    fn files<const N: usize>(files: [(&str, &str); N]) -> [(String, String); N] {
        files.map(|(path, text)| (path.into(), text.into()))
    }

    fn per_cpu(cpus: usize, file: &str, text: impl Fn(usize) -> String) -> Vec<(String, String)> {
        (0..cpus).map(|cpu| (format!("sys/devices/system/cpu/cpu{cpu}/{file}"), text(cpu))).collect()
    }

    #[test]
    fn sibling_threads_count_once_and_affinity_limits() {
        let siblings = || per_cpu(16, "topology/thread_siblings_list", |cpu| format!("{},{}\n", cpu % 8, cpu % 8 + 8));
        assert_eq!(count(16, "0-15", siblings()), (8, "physical cores"));
        assert_eq!(count(16, "0-2,8", siblings()), (3, "CPU affinity"));
    }

    #[test]
    fn only_the_fast_cores_of_a_hybrid_cpu_count() {
        assert_eq!(count(20, "0-19", files([("sys/devices/cpu_atom/cpus", "8-19\n")])), (8, "performance cores"));
        assert_eq!(count(20, "8-11", files([("sys/devices/cpu_atom/cpus", "8-19\n")])), (4, "CPU affinity"));
        let capacities = per_cpu(8, "cpu_capacity", |cpu| if cpu < 4 { "446\n" } else { "1024\n" }.into());
        assert_eq!(count(8, "0-7", capacities), (4, "performance cores"));
    }

    #[test]
    fn quotas_of_both_cgroup_versions_limit() {
        let second = files([
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/cpu.max", "max 100000\n"),
            ("sys/fs/cgroup/pod/cpu.max", "250000 100000\n"),
        ]);
        assert_eq!(count(64, "0-63", second), (2, "container quota"));
        let first = |quota| {
            files([
                ("proc/self/cgroup", "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n"),
                ("sys/fs/cgroup/cpu/cpu.cfs_quota_us", quota),
                ("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"),
            ])
        };
        assert_eq!(count(64, "0-63", first("50000\n")), (1, "container quota"));
        assert_eq!(count(64, "0-63", first("-1\n")), (64, "physical cores"));
    }
}
