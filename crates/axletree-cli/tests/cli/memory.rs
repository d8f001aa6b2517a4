//! What a run takes, and what happens when it cannot have that.

use crate::support::gguf::{Gguf, Tensor, WIDTH, number};
use crate::{Desk, Outcome};

const RUN: &str = "run -dev CPU -t 2 -n 4 --temp 0 -c 256 -b 4 --raw -p ab -m";

fn under(desk: &Desk, limit: &str, line: &str) -> Outcome {
    let script = format!("ulimit {limit} && exec \"$@\"");
    Outcome::of(&mut desk.command_under(&["sh", "-c", &script, "sh"], line))
}

#[test]
fn mapped_weights_give_the_same_text() {
    let desk = Desk::new();
    let text = |flag: &str| desk.succeed(&format!("{RUN} tiny.gguf{flag}")).stdout;
    assert_eq!(text(" --no-repack"), text(""));
}

#[test]
fn a_model_larger_than_its_memory_is_mapped_unless_that_is_forbidden() {
    let desk = Desk::new();
    // Six matrices of 16 MiB make half as much again as the limit.
    let mut model = Gguf::tiny().with("llama.feed_forward_length", number((4 << 20) / WIDTH));
    for (_, tensor) in model.tensors.iter_mut().filter(|(_, tensor)| tensor.shape.contains(&96)) {
        let shape = tensor.shape.iter().map(|&len| if len == 96 { (4 << 20) / WIDTH } else { len }).collect();
        *tensor = Tensor { shape, type_id: 0, bytes: vec![0; 16 << 20] };
    }
    model.write(desk.0.path(), "large.gguf");
    let limit = "-d 64000";
    let mapped = under(&desk, limit, &format!("{RUN} large.gguf"));
    assert!(mapped.status == Some(0) && mapped.stderr.contains("read from the file as needed"), "{}", mapped.stderr);
    under(&desk, limit, &format!("{RUN} large.gguf --strict")).assert_failed("not enough memory");
    desk.run(&format!("{RUN} large.gguf --memory-budget 64MB")).assert_failed("not enough memory");
    desk.run(&format!("{RUN} large.gguf --memory-budget 64MB --no-repack")).assert_failed("not enough memory");
}

#[test]
fn no_limit_on_the_address_space_aborts_a_run() {
    let desk = Desk::new();
    // Below the first of these, the system cannot load the program.
    let caps = (8..).map(|mebibytes| format!("-v {}", mebibytes << 10));
    let caps = caps.skip_while(|cap| under(&desk, cap, "--version").status != Some(0));
    let outcomes: Vec<_> = caps.take(160).map(|cap| (under(&desk, &cap, &format!("{RUN} tiny.gguf")), cap)).collect();
    for (Outcome { status, stderr, .. }, cap) in &outcomes {
        assert!(*status == Some(0) || *status == Some(1) && stderr.contains("error: "), "{cap}: {status:?} {stderr}");
    }
    assert_eq!([0, 159].map(|index| outcomes[index].0.status), [Some(1), Some(0)]);
}
