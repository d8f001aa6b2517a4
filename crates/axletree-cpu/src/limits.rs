//! What Linux's control groups and resource limits leave to this process.

use std::path::{Path, PathBuf};

fn read(path: PathBuf) -> Option<String> {
    std::fs::read_to_string(path).ok()
}

/// The number that follows `key` on a line of `text`.
fn number_after(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

/// The folders of the process's control group and its parents, in either version of the interface.
fn groups(root: &Path, controller: &str) -> Vec<PathBuf> {
    let list = read(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut folders = Vec::new();
    for (controllers, path) in list.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')) {
        if let Some(mount) = controllers.split(',').find(|name| name.is_empty() || *name == controller) {
            let groups = Path::new(path.trim_start_matches('/')).ancestors();
            folders.extend(groups.map(|group| root.join("sys/fs/cgroup").join(mount).join(group)));
        }
    }
    folders
}

/// The tightest quota, in whole CPUs.
pub(crate) fn cpu_quota(root: &Path) -> Option<usize> {
    let in_cpus =
        |quota: &str, period: &str| quota.trim().parse::<usize>().ok()?.checked_div(period.trim().parse().ok()?);
    let of_group = |group: PathBuf| match read(group.join("cpu.max")) {
        Some(both) => both.split_once(' ').and_then(|(quota, period)| in_cpus(quota, period)),
        None => in_cpus(&read(group.join("cpu.cfs_quota_us"))?, &read(group.join("cpu.cfs_period_us"))?),
    };
    groups(root, "cpu").into_iter().filter_map(of_group).min().map(|cpus| cpus.max(1))
}

/// Each limit on memory, and what is left of it, in bytes.
pub(crate) fn memory(root: &Path) -> Vec<(u64, u64)> {
    // A group's page cache can be reclaimed, so only its anonymous memory counts as used.
    let of_group = |group: PathBuf| {
        let limit = read(group.join("memory.max")).or_else(|| read(group.join("memory.limit_in_bytes")))?;
        let stat = read(group.join("memory.stat")).unwrap_or_default();
        Some((limit.trim().parse().ok()?, number_after(&stat, "anon ").or(number_after(&stat, "total_rss "))))
    };
    let [limits, status] = ["limits", "status"].map(|file| read(root.join("proc/self").join(file)).unwrap_or_default());
    let of_process = [("Max address space", "VmSize:"), ("Max data size", "VmData:")]
        .map(|(limit, used)| Some((number_after(&limits, limit)?, number_after(&status, used).map(|kib| kib << 10))));
    let all = groups(root, "memory").into_iter().map(of_group).chain(of_process).flatten();
    all.map(|(limit, used)| (limit, limit.saturating_sub(used.unwrap_or(0)))).collect()
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// A root folder with these files.
    pub(crate) fn machine<T: AsRef<str>>(files: impl IntoIterator<Item = (T, T)>) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path.as_ref());
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text.as_ref()).unwrap();
        }
        root
    }

    #[test]
    fn the_own_group_and_its_parents_limit_memory_in_both_versions() {
        let second = machine([
            ("proc/self/cgroup", "0::/user.slice/app.scope\n"),
            ("sys/fs/cgroup/user.slice/app.scope/memory.max", "5000\n"),
            ("sys/fs/cgroup/user.slice/app.scope/memory.stat", "anon_thp 9\nanon 1200\nfile 3000\n"),
            ("sys/fs/cgroup/user.slice/memory.max", "max\n"),
        ]);
        assert_eq!(memory(second.path()), [(5000, 3800)]);
        let first = machine([
            ("proc/self/cgroup", "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n"),
            ("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 900\n"),
        ]);
        assert_eq!(memory(first.path()), [(700, 0)]);
    }

    #[test]
    fn the_address_space_is_limited_less_what_is_mapped() {
        let limits = "Max data size   unlimited   unlimited   bytes\nMax address space   1048576   unlimited   bytes\n";
        let root =
            machine([("proc/self/limits", limits), ("proc/self/status", "VmSize:\t  1000 kB\nVmData:\t 4 kB\n")]);
        assert_eq!(memory(root.path()), [(1 << 20, 24 << 10)]);
    }
}
