//! Keeps a snapshot of each library's public API in `api/`, so that no change to it goes unseen.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::workspace::Workspace;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Writes nothing. Fails if the API differs from the snapshot
    #[arg(long)]
    check: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let workspace = Workspace::read()?;
    document(&workspace)?;
    let mut changed = Vec::new();
    for name in workspace.libraries() {
        let (path, current) = (workspace.workspace_root.join(format!("api/{name}.txt")), list(&workspace, name)?);
        let recorded = std::fs::read_to_string(&path).unwrap_or_default();
        if recorded != current {
            print_difference(&recorded, &current);
            changed.push(name);
            if !arguments.check {
                std::fs::write(&path, current).with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
    }
    let is_accepted = changed.is_empty() || !arguments.check;
    ensure!(is_accepted, "the API of {} changed; if that is meant, run `cargo xtask api`", changed.join(", "));
    Ok(())
}

/// Makes rustdoc's JSON for each library.
fn document(workspace: &Workspace) -> Result<()> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["doc", "--quiet", "--no-deps", "--lib", "--all-features"]);
    cargo.args(workspace.libraries().map(|name| format!("--package={name}"))).current_dir(&workspace.workspace_root);
    let status = cargo.env("RUSTDOC", workspace.workspace_root.join("scripts/rustdoc-json")).status()?;
    ensure!(status.success(), "cargo doc failed");
    Ok(())
}

/// One line for each item. Of the traits that the compiler adds by itself, only `Send` and `Sync` are promised.
fn list(workspace: &Workspace, name: &str) -> Result<String> {
    let json = workspace.target_directory.join(format!("doc/{}.json", name.replace('-', "_")));
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build();
    let api = api.context("rustdoc's JSON changes between versions; use the oldest Rust that the crates support")?;
    let is_incidental = |line: &String| {
        ["::Freeze for ", "Unpin for ", "UnwindSafe for ", "::StructuralPartialEq for "]
            .iter()
            .any(|part| line.contains(part))
    };
    Ok(api.items().map(|item| format!("{item}\n")).filter(|line| !is_incidental(line)).collect())
}

fn print_difference(recorded: &str, current: &str) {
    let [recorded, current] = [recorded, current].map(|text| text.lines().collect::<BTreeSet<_>>());
    recorded.difference(&current).for_each(|line| println!("- {line}"));
    current.difference(&recorded).for_each(|line| println!("+ {line}"));
}
