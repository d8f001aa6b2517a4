//! The backend passes the suite for what it claims, and shares a graph with another device.

use axletree_conformance::{Outcome, Suite, reference};
use axletree_core::{DType, Graph, Layout, Op, Plan, Registry, Result, RunOptions, Unary};
use minimal_backend::Minimal;

#[test]
fn passes_the_suite() -> Result<()> {
    let device = Registry::new().with(Minimal).device("Minimal0")?;
    let report = Suite::new().run(&device);
    assert!(report.is_ok(), "{report}");
    // A backend that declined everything would fail nothing.
    for group in ["add/", "mul/", "matmul/", "buffer/", "stream/"] {
        let passed =
            report.cases().iter().filter(|case| case.name.starts_with(group) && case.outcome == Outcome::Passed);
        assert!(passed.count() >= 5, "{group}");
    }
    Ok(())
}

#[test]
fn what_it_declines_runs_elsewhere_and_is_reported() -> Result<()> {
    let device = Registry::new().with(Minimal).device("Minimal0")?;
    let matrix = device.buffer_type().tensor(Layout::weights(DType::F32, &[2, 2])?)?;
    matrix.write(&[1f32, 2.0, -3.0, -4.0])?;

    let mut graph = Graph::new();
    let (w, x) = (graph.tensor("w", &matrix)?, graph.input("x", DType::F32, [2])?);
    let product = graph.matmul(w, x)?;
    let rectified = graph.apply(Op::Unary(Unary::Relu), &[product])?;
    let y = graph.output(rectified)?;

    let plan = Plan::new(graph, &[device, reference()])?;
    assert_eq!(
        plan.fallbacks()[0].to_string(),
        "relu(F32[2]) runs on Reference, not Minimal0: it has no kernel for this op"
    );
    let mut session = plan.start()?;
    session.write(x, &[10f32, 1.0])?;
    session.run(&RunOptions::new())?;
    assert_eq!(session.to_vec::<f32>(y)?, [12.0, 0.0]);
    Ok(())
}
