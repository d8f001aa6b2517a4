//! What Cargo says of the workspace, and the tests of its shape.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use serde::Deserialize;

#[derive(Deserialize)]
pub(crate) struct Workspace {
    pub(crate) workspace_root: PathBuf,
    pub(crate) target_directory: PathBuf,
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    publish: Option<Vec<String>>,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Target {
    kind: Vec<String>,
}

/// What a Cargo command prints. Its arguments are separated by spaces.
fn cargo(arguments: &str) -> Result<String> {
    let output =
        Command::new(env!("CARGO")).args(arguments.split(' ')).current_dir(env!("CARGO_MANIFEST_DIR")).output()?;
    ensure!(output.status.success(), "cargo {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

fn metadata<T: serde::de::DeserializeOwned>() -> Result<T> {
    Ok(serde_json::from_str(&cargo("metadata --no-deps --format-version 1")?)?)
}

impl Workspace {
    pub(crate) fn read() -> Result<Workspace> {
        metadata()
    }

    /// The names of the library crates that are published.
    pub(crate) fn libraries(&self) -> impl Iterator<Item = &str> {
        let is_library = |package: &Package| package.targets.iter().any(|target| target.kind == ["lib"]);
        let published = self.packages.iter().filter(move |package| package.publish.is_none() && is_library(package));
        published.map(|package| package.name.as_str())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::path::Path;

    use serde_json::Value;

    use super::*;

    /// A crate imports only from the floors before its own.
    const FLOORS: [&[&str]; 8] = [
        &["axletree-quant"],
        &["axletree-core"],
        &["axletree-conformance"],
        &["axletree-abi", "axletree-cpu", "axletree-cuda", "axletree-ggml", "axletree-llm", "axletree-wgpu"],
        &["axletree-plugin"],
        &["axletree"],
        &["axletree-cli", "axletree-llama-plugin"],
        &["minimal-backend", "xtask"],
    ];

    fn floor(package: &Value) -> usize {
        let name = package["name"].as_str().unwrap();
        FLOORS.iter().position(|names| names.contains(&name)).unwrap_or_else(|| panic!("{name} has no floor"))
    }

    fn packages() -> Vec<Value> {
        metadata::<Value>().unwrap()["packages"].as_array().unwrap().clone()
    }

    #[test]
    fn a_crate_imports_only_from_lower_floors() {
        for package in packages() {
            let own = floor(&package);
            for import in package["dependencies"].as_array().unwrap().iter().filter(|import| import["path"].is_string())
            {
                // A test's dependency without a version is left out of the package, so it makes no cycle there.
                let is_only_for_tests = import["kind"] == "dev" && import["req"] == "*";
                assert!(is_only_for_tests || floor(import) < own, "{} imports {}", package["name"], import["name"]);
            }
        }
    }

    #[test]
    fn a_published_crate_has_its_description_and_licences() {
        for package in packages().iter().filter(|package| package["publish"].is_null()) {
            let (name, manifest) = (&package["name"], Path::new(package["manifest_path"].as_str().unwrap()));
            for key in ["description", "license", "readme", "rust_version"] {
                assert!(package[key].is_string(), "{name} has no {key}");
            }
            for file in ["LICENSE-APACHE", "LICENSE-MIT"] {
                assert!(manifest.with_file_name(file).is_file(), "{name} has no {file}");
            }
        }
    }

    #[test]
    fn the_cpu_only_library_has_few_dependencies() {
        let tree = cargo("tree --locked -p axletree --no-default-features -e no-dev --prefix none").unwrap();
        let names = tree.lines().filter_map(|line| line.split(' ').next());
        let others: BTreeSet<&str> = names.filter(|name| !name.starts_with("axletree")).collect();
        assert!(others.len() <= 25 && !others.contains("cc"), "{others:?}");
    }
}
