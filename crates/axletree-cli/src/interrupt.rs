//! Ctrl-C.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axletree::Cancel;

use crate::failure::INTERRUPTED;
use crate::keyboard::restore_terminal;

/// How long cancelled work gets to unwind. Only a wait for the keyboard takes longer.
const GRACE: Duration = Duration::from_millis(500);

static EXIT: Mutex<()> = Mutex::new(());
static ONLY_CANCELS: AtomicBool = AtomicBool::new(false);

pub(crate) fn cancel_on_interrupt() -> Cancel {
    let cancel = Cancel::new();
    let fired = cancel.clone();
    // Without the handler, Ctrl-C still ends the process.
    let _ = ctrlc::set_handler(move || {
        let is_repeated = fired.is_cancelled();
        fired.cancel();
        if ONLY_CANCELS.load(Ordering::Relaxed) && !is_repeated {
            return;
        }
        std::thread::sleep(GRACE);
        if !fired.is_cancelled() {
            return;
        }
        let _hold = hold_exit();
        restore_terminal();
        std::process::exit(INTERRUPTED.into());
    });
    cancel
}

/// From now on, Ctrl-C leaves the process running. The caller resets the token; if it does not, a second one ends it.
pub(crate) fn only_cancel() {
    ONLY_CANCELS.store(true, Ordering::Relaxed);
}

/// Keeps Ctrl-C from ending the process while a file is being written.
pub(crate) fn hold_exit() -> MutexGuard<'static, ()> {
    EXIT.lock().unwrap_or_else(PoisonError::into_inner)
}
