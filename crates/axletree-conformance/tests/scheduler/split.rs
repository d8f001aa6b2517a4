//! The row split's accounting and refusals. The conformance suite checks its results.

use axletree_conformance::{Activity, Simulator, SimulatorOptions, reference};
use axletree_core::{DType, Device, ErrorKind, Layout, Node, Op, RunOptions, Split, Support};

use crate::{Stack, simulator};

fn split_over(members: &[Simulator], shares: &[f32]) -> Split {
    let shares: Vec<(Device, f32)> =
        members.iter().map(|member| member.device().clone()).zip(shares.to_vec()).collect();
    Split::new(&shares, members[0].device()).unwrap()
}

#[test]
fn rows_follow_the_shares_and_the_accounting_is_what_is_allocated() {
    let members = ["A", "B", "C"].map(|name| Simulator::new(name, SimulatorOptions::default().alignment(8)));
    let (split, layout) = (split_over(&members, &[0.6, 0.0, 0.4]), Layout::weights(DType::Q4_K, &[256, 1000]).unwrap());
    let predicted: Vec<u64> = split.weight_bytes(&layout).unwrap().into_iter().map(|(_, bytes)| bytes).collect();
    assert_eq!(predicted.iter().map(|bytes| bytes / 144).collect::<Vec<_>>(), [608, 0, 392]);
    assert_eq!(members.each_ref().map(Simulator::peak_bytes), [0; 3]);
    let _tensor = split.buffer_type().tensor(layout).unwrap();
    assert_eq!(members.each_ref().map(Simulator::used_bytes).as_slice(), predicted);
}

#[test]
fn sixteen_members_equal_one_device_and_stay_within_the_plan() {
    let members: Vec<_> =
        (0..16).map(|n| Simulator::new(&format!("G{n}"), SimulatorOptions::default().scratch(99))).collect();
    let split = split_over(&members, &[1.0; 16]);
    let stack = Stack::of_width(512, &[split.buffer_type(); 2]);
    let plan = stack.plan(&[split.device()]);
    let planned = |member: &Simulator| {
        let own = plan.memory().into_iter().filter(|used| used.device.as_ref() == Some(member.device()));
        member.used_bytes() + own.map(|used| used.bytes).sum::<u64>()
    };
    let planned: Vec<u64> = members.iter().map(planned).collect();
    let mut session = plan.start().unwrap();
    // The staging grows twice, and the first size is then used again.
    [1, 7, 32, 1].into_iter().for_each(|tokens| stack.ports.assert_correct(&mut session, 2, tokens));
    assert_eq!(members.iter().map(Simulator::peak_bytes).collect::<Vec<_>>(), planned);
}

#[test]
fn all_members_are_at_work_before_any_is_waited_for() {
    let members = ["A", "B", "C"].map(|name| Simulator::new(name, SimulatorOptions::default().peer_copies(true)));
    let split = split_over(&members, &[1.0; 3]);
    let stack = Stack::of_width(96, &[split.buffer_type(); 3]);
    let mut session = stack.plan(&[split.device()]).start().unwrap();
    stack.ports.assert_correct(&mut session, 3, 1);
    members.iter().for_each(|member| drop(member.take_log()));
    session.run(&RunOptions::new()).unwrap();
    for log in members.each_ref().map(Simulator::take_log) {
        let queued = log.iter().take_while(|entry| !matches!(entry, Activity::Finished { .. }));
        assert!(queued.filter(|entry| matches!(entry, Activity::Run { .. })).count() >= 3, "{log:?}");
    }
}

#[test]
fn a_profile_names_the_graphs_own_nodes() {
    let members = ["A", "B"].map(simulator);
    let split = split_over(&members, &[1.0; 2]);
    let stack = Stack::new(&[split.buffer_type(); 2]);
    let mut session = stack.plan(&[split.device()]).start().unwrap();
    session.set_profiling(true);
    stack.ports.assert_correct(&mut session, 2, 3);
    let ops = session.take_events().into_iter().filter(|event| !event.is_copy);
    let wanted = ["layer 0 matmul Q8_0", "layer 0 tanh F32", "layer 1 matmul Q8_0", "layer 1 tanh F32"];
    assert_eq!(ops.map(|event| format!("{} {}", event.label, event.name)).collect::<Vec<_>>(), wanted);
}

#[test]
fn a_member_that_declines_its_share_is_named_at_planning() {
    let no_products = |node: &Node| if *node.op() == Op::MatMul { Support::No("too old".into()) } else { Support::Yes };
    let members = [simulator("A"), Simulator::new("B", SimulatorOptions::default().supports(no_products))];
    let (split, cpu) = (split_over(&members, &[1.0; 2]), reference());
    let stack = Stack::new(&[split.buffer_type()]);
    let plan = stack.plan(&[split.device(), &cpu]);
    assert_eq!(plan.fallbacks()[0].reason, "B cannot do its share, matmul(Q8_0[64, 32], F32[64, 32]): too old");
    stack.ports.assert_correct(&mut plan.start().unwrap(), 1, 2);
}

#[test]
fn what_cannot_be_split_is_refused_with_the_reason() {
    let members = ["A", "B"].map(|name| Simulator::new(name, SimulatorOptions::default().max_buffer(1000)));
    let (split, [a, b]) = (split_over(&members, &[1.0; 2]), members.each_ref().map(|member| member.device().clone()));
    let (plain, large) = (Layout::new(DType::F32, &[4]).unwrap(), Layout::weights(DType::F32, &[64, 64]).unwrap());
    assert_eq!(split.weight_bytes(&plain).unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(split.buffer_type().tensor(plain).unwrap_err().kind(), ErrorKind::Unsupported);
    assert!(split.weight_bytes(&large).unwrap_err().to_string().contains("A's share"));

    let refusal = |shares: &[(&Device, f32)]| {
        let shares: Vec<_> = shares.iter().map(|&(device, share)| (device.clone(), share)).collect();
        Split::new(&shares, &a).unwrap_err().to_string()
    };
    assert!(refusal(&[]).contains("main device"));
    assert!(refusal(&[(&b, 1.0)]).contains("main device"));
    assert!(refusal(&[(&a, 0.0), (&b, 0.0)]).contains("above zero"));
    assert!(refusal(&[(&a, 1.0), (&b, -1.0)]).contains("B's share is -1"));
    assert!(refusal(&[(&a, f32::NAN)]).contains("A's share is NaN"));
    assert!(refusal(&[(&a, 1.0), (&a, 1.0)]).contains("twice"));
    assert!(refusal(&[(&a, 1.0), (split.device(), 1.0)]).contains("itself a split"));
    assert!(refusal(&[(&a, 1.0); 17]).contains("at most 16"));
}
