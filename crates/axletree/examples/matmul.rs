//! A matrix product on the best device.

use axletree::{DType, Graph, Layout, Plan, RunOptions};

fn main() -> axletree::Result<()> {
    let device = axletree::registry().best()?;
    // Shapes are innermost first: three rows of two columns.
    let matrix = device.buffer_type().tensor(Layout::weights(DType::F32, &[2, 3])?)?;
    matrix.write(&[1f32, 2., 3., 4., 5., 6.])?;

    let mut graph = Graph::new();
    let weights = graph.tensor("matrix", &matrix)?;
    let x = graph.input("x", DType::F32, [2])?;
    let product = graph.matmul(weights, x)?;
    let product = graph.output(product)?;

    let mut session = Plan::new(graph, std::slice::from_ref(&device))?.start()?;
    session.set_strict_inputs(true);
    session.write(x, &[10f32, 1.])?;
    session.run(&RunOptions::new())?;
    let result: Vec<f32> = session.to_vec(product)?;
    println!("{}: {result:?}", device.name());
    assert_eq!(result, [12., 34., 56.]);
    Ok(())
}
