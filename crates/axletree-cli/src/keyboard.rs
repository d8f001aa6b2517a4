//! Reads a chat's messages: with line editing and history at a terminal, and otherwise a line at a time.

use std::io::{self, IsTerminal, Write};

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::failure::{Failure, Result};
use crate::output::{notice, status};

/// Terminals that cannot move their cursor. rustyline would print its prompt among the results there.
const PLAIN_TERMINALS: [&str; 3] = ["dumb", "cons25", "emacs"];
/// Where Linux cuts a line that it edits itself.
const TERMINAL_LINE_BYTES: usize = 4095;

pub(crate) struct Keyboard {
    editor: Option<DefaultEditor>,
}

impl Keyboard {
    pub(crate) fn new() -> Result<Keyboard> {
        let is_plain = std::env::var("TERM").is_ok_and(|name| PLAIN_TERMINALS.contains(&&*name.to_lowercase()));
        // The terminal itself gets the prompt and the echo, even if the answers go to a file.
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
        let editor = (io::stdin().is_terminal() && !is_plain).then(|| DefaultEditor::with_config(config));
        Ok(Keyboard { editor: editor.transpose().map_err(failure)? })
    }

    /// `None` at the end of the input.
    pub(crate) fn read(&mut self) -> Result<Option<String>> {
        status("");
        let Some(editor) = &mut self.editor else { return read_plainly() };
        loop {
            match editor.readline("> ") {
                Ok(message) => return Ok(Some(message)),
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Interrupted) => status("Ctrl-D ends the chat."),
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    notice("that was not UTF-8, so the line is dropped; check the terminal's encoding");
                }
                Err(error) => return Err(failure(error)),
            }
        }
    }

    /// Until the result is dropped, a long line that is typed ahead is kept whole for the next [`Self::read`].
    pub(crate) fn hold_typing(&self) -> Option<HeldTyping> {
        self.editor.as_ref().map(|_| {
            #[cfg(unix)]
            line_mode::leave();
            HeldTyping(())
        })
    }
}

pub(crate) struct HeldTyping(());

impl Drop for HeldTyping {
    fn drop(&mut self) {
        restore_terminal();
    }
}

/// Undoes [`Keyboard::hold_typing`].
pub(crate) fn restore_terminal() {
    #[cfg(unix)]
    line_mode::restore();
}

fn read_plainly() -> Result<Option<String>> {
    let _ = write!(io::stderr(), "> ");
    let line = io::stdin().lines().next().transpose()?;
    if line.as_ref().is_some_and(|line| line.len() == TERMINAL_LINE_BYTES) && io::stdin().is_terminal() {
        notice(format_args!("this terminal cuts a line at {TERMINAL_LINE_BYTES} bytes; give a longer one with -f"));
    }
    Ok(line)
}

fn failure(error: ReadlineError) -> Failure {
    Failure::Error(format!("cannot read from the terminal: {error}"))
}

/// In line mode, the terminal drops what does not fit its buffer. Out of it, the writer waits.
#[cfg(unix)]
mod line_mode {
    use std::io;
    use std::sync::{Mutex, PoisonError};

    use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};

    static SAVED: Mutex<Option<Termios>> = Mutex::new(None);

    pub(super) fn leave() {
        let Ok(mut settings) = tcgetattr(io::stdin()) else { return };
        *SAVED.lock().unwrap_or_else(PoisonError::into_inner) = Some(settings.clone());
        // The editor shows the typing once it takes over.
        settings.local_modes.remove(LocalModes::ICANON | LocalModes::ECHO);
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &settings);
    }

    pub(super) fn restore() {
        if let Some(settings) = SAVED.lock().unwrap_or_else(PoisonError::into_inner).take() {
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, &settings);
        }
    }
}
