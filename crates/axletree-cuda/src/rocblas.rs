//! Finds out whether rocBLAS has kernels for a chip. Where it has none, its first product aborts the process.

use std::path::{Path, PathBuf};

use axletree_core::{Error, ErrorKind, Result};

const FOLDER_VARIABLE: &str = "ROCBLAS_TENSILE_LIBPATH";
/// Where rocBLAS looks, from its own folder. It takes the first that exists.
const FOLDERS: [&str; 5] =
    ["../../Tensile/library", "library", "../rocblas/library", "../Tensile/library", "rocblas/library"];

/// `library` is rocBLAS's file, and `architecture` such as `gfx90a:xnack-`.
pub(crate) fn check(library: &Path, architecture: &str) -> Result<()> {
    let folder = std::env::var_os(FOLDER_VARIABLE).map_or_else(|| usual_folder(library), PathBuf::from);
    let chip = architecture.split(':').next().unwrap_or_default();
    if has_kernels(&folder, chip) {
        return Ok(());
    }
    let remedy = format_args!("install a rocBLAS that has them, or name their folder in {FOLDER_VARIABLE}");
    let message = format_args!("rocBLAS has no kernels for {chip} in {}; {remedy}", folder.display());
    Err(Error::new(ErrorKind::Unsupported, message))
}

fn usual_folder(library: &Path) -> PathBuf {
    let home = library.parent().unwrap_or(library);
    let [first @ .., last] = FOLDERS.map(|folder| home.join(folder));
    first.into_iter().find(|folder| folder.is_dir()).unwrap_or(last)
}

fn has_kernels(folder: &Path, chip: &str) -> bool {
    let folder = if folder.join(chip).is_dir() { &folder.join(chip) } else { folder };
    let starts = [format!("TensileLibrary_lazy_{chip}."), format!("TensileLibrary_{chip}.")];
    let mut names = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.any(|name| starts.iter().any(|start| name.to_string_lossy().starts_with(start)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_are_found_in_each_layout_and_only_for_their_own_chip() {
        for (file, is_found) in [
            ("rocblas/library/TensileLibrary_lazy_gfx1100.dat", true),
            ("rocblas/library/gfx1100/TensileLibrary_lazy_gfx1100.dat", true),
            ("../rocblas/library/TensileLibrary_gfx1100.dat", true),
            ("library/TensileLibrary_gfx1100.co", true),
            ("rocblas/library/TensileLibrary_lazy_gfx1101.dat", false),
            ("rocblas/library/Kernels.so-000-gfx1100.hsaco", false),
            ("TensileLibrary_lazy_gfx1100.dat", false),
        ] {
            let root = tempfile::tempdir().unwrap();
            let home = root.path().join("rocm/lib");
            std::fs::create_dir_all(&home).unwrap();
            std::fs::create_dir_all(home.join(file).parent().unwrap()).unwrap();
            std::fs::write(home.join(file), "").unwrap();
            assert_eq!(has_kernels(&usual_folder(&home.join("librocblas.so")), "gfx1100"), is_found, "{file}");
        }
    }
}
