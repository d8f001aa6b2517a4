//! The committed header is what the source generates, and its layout never changes.

use std::path::Path;
use std::{env, fs};

use axletree_core::DType;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn generated() -> String {
    let mut config = cbindgen::Config::from_file(root().join("cbindgen.toml")).unwrap();
    let types = DType::ALL.iter().map(|dtype| {
        let (id, len, bytes) = (dtype.ggml_id(), dtype.block_len(), dtype.block_bytes());
        format!("#define AXLETREE_TYPE_{dtype} {id} // {len} in {bytes} bytes")
    });
    config.after_includes.get_or_insert_default().push_str(&types.collect::<Vec<_>>().join("\n"));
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
