//! Reaches a stock RPC server through ggml's RPC backend.

use std::ffi::{CStr, CString, c_char};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use axletree_core::{Error, ErrorKind, Result};

use super::api::{Api, Handle};
use super::device::StockDevice;
use super::fatal::{Gate, Subject};
use super::{declined, log};

const PATIENCE: Duration = Duration::from_secs(10);

type Add = unsafe extern "C" fn(*const c_char) -> Handle;

#[derive(Clone, Copy)]
enum Adder {
    /// Gives a registry of the server's devices.
    Server(Add),
    /// Gives the server's one device, in early builds of 0.9.
    Device(Add),
}

pub(super) fn connect(api: &Arc<Api>, registry: Handle, server: &str) -> Result<Vec<StockDevice>> {
    // SAFETY: the registry is this ggml's, and these are ggml's declarations.
    let adder = unsafe {
        (api.extension(registry, c"ggml_backend_rpc_add_server").map(Adder::Server))
            .or_else(|| api.extension(registry, c"ggml_backend_rpc_add_device").map(Adder::Device))
    };
    let adder = adder.ok_or_else(|| declined("this library is not ggml's RPC backend, libggml-rpc"))?;
    let address = resolve(server)?;
    // ggml would wait for minutes, and would not say what went wrong.
    TcpStream::connect_timeout(&address, PATIENCE)
        .map_err(|error| unreachable(format_args!("{error}; check that ggml-rpc-server is running there")))?;
    // The address is given as numbers, so that two names for one server share its one connection.
    let endpoint = CString::new(address.to_string()).expect("an address has no NUL");
    let gate = Gate::of(Subject::Server { name: server.into(), address });
    let (api, (sender, receiver)) = (api.clone(), mpsc::channel());
    std::thread::Builder::new()
        .spawn(move || sender.send(greet(&api, adder, &endpoint, gate)).is_ok())
        .map_err(unreachable)?;
    receiver.recv_timeout(PATIENCE).map_err(|_| {
        let seconds = PATIENCE.as_secs();
        unreachable(format_args!("it gave no answer in {seconds} seconds; a server takes one client at a time"))
    })?
}

/// ggml splits an address at its first colon, and speaks only IPv4.
fn resolve(server: &str) -> Result<SocketAddr> {
    let parts = server.split_once(':').and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)));
    let parts = parts.filter(|&(host, port)| !host.is_empty() && port != 0).ok_or_else(|| {
        Error::new(ErrorKind::InvalidInput, "it must be HOST:PORT, with a name or an IPv4 address as the host")
    })?;
    let mut addresses = parts.to_socket_addrs().map_err(unreachable)?;
    addresses.find(SocketAddr::is_ipv4).ok_or_else(|| unreachable("it has no IPv4 address, which ggml needs"))
}

fn greet(api: &Arc<Api>, adder: Adder, endpoint: &CStr, gate: &'static Gate) -> Result<Vec<StockDevice>> {
    let (handles, complaints) = log::with_complaints(|| {
        let _turn = gate.enter();
        // SAFETY: each takes an endpoint, and gives null or an object of this ggml's.
        unsafe {
            let (Adder::Server(add) | Adder::Device(add)) = adder;
            match (add(endpoint.as_ptr()), adder) {
                (Handle::NULL, _) => Vec::new(),
                (registry, Adder::Server(_)) => api.devices_of(registry),
                (device, Adder::Device(_)) => vec![device],
            }
        }
    });
    if handles.is_empty() {
        let (cause, version) = (complaints.first().map_or("no devices", String::as_str), api.host.version());
        return Err(unreachable(format_args!("it did not answer as a server of ggml {version} does ({cause})")));
    }
    // SAFETY: the devices are this ggml's.
    handles.into_iter().map(|device| unsafe { StockDevice::remote(api, device, gate) }).collect()
}

fn unreachable(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port() {
        assert_eq!(resolve("127.0.0.1:50052").unwrap(), SocketAddr::from(([127, 0, 0, 1], 50052)));
        for bad in ["", "127.0.0.1", ":7", "127.0.0.1:", "127.0.0.1:0", "127.0.0.1:65536", "127.0.0.1:7x", "[::1]:7"] {
            assert_eq!(resolve(bad).unwrap_err().kind(), ErrorKind::InvalidInput, "{bad}");
        }
    }
}
