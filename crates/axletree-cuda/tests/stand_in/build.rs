//! Compiles the stand-in driver. Each object is kept under a hash of what it is made from.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use axletree_cuda::tooling;

/// Unique symbols would be shared between the tests' copies of the library.
const FLAGS: &str = "-std=c++17 -fPIC -fvisibility=hidden -fno-strict-aliasing -ffp-contract=off -fcf-protection=none \
    -fno-gnu-unique -march=native";
/// Each file, with as much optimization as pays for itself.
const UNITS: [(&str, &str); 5] = [
    ("ptx/run.cpp", "-O2 -fno-math-errno -fno-trapping-math"),
    ("ptx/parse.cpp", "-O2"),
    ("simt.cpp", "-O2"),
    ("driver.cpp", "-O0"),
    ("libraries.cpp", "-O2"),
];

fn compiler() -> Command {
    let mut command = Command::new("g++");
    command.args(FLAGS.split_whitespace());
    command
}

fn output(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// Runs the command, unless it has already made a file from the same inputs.
fn cached(mut command: Command, inputs: impl Hash, folder: &Path, extension: &str) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    (FLAGS, inputs).hash(&mut hasher);
    let path = folder.join(format!("{:016x}.{extension}", hasher.finish()));
    if !path.exists() {
        output(command.arg("-o").arg(path.with_extension("unfinished")));
        std::fs::rename(path.with_extension("unfinished"), &path).unwrap();
    }
    path
}

/// The library's file, unless there is no compiler.
pub(super) fn library() -> Option<PathBuf> {
    let Ok(machine) = compiler().args(["-Q", "--help=target"]).output() else {
        assert!(std::env::var_os("CI").is_none(), "CI must install g++");
        return None;
    };
    // This crate's folder, also when another crate's tests build the stand-in.
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("axletree-cuda");
    let (own, out) = (root.join("tests/stand_in"), Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand_in"));
    std::fs::create_dir_all(&out).unwrap();
    let lock = std::fs::File::create(out.join("lock")).unwrap();
    lock.lock().unwrap();
    let modules = tooling::modules(true).into_iter().map(|(_, text)| text + "#undef FORMAT\n#undef BLOCK_LEN\n");
    std::fs::write(out.join("kernels.cpp"), format!("#include \"platform.h\"\n{}", modules.collect::<String>()))
        .unwrap();

    let object = |source: PathBuf, flags: &str| {
        let [mut preprocess, mut compile] = [compiler(), compiler()];
        for command in [&mut preprocess, &mut compile] {
            command.args(flags.split(' ')).arg("-I").arg(&own).arg("-I").arg(root.join("kernels")).arg(&source);
        }
        compile.arg("-c");
        cached(compile, (output(preprocess.args(["-E", "-P"])), flags, &machine.stdout), &out, "o")
    };
    let objects = std::thread::scope(|scope| {
        let kernels = scope.spawn(|| object(out.join("kernels.cpp"), "-O2"));
        let mut objects = UNITS.map(|(file, flags)| object(own.join(file), flags)).to_vec();
        objects.push(kernels.join().unwrap());
        objects
    });
    let mut link = compiler();
    link.arg("-shared").args(&objects);
    Some(cached(link, &objects, &out, "so"))
}
