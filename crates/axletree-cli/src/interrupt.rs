//! Ctrl-C.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axletree::Cancel;

use crate::failure::INTERRUPTED;

/// How long cancelled work gets to unwind. Only a wait for the keyboard takes longer.
const GRACE: Duration = Duration::from_millis(500);

static EXIT: Mutex<()> = Mutex::new(());

pub(crate) fn cancel_on_interrupt() -> Cancel {
    let cancel = Cancel::new();
    let fired = cancel.clone();
    // Without the handler, Ctrl-C still ends the process.
    let _ = ctrlc::set_handler(move || {
        fired.cancel();
        std::thread::sleep(GRACE);
        let _hold = hold_exit();
        std::process::exit(INTERRUPTED.into());
    });
    cancel
}

/// Keeps Ctrl-C from ending the process while a file is being written.
pub(crate) fn hold_exit() -> MutexGuard<'static, ()> {
    EXIT.lock().unwrap_or_else(PoisonError::into_inner)
}
