//! Gives the library the names that ggml's users expect.

use std::env;

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let apple = env::var("CARGO_CFG_TARGET_VENDOR").is_ok_and(|vendor| vendor == "apple");
    if env::var_os("CARGO_CFG_UNIX").is_none() {
        return Ok(());
    }
    // Cargo allows no hyphen in a library's name, so those are links. OUT_DIR is PROFILE/build/PACKAGE/out.
    #[cfg(unix)]
    if let Some(profile) =
        env::var_os("OUT_DIR").map(std::path::PathBuf::from).as_deref().and_then(|out| out.ancestors().nth(3))
    {
        let library = if apple { "libggml_axletree.dylib" } else { "libggml_axletree.so" };
        for name in ["libggml-axletree.so", "libggml-cpu-axletree.so"] {
            match std::os::unix::fs::symlink(library, profile.join(name)) {
                Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
    }
    Ok(())
}
