//! Puts a pool's threads on CPUs, and on a NUMA machine puts each thread's rows of the weights on its node.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Once};
use std::time::Duration;

use axletree_core::{PoolSettings, Result};

use crate::compile::Compiled;
use crate::kernels::Kernels;
use crate::ops::Step;
use crate::pool::{Pool, share_start};
use crate::{os, threads};

/// ggml's default level. It makes a worker wait a millisecond, which is longer than the pause between two tokens.
const DEFAULT_POLL: u32 = 50;
const PATIENCE_PER_POLL: Duration = Duration::from_micros(20);

/// Some CPUs, and their NUMA node if they share one of several.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Seat {
    /// Empty for any.
    cpus: Vec<usize>,
    node: Option<usize>,
}

/// A pool whose threads have taken their seats.
pub(crate) struct Team {
    pub(crate) pool: Pool,
    settings: Option<PoolSettings>,
    seats: Arc<[Seat]>,
    /// The addresses of the matrices that have been placed.
    placed: HashSet<usize>,
}

impl Team {
    pub(crate) fn new(threads: usize, settings: Option<&PoolSettings>) -> Result<Team> {
        let asked = settings.cloned().unwrap_or_default();
        let seats: Arc<[Seat]> = seats(threads, &asked, nodes(Path::new("/")), os::current_cpu()).into();
        let patience = PATIENCE_PER_POLL * asked.poll.unwrap_or(DEFAULT_POLL).min(100);
        let (shared, priority) = (seats.clone(), asked.priority);
        let set_priority = move || warn_once(if priority == 0 { Ok(()) } else { os::set_priority(priority) });
        set_priority();
        let pool = Pool::new(threads, patience, move |thread| {
            let cpus = &shared[thread].cpus;
            warn_once(if cpus.is_empty() { Ok(()) } else { os::pin(cpus).map(os::Pinned::for_good) });
            set_priority();
        })?;
        Ok(Team { pool, settings: settings.cloned(), seats, placed: HashSet::new() })
    }

    pub(crate) fn suits(&self, threads: usize, settings: Option<&PoolSettings>) -> bool {
        self.pool.threads() == threads && self.settings.as_ref() == settings
    }

    /// The calling thread is the first of the pool, but only for as long as the result lives.
    pub(crate) fn seat_caller(&self) -> Option<os::Pinned> {
        let cpus = Some(&self.seats[0].cpus).filter(|cpus| !cpus.is_empty())?;
        os::pin(cpus).map_err(|error| warn_once(Err(error))).ok()
    }

    /// Moves each matrix that is new to us. Placement only changes speed, so what cannot move stays.
    pub(crate) fn place_weights(&mut self, kernels: &Kernels, compiled: &Compiled) {
        if self.seats.iter().all(|seat| seat.node == self.seats[0].node) {
            return;
        }
        for (_, step) in &compiled.steps {
            if let Step::MatMuls(matmuls) = step
                && matmuls.parts[0].weights.layout.is_weights()
                && self.placed.insert(matmuls.parts[0].weights.data.addr())
            {
                let (pages, nodes) = page_nodes(&matmuls.weights_by_item(kernels), &self.seats, os::page_size());
                os::move_pages(&pages, &nodes);
            }
        }
    }
}

fn warn_once(result: std::io::Result<()>) {
    static WARNING: Once = Once::new();
    if let Err(error) = result {
        WARNING.call_once(|| tracing::warn!("the threads run without the CPU mask or priority asked for: {error}"));
    }
}

/// The nodes that have CPUs that the process may use, with those CPUs.
fn nodes(root: &Path) -> Vec<Seat> {
    let list = |file: &str| {
        threads::parse_list(&std::fs::read_to_string(root.join("sys/devices/system/node").join(file)).ok()?)
    };
    let allowed = threads::allowed_cpus(root).unwrap_or_default();
    let node = |node: usize| {
        let mut cpus: Vec<usize> = list(&format!("node{node}/cpulist"))?.intersection(&allowed).copied().collect();
        cpus.sort_unstable();
        (!cpus.is_empty()).then_some(Seat { cpus, node: Some(node) })
    };
    let mut nodes: Vec<Seat> = list("online").into_iter().flatten().filter_map(node).collect();
    nodes.sort_by_key(|seat| seat.node);
    nodes
}

/// With one node and no mask nothing is pinned, so that two processes never fight over a core while others idle.
fn seats(threads: usize, settings: &PoolSettings, mut nodes: Vec<Seat>, caller: Option<usize>) -> Vec<Seat> {
    if nodes.len() < 2 {
        nodes.clear();
    }
    let node_of = |cpu: usize| nodes.iter().find(|seat| seat.cpus.contains(&cpu));
    let mask = &settings.cpus;
    if settings.is_strict && !mask.is_empty() {
        let alone = |&cpu: &usize| Seat { cpus: vec![cpu], node: node_of(cpu).and_then(|seat| seat.node) };
        return mask.iter().cycle().take(threads).map(alone).collect();
    }
    let home = caller.filter(|_| settings.stays_on_node).and_then(node_of).cloned();
    let mut usable = home.map_or(nodes, |home| vec![home]);
    if !mask.is_empty() {
        usable.iter_mut().for_each(|seat| seat.cpus.retain(|cpu| mask.contains(cpu)));
    }
    // Each node gets threads in proportion to its CPUs, and neighbours in the pool share a node.
    let by_cpu: Vec<&Seat> = usable.iter().flat_map(|seat| std::iter::repeat_n(seat, seat.cpus.len())).collect();
    let anywhere = Seat { cpus: mask.clone(), node: None };
    let seat = |thread: usize| {
        by_cpu.get(thread * by_cpu.len() / threads).copied().filter(|_| threads > 1 || usable.len() == 1)
    };
    (0..threads).map(|thread| seat(thread).unwrap_or(&anywhere).clone()).collect()
}

/// The pages that start in each work item's bytes, and the node of the thread whose share holds the item.
fn page_nodes(items: &[Vec<Range<usize>>], seats: &[Seat], page: usize) -> (Vec<usize>, Vec<i32>) {
    let start = |thread| share_start(items.len(), thread, seats.len());
    let of_thread = |(thread, node): (usize, usize)| {
        let ranges = items[start(thread)..start(thread + 1)].iter().flatten();
        ranges
            .flat_map(move |bytes| (bytes.start.next_multiple_of(page)..bytes.end).step_by(page))
            .map(move |page| (page, node as i32))
    };
    seats.iter().enumerate().filter_map(|(thread, seat)| Some((thread, seat.node?))).flat_map(of_thread).unzip()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::tests::machine;

    /// Two sockets of 16 cores with sibling threads, and a node of memory alone.
    fn two_sockets(allowed: &str) -> Vec<Seat> {
        let root = machine([
            ("proc/self/status", &*format!("Cpus_allowed_list:\t{allowed}\n")),
            ("sys/devices/system/node/online", "0-2\n"),
            ("sys/devices/system/node/node0/cpulist", "0-15,32-47\n"),
            ("sys/devices/system/node/node1/cpulist", "16-31,48-63\n"),
            ("sys/devices/system/node/node2/cpulist", "\n"),
        ]);
        nodes(root.path())
    }

    fn nodes_of(seats: &[Seat]) -> Vec<Option<usize>> {
        seats.iter().map(|seat| seat.node).collect()
    }

    #[test]
    fn threads_divide_among_nodes_by_their_allowed_cpus() {
        let all = seats(64, &PoolSettings::default(), two_sockets("0-63"), None);
        assert_eq!(nodes_of(&all), [[Some(0); 32], [Some(1); 32]].concat());
        assert_eq!(all[63].cpus, (16..32).chain(48..64).collect::<Vec<_>>());
        let uneven = seats(4, &PoolSettings::default(), two_sockets("4-19"), None);
        assert_eq!(nodes_of(&uneven), [0, 0, 0, 1].map(Some));
    }

    #[test]
    fn one_node_or_one_thread_is_left_to_the_system() {
        assert_eq!(seats(3, &PoolSettings::default(), two_sockets("0-15"), None), vec![Seat::default(); 3]);
        assert_eq!(seats(1, &PoolSettings::default(), two_sockets("0-63"), None), [Seat::default()]);
    }

    #[test]
    fn the_hosts_mask_and_strategy_come_first() {
        let masked = PoolSettings { cpus: vec![1, 2, 20], ..PoolSettings::default() };
        let cpus = |seats: Vec<Seat>| seats.into_iter().map(|seat| seat.cpus).collect::<Vec<_>>();
        assert_eq!(cpus(seats(2, &masked, Vec::new(), None)), [[1, 2, 20]; 2]);
        assert_eq!(cpus(seats(3, &masked, two_sockets("0-63"), None)), [vec![1, 2], vec![1, 2], vec![20]]);
        let strict = PoolSettings { is_strict: true, ..masked };
        assert_eq!(cpus(seats(4, &strict, two_sockets("0-63"), None)), [[1], [2], [20], [1]]);
        let isolated = PoolSettings { stays_on_node: true, ..PoolSettings::default() };
        assert_eq!(nodes_of(&seats(8, &isolated, two_sockets("0-63"), Some(50))), [Some(1); 8]);
    }

    #[test]
    fn each_page_goes_once_to_the_node_whose_thread_reads_it() {
        let items: Vec<_> =
            (0..4).map(|item| [0, 600].map(|base| base + item * 150..base + item * 150 + 150).to_vec()).collect();
        let (pages, nodes) = page_nodes(&items, &seats(2, &PoolSettings::default(), two_sockets("0-63"), None), 100);
        let mut pairs: Vec<_> = pages.into_iter().zip(nodes).collect();
        pairs.sort();
        assert_eq!(pairs, (0..12).map(|page| (page * 100, page as i32 / 3 % 2)).collect::<Vec<_>>());
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn the_caller_sits_only_for_the_run() {
        let allowed = || std::thread::available_parallelism().unwrap().get();
        let (before, cpu) = (allowed(), os::current_cpu().unwrap());
        let team = Team::new(2, Some(&PoolSettings { cpus: vec![cpu], ..PoolSettings::default() })).unwrap();
        let seated = team.seat_caller();
        assert_eq!((allowed(), os::current_cpu()), (1, Some(cpu)));
        drop(seated);
        assert_eq!(allowed(), before);
    }
}
