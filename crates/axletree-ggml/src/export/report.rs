//! Tells `axletree exec` what became of the plugin, a line at a time, in the file that it names.

use std::fmt::Display;
use std::io::Write;
use std::sync::Once;

pub(super) fn loaded() {
    write("loaded");
}

pub(super) fn refused(reason: impl Display) {
    write(format_args!("refused {reason}"));
}

/// Written at the first node, since a server is seldom left to end by itself.
pub(super) fn ran() {
    static FIRST: Once = Once::new();
    FIRST.call_once(|| write("ran"));
}

fn write(event: impl Display) {
    let Some(path) = std::env::var_os("AXLETREE_PLUGIN_REPORT") else { return };
    let _ = std::fs::File::options()
        .append(true)
        .open(path)
        .and_then(|mut file| file.write_all(format!("{event}\n").as_bytes()));
}
