//! The chat, on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{LocalModes, tcgetattr};

use crate::support::gguf::{byte_token, number};
use crate::{Desk, Gguf};

/// Only a failure waits so long.
const PATIENCE: Duration = Duration::from_secs(120);
/// The editor switches bracketed paste on when it starts to read.
const READY: &str = "\x1b[?2004h";
const UP: &str = "\x1b[A";

struct Terminal {
    keys: File,
    screen: Receiver<Vec<u8>>,
    unread: Vec<u8>,
    child: Child,
    desk: Desk,
}

impl Terminal {
    /// The model writes only `z`. Its template fails, and shows the conversation, once a message ends in `?`.
    fn start(flags: &str, redirects_answers: bool) -> Terminal {
        let desk = Desk::new();
        Gguf::tiny().with("llama.context_length", number(1 << 16)).write(desk.0.path(), "tiny.gguf");
        let shown = "raise_exception('<' ~ messages | map(attribute='content') | join('|') ~ '>')";
        desk.write("t.jinja", format!("{{{{ {shown} if messages[-1].content.endswith('?') else 'go' }}}}"));

        let keys = File::from(openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap());
        unlockpt(&keys).unwrap();
        let (name, access) = (ptsname(&keys, Vec::new()).unwrap(), OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC);
        let side = || File::from(rustix::fs::open(&name, access, Mode::empty()).unwrap());
        let answers = if redirects_answers { File::create(desk.0.path().join("answers")).unwrap() } else { side() };
        let z = byte_token(b'z');
        let line = format!("run -m tiny.gguf -dev CPU -t 1 -c 0 --chat-template-file t.jinja -l {z}+99 {flags}");
        // It must be the controlling terminal, for Ctrl-C to be a signal.
        let mut command = desk.command_under(&["setsid", "--ctty"], &line);
        let child = command.env("TERM", "xterm").stdin(side()).stdout(answers).stderr(side()).spawn().unwrap();

        let ((sender, screen), mut output) = (mpsc::channel(), keys.try_clone().unwrap());
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while output.read(&mut bytes).is_ok_and(|len| len > 0 && sender.send(bytes[..len].to_vec()).is_ok()) {}
        });
        let mut terminal = Terminal { keys, screen, unread: Vec::new(), child, desk };
        terminal.wait_for(READY);
        terminal
    }

    /// What appeared before `text`.
    #[track_caller]
    fn wait_for(&mut self, text: &str) -> String {
        let mut searched = 0;
        loop {
            if let Some(at) = self.unread[searched..].windows(text.len()).position(|window| window == text.as_bytes()) {
                let seen: Vec<u8> = self.unread.drain(..searched + at + text.len()).collect();
                return String::from_utf8_lossy(&seen[..searched + at]).into_owned();
            }
            searched = self.unread.len().saturating_sub(text.len());
            let Ok(bytes) = self.screen.recv_timeout(PATIENCE) else {
                panic!("{text:?} did not follow {:?}", String::from_utf8_lossy(&self.unread))
            };
            self.unread.extend(bytes);
        }
    }

    fn press(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    /// Presses them, and waits for the next prompt.
    #[track_caller]
    fn say(&mut self, keys: &str) -> String {
        self.press(keys);
        self.wait_for(READY)
    }

    /// The messages that the template gets, up to one that ends in `?`.
    fn conversation(&mut self) -> Vec<String> {
        self.wait_for("invalid operation: <");
        self.wait_for(">").replace("\r\n", "\n").split('|').map(String::from).collect()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn lines_can_be_edited_recalled_pasted_and_long() {
    let (mut terminal, long) = (Terminal::start("-n 2", false), "0123456789".repeat(600));
    terminal.say("ac\x1b[Dé\r");
    terminal.say(&format!("{UP}!\r"));
    terminal.say("\x1b[200~one\rtwo\r\rthree\x1b[201~\r");
    terminal.say("up\x16\ndown\r");
    assert!(terminal.say("dropped\x03").contains("Ctrl-D"));
    terminal.say(&format!("{long}\r"));
    // A terminal that does not mark its pastes sends each line as if it were typed.
    terminal.press("first\rsecond?\r");
    let said = ["aéc", "aéc!", "one\ntwo\n\nthree", "up\ndown", &long, "first"];
    assert_eq!(terminal.conversation(), [&said.map(|text| [text, "zz"]).concat()[..], &["second?"]].concat());
}

#[test]
fn ctrl_c_stops_the_answer_and_keeps_the_conversation() {
    let mut terminal = Terminal::start("-n -1", false);
    let mut expected = Vec::new();
    for message in ["one", "two"] {
        terminal.press(&format!("{message}\r"));
        terminal.wait_for("zzz");
        assert!(terminal.say("\x03").contains("the answer was stopped"));
        expected.extend([message, "z"]);
    }
    terminal.press("three?\r");
    let mut messages = terminal.conversation();
    messages.iter_mut().filter(|text| text.starts_with("zzz")).for_each(|answer| answer.truncate(1));
    assert_eq!(messages, [&expected[..], &["three?"]].concat());
}

#[test]
fn a_long_line_typed_during_an_answer_is_whole() {
    let (mut terminal, long) = (Terminal::start("-n 500", false), "x".repeat(6000) + "?");
    terminal.press("one\r");
    terminal.wait_for("z");
    terminal.press(&format!("{long}\r"));
    assert_eq!(terminal.conversation(), ["one", &"z".repeat(500), &long]);
}

#[test]
fn ctrl_d_ends_it_with_only_answers_in_the_output_and_the_terminal_as_it_was() {
    let mut terminal = Terminal::start("-n 2 -cnv -p one", true);
    terminal.say("two\r");
    terminal.press("\x04");
    assert_eq!(terminal.child.wait().unwrap().code(), Some(0));
    assert_eq!(terminal.desk.read("answers"), b"zz\nzz\n");
    let usual = LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
    assert!(tcgetattr(&terminal.keys).unwrap().local_modes.contains(usual));
}
