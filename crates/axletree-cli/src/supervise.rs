//! Runs another program in our place, and outlives it.

#![cfg_attr(unix, expect(unsafe_code, reason = "the standard library has no signal handlers"))]

use std::io;
use std::process::Command;

/// Waits for the program, and gives its status as a shell would. It gets the signals that ask us to stop.
#[cfg(unix)]
pub(crate) fn run(command: &mut Command) -> io::Result<i32> {
    use std::ffi::{c_int, c_void};
    use std::os::unix::process::ExitStatusExt;
    use std::sync::atomic::{AtomicI32, Ordering};

    static CHILD: AtomicI32 = AtomicI32::new(0);

    extern "C" fn forward(signal: c_int, info: &libc::siginfo_t, _: *mut c_void) {
        // SAFETY: these signals come with their sender, and a handler may call `kill`.
        unsafe {
            // The terminal sends these to the child too, and llama.cpp quits at once on a second Ctrl-C.
            let is_typed = matches!(signal, libc::SIGINT | libc::SIGQUIT) && info.si_pid() == 0;
            if !is_typed && let child @ 1.. = CHILD.load(Ordering::SeqCst) {
                libc::kill(child, signal);
            }
        }
    }

    // A server must not keep its port and its memory after we are killed.
    #[cfg(target_os = "linux")]
    // SAFETY: it is one system call, which a forked child may make.
    unsafe {
        use rustix::process::{Signal, set_parent_process_death_signal};
        std::os::unix::process::CommandExt::pre_exec(command, || {
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        });
    }
    let mut child = command.spawn()?;
    CHILD.store(child.id().cast_signed(), Ordering::SeqCst);
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
        // SAFETY: zeros are an empty mask, and the handler has the type that the flag asks for.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            (action.sa_sigaction, action.sa_flags) =
                ((forward as *const ()).addr(), libc::SA_SIGINFO | libc::SA_RESTART);
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
    let status = child.wait();
    CHILD.store(0, Ordering::SeqCst);
    status.map(|status| status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
}

/// Waits for the program, and gives its status. The console sends it Ctrl-C itself.
#[cfg(not(unix))]
pub(crate) fn run(command: &mut Command) -> io::Result<i32> {
    Ok(command.status()?.code().unwrap_or(1))
}
