//! The committed header is what the source generates, and its layout never changes.

use std::path::Path;
use std::{env, fs};

use axletree_core::description::{FIRST_PRIVATE_ID, samples};
use axletree_core::{DType, Op};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The documentation of one variant of an enum in the core's `op` module, as C comments.
fn documentation(source: &str, enumeration: &str, variant: &str) -> String {
    let lines = source.split_once(&format!("pub enum {enumeration} {{")).unwrap().1.lines();
    let is_variant = |line: &&str| line.trim().split([' ', '(', ',']).next() == Some(variant);
    let before: Vec<&str> = lines.take_while(|line| !is_variant(line)).collect();
    let comments = before.rsplit(|line| !line.starts_with("    ///")).next().unwrap().iter();
    let text: String = comments.map(|line| format!("{}\n", &line[5..])).collect();
    // Some C compilers warn of anything but ASCII.
    let plain = [
        ("[`Op::", "`"),
        ("`]", "`"),
        ("\\", ""),
        ("→", "->"),
        ("²", "^2"),
        ("³", "^3"),
        ("π", "pi"),
        ("≤", "<="),
        ("·", "."),
    ];
    plain.into_iter().fold(text, |text, (from, to)| text.replace(from, to))
}

fn ops() -> String {
    let source = fs::read_to_string(root().join("../axletree-core/src/op/mod.rs")).unwrap();
    let mut ops: Vec<Op> = samples().into_iter().map(|sample| sample.op).collect();
    ops.dedup_by_key(|op| op.description().id);
    let mut text = String::from("\n\n// The ops. Inputs in brackets are optional.");
    for op in ops.iter().filter(|op| op.description().id < FIRST_PRIVATE_ID) {
        let shown = format!("{op:?}");
        let path: Vec<&str> = shown.split([' ', '(', ')']).collect();
        text += &format!("\n\n{}", documentation(&source, "Op", path[0]));
        if matches!(op, Op::Binary(_) | Op::Unary(_) | Op::Glu(_)) {
            text += &documentation(&source, path[0], path[1]);
        }
        for (kind, names) in ["Reals", "Integers"].into_iter().zip(op.parameter_names()) {
            if !names.is_empty() {
                text += &format!("// {kind}: {}.\n", names.join(", "));
            }
        }
        text += &format!("#define AXLETREE_OP_{} {}", op.description().name.to_uppercase(), op.description().id);
    }
    text
}

fn generated() -> String {
    let mut config = cbindgen::Config::from_file(root().join("cbindgen.toml")).unwrap();
    let types = DType::ALL.iter().map(|dtype| {
        let (id, len, bytes) = (dtype.ggml_id(), dtype.block_len(), dtype.block_bytes());
        format!("#define AXLETREE_TYPE_{dtype} {id} // {len} in {bytes} bytes")
    });
    config.after_includes.get_or_insert_default().push_str(&types.collect::<Vec<_>>().join("\n"));
    config.after_includes.get_or_insert_default().push_str(&ops());
    let mut header = Vec::new();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root().join("src/raw/mod.rs"));
    builder.generate().unwrap().write(&mut header);
    // cbindgen puts no prefix before a function that is only declared.
    let header = String::from_utf8(header).unwrap();
    header
        .replace("\nextern const", "\nAXLETREE_EXPORT\nextern const")
        .replace("\nextern uint", "\nAXLETREE_EXPORT\nextern uint")
}

#[test]
fn the_header_is_current() {
    let (path, header) = (root().join("include/axletree.h"), generated());
    assert!(header.is_ascii());
    if env::var_os("AXLETREE_WRITE_HEADER").is_some() {
        fs::write(&path, &header).unwrap();
    }
    let committed = fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    assert!(committed == header, "{} is stale: run this test with AXLETREE_WRITE_HEADER=1", path.display());
}

#[cfg(all(unix, target_pointer_width = "64"))]
#[test]
fn the_layout_is_that_of_version_1_in_c_and_cpp() {
    for language in [["-xc", "-std=c11"], ["-xc++", "-std=c++11"]] {
        let mut compiler = std::process::Command::new("cc");
        compiler.args(language).args(["-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror"]);
        let output = compiler.args(["-Iinclude", "tests/layout.c"]).current_dir(root()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
