//! What searching for plugins adds to the start of a program.

use axletree_plugin::Plugins;

fn main() {
    divan::main();
}

#[divan::bench]
fn load_all() -> Plugins {
    let mut plugins = Plugins::new();
    plugins.load_all();
    plugins
}
