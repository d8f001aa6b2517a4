//! A conversation with the user.

use std::io::{self, IsTerminal};

use axletree::Cancel;
use axletree::llm::{Message, Tokenizer};

use crate::escapes::unescape;
use crate::failure::Result;
use crate::interrupt;
use crate::keyboard::Keyboard;
use crate::output::{notice, print, status};
use crate::speaker::Speaker;
use crate::template::Template;

pub(crate) struct Chat<'a> {
    pub(crate) tokenizer: &'a Tokenizer,
    pub(crate) template: &'a Template,
    pub(crate) system_prompt: Option<Message>,
    pub(crate) reads_escapes: bool,
    pub(crate) is_single_turn: bool,
}

impl Chat<'_> {
    /// The prompt for an answer to `text`, after the `earlier` messages.
    pub(crate) fn prompt(&self, earlier: &[Message], text: &str) -> Result<Vec<u32>> {
        let messages = [self.system_prompt.as_slice(), earlier, &[Message::user(text)]].concat();
        self.template.encode(self.tokenizer, &messages)
    }

    /// Answers `first`, and then each message of standard input.
    pub(crate) fn converse(&self, mut first: Option<String>, speaker: &mut Speaker<'_>, cancel: &Cancel) -> Result {
        let mut keyboard = Keyboard::new()?;
        let survives_interrupt = io::stdin().is_terminal() && !self.is_single_turn;
        if survives_interrupt {
            interrupt::only_cancel();
            status("Type a message. Ctrl-C stops an answer, and Ctrl-D ends the chat.");
        }
        let mut earlier = Vec::new();
        loop {
            let text = match first.take() {
                Some(text) => text,
                None => match keyboard.read()? {
                    None => return Ok(()),
                    Some(text) if text.trim().is_empty() => continue,
                    Some(text) if self.reads_escapes => unescape(&text)?,
                    Some(text) => text,
                },
            };
            if survives_interrupt {
                cancel.reset();
            }
            let _held = keyboard.hold_typing();
            let mut answer = String::new();
            let is_answered = match self.answer(&mut earlier, &text, speaker, &mut answer) {
                Err(_) if survives_interrupt && cancel.is_cancelled() => {
                    cancel.reset();
                    print("\n")?;
                    notice("the answer was stopped");
                    !answer.is_empty()
                }
                outcome => outcome?,
            };
            if is_answered {
                earlier.extend([Message::user(text), Message::assistant(answer)]);
                if self.is_single_turn {
                    return Ok(());
                }
            }
        }
    }

    /// False if `text` cannot fit even alone, which must not cost the conversation.
    fn answer(
        &self,
        earlier: &mut Vec<Message>,
        text: &str,
        speaker: &mut Speaker<'_>,
        answer: &mut String,
    ) -> Result<bool> {
        let mut prompt = self.prompt(earlier, text)?;
        // A quarter of the context is kept for the answer.
        let room = speaker.context.capacity() / 4 * 3;
        if prompt.len() > room
            && let Err(error) = speaker.context.model().placement().check_prompt_len(self.prompt(&[], text)?.len())
        {
            notice(error);
            return Ok(false);
        }
        while prompt.len() > room && !earlier.is_empty() {
            notice("the context is nearly full, so the oldest exchange is forgotten");
            earlier.drain(..2);
            prompt = self.prompt(earlier, text)?;
        }
        speaker.answer(&prompt, answer).map(|()| true)
    }
}
