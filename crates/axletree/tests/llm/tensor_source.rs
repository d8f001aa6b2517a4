//! Tensors by name, for graphs of one's own.

use axletree::llm::TensorSource;
use axletree::{DType, ErrorKind, Graph, Plan, RunOptions};
use tempfile::TempDir;

use crate::support::gguf::{Gguf, WIDTH, text};
use crate::support::{assert_close, assert_error, fixtures, registry};

#[test]
fn a_matrix_of_an_unknown_architecture_runs_in_a_graph() {
    let (folder, model) = (TempDir::new().unwrap(), Gguf::tiny().with("general.architecture", text("mine")));
    let source = TensorSource::open(model.write(folder.path(), "mine.gguf")).unwrap();
    assert!(source.names().eq(model.tensors.keys()));

    let (cpu, name) = (registry(&[]).device("CPU").unwrap(), "blk.0.ffn_up.weight");
    assert_eq!(source.layout(name).unwrap().shape(), [WIDTH, 96, 1, 1]);
    let values: Vec<f32> = source.load(name, cpu.buffer_type()).unwrap().to_vec().unwrap();
    assert_eq!(Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes())), model.tensors[name].bytes);

    let mut graph = Graph::new();
    let matrix = graph.tensor(name, &source.load_weights(name, cpu.buffer_type()).unwrap()).unwrap();
    let x = graph.input("x", DType::F32, [WIDTH]).unwrap();
    let sums = graph.matmul(matrix, x).and_then(|product| graph.output(product)).unwrap();
    let mut session = Plan::new(graph, std::slice::from_ref(&cpu)).unwrap().start().unwrap();
    session.write(x, &[1f32; WIDTH]).and_then(|()| session.run(&RunOptions::new())).unwrap();
    assert_close(
        &session.to_vec(sums).unwrap(),
        &Vec::from_iter(values.chunks(WIDTH).map(|row| row.iter().sum())),
        1e-5,
    );

    let mistyped = source.load("blk.1.ffn_upp.weight", cpu.buffer_type());
    assert_error(mistyped, ErrorKind::NotFound, &["ffn_upp", "blk.1.ffn_up.weight"]);
}

#[test]
fn safetensors_keep_their_own_names_and_types() {
    let Some(folder) = fixtures().map(|folder| folder.join("minilm")) else { return };
    for path in [folder.join("model.safetensors"), folder] {
        let source = TensorSource::open(path).unwrap();
        assert_eq!(source.layout("encoder.layer.0.intermediate.dense.weight").unwrap().shape(), [384, 1536, 1, 1]);
        let positions = source.load("embeddings.position_ids", &axletree::BufferType::host()).unwrap();
        assert!(positions.to_vec::<i64>().unwrap().into_iter().eq(0..512));
    }
}
