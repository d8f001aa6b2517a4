//! The builds of llama.cpp that `scripts/setup-plugin-tests` has set up, and RPC servers on loopback.

use std::env;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

/// The folder that a variable names, or `None` with a report of the skip.
pub fn tools(variable: &str, script: &str) -> Option<PathBuf> {
    let folder = env::var_os(variable).map(PathBuf::from);
    if folder.is_none() {
        assert!(env::var_os("CI").is_none(), "set {variable} to what scripts/{script} prints");
        eprintln!("skipped: {variable} is not set; see scripts/{script}");
    }
    folder
}

#[derive(Clone, Debug)]
pub struct Build(pub PathBuf);

pub fn builds() -> Vec<Build> {
    let Some(folder) = tools("AXLETREE_PLUGIN_FIXTURES", "setup-plugin-tests") else { return Vec::new() };
    let mut paths: Vec<_> = folder.join("hosts").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty());
    paths.sort();
    paths.into_iter().map(Build).collect()
}

/// The builds that have a backend. For RPC all do, since the others are given a stand-in.
pub fn builds_with(backend: &str) -> Vec<Build> {
    let (found, others): (Vec<_>, Vec<_>) = builds().into_iter().partition(|build| build.library(backend).exists());
    if found.is_empty() && !others.is_empty() {
        assert!(env::var_os("CI").is_none(), "no build has the {backend} backend");
        eprintln!("skipped: no build has the {backend} backend");
    }
    found
}

/// Stock threads that spin while they wait would starve the tests beside them.
pub fn command(program: impl Into<PathBuf>) -> Command {
    let mut command = Command::new(program.into());
    command.env_remove("GGML_BACKEND_PATH").env_remove("AXLETREE_BACKEND_PATH").env("OMP_WAIT_POLICY", "passive");
    command.stdin(Stdio::null());
    command
}

/// Makes lavapipe the one device of ggml's Vulkan backend, which passes over it unless told. That backend's
/// cooperative-matrix shaders give NaN there for some shapes, so they are turned off.
pub fn lavapipe() -> Option<[(&'static str, PathBuf); 3]> {
    let driver = tools("AXLETREE_VULKAN_TOOLS", "install-vulkan-tools")?.join("share/vulkan/icd.d/lvp_icd.x86_64.json");
    Some([
        ("VK_DRIVER_FILES", driver),
        ("GGML_VK_VISIBLE_DEVICES", "0".into()),
        ("GGML_VK_DISABLE_COOPMAT", "1".into()),
    ])
}

impl Build {
    pub fn library(&self, backend: &str) -> PathBuf {
        let folder = if backend == "rpc" && self.server_program().is_none() { "stand-in" } else { "lib" };
        self.0.join(folder).join(format!("libggml-{backend}.so"))
    }

    pub fn server_program(&self) -> Option<PathBuf> {
        Some(self.0.join("bin/ggml-rpc-server")).filter(|program| program.exists())
    }

    /// A stock server, or for the stand-in a socket that only listens.
    pub fn server(&self) -> Server {
        self.server_program().map_or_else(Server::silent, |program| Server::start(&mut command(program)))
    }
}

/// It dies when it is dropped.
pub struct Server {
    pub address: String,
    listener: Option<TcpListener>,
    process: Option<Child>,
}

impl Server {
    pub fn silent() -> Server {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        Server { address: listener.local_addr().unwrap().to_string(), listener: Some(listener), process: None }
    }

    pub fn start(program: &mut Command) -> Server {
        let mut server = Server::silent();
        let address: SocketAddr = server.listener.take().unwrap().local_addr().unwrap();
        program.args(["-t", "1", "-H", "127.0.0.1", "-p", &address.port().to_string()]).stdout(Stdio::null());
        let process = server.process.insert(program.spawn().unwrap());
        while TcpStream::connect(address).is_err() {
            assert!(process.try_wait().unwrap().is_none(), "the server did not start");
            std::thread::sleep(Duration::from_millis(20));
        }
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }
}
