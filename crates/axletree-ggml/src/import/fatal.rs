//! Knows which device is being called, in order to name it when ggml ends the process.

use std::ffi::c_char;
use std::io::Write;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use axletree_core::{Error, ErrorKind};

use super::lock;
use crate::abi::text;

type Hook = Arc<dyn Fn(&Error) + Send + Sync>;

static HOOK: Mutex<Option<Hook>> = Mutex::new(None);
static GATES: Mutex<Vec<&Gate>> = Mutex::new(Vec::new());

/// Sets what is called when a stock ggml library is about to abort the process, as it does when an RPC server dies.
///
/// The error names the device or the server. The hook may be called on any thread and must not use stock devices. It
/// may end the process its own way; if it returns, ggml aborts. Without a hook, the error is written to stderr.
pub fn on_fatal_error(hook: impl Fn(&Error) + Send + Sync + 'static) {
    *lock(&HOOK) = Some(Arc::new(hook));
}

/// What a gate stands before.
pub(super) enum Subject {
    Device(String),
    /// All of a server's devices share one socket.
    Server {
        name: String,
        address: SocketAddr,
    },
}

impl Subject {
    fn is(&self, other: &Subject) -> bool {
        match (self, other) {
            (Subject::Device(a), Subject::Device(b)) => a == b,
            (Subject::Server { address: a, .. }, Subject::Server { address: b, .. }) => a == b,
            _ => false,
        }
    }
}

/// Makes calls take turns, since few of ggml's backends may be called from two threads at once.
pub(super) struct Gate {
    subject: Subject,
    turn: Mutex<Turn>,
}

/// The right to call a device.
#[derive(Default)]
pub(super) struct Turn {
    /// How many of its buffers have been freed.
    pub(super) frees: u64,
}

impl Gate {
    /// The same gate however often a library is opened, as ggml's devices live for ever.
    pub(super) fn of(subject: Subject) -> &'static Gate {
        let mut gates = lock(&GATES);
        gates.iter().copied().find(|gate| gate.subject.is(&subject)).unwrap_or_else(|| {
            let gate = Box::leak(Box::new(Gate { subject, turn: Mutex::default() }));
            gates.push(gate);
            gate
        })
    }

    pub(super) fn enter(&self) -> MutexGuard<'_, Turn> {
        lock(&self.turn)
    }

    pub(super) fn is_remote(&self) -> bool {
        matches!(self.subject, Subject::Server { .. })
    }

    fn is_busy(&self) -> bool {
        matches!(self.turn.try_lock(), Err(TryLockError::WouldBlock))
    }
}

/// ggml's abort callback. The thread says nothing about the cause, because ggml talks to servers on threads of its own.
pub(super) unsafe extern "C" fn report(message: *const c_char) {
    // SAFETY: ggml passes a C string.
    let message = unsafe { text(message) };
    let busy: Vec<_> = lock(&GATES).iter().filter(|gate| gate.is_busy()).map(|gate| &gate.subject).collect();
    let (error, hook) = (explain(message, &busy), lock(&HOOK).clone());
    match hook {
        Some(hook) => drop(catch_unwind(AssertUnwindSafe(|| hook(&error)))),
        None => drop(writeln!(std::io::stderr(), "{error}")),
    }
}

fn explain(message: &str, busy: &[&Subject]) -> Error {
    let is_lost = message.contains("RPC server");
    let suspects = busy.iter().filter_map(|subject| match subject {
        Subject::Server { name, .. } => Some(format!("the RPC server {name}")),
        Subject::Device(device) => (!is_lost).then(|| device.clone()),
    });
    let suspects = suspects.reduce(|all, next| format!("{all} or {next}"));
    let message = if is_lost {
        let server = suspects.as_deref().unwrap_or("an RPC server");
        format!("{server} died or broke off, and ggml cannot go on without it; see its log, and start it again")
    } else {
        format!("{} failed, and ggml ends the process: {message}", suspects.as_deref().unwrap_or("a stock backend"))
    };
    Error::new(ErrorKind::DeviceLost, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_server_is_not_blamed_on_a_device_that_was_busy_too() {
        let server = Subject::Server { name: "far:7".into(), address: ([127, 0, 0, 1], 7).into() };
        let busy = [&Subject::Device("ggml:CPU".into()), &server];
        let lost = explain("ggml-rpc.cpp:1: Remote RPC server crashed or returned malformed response", &busy);
        assert!(lost.to_string().starts_with("the RPC server far:7 died"), "{lost}");
        let failed = explain("ops.cpp:2: fatal error", &busy[..1]).to_string();
        assert!(failed.starts_with("ggml:CPU failed") && failed.ends_with("ops.cpp:2: fatal error"), "{failed}");
    }
}
