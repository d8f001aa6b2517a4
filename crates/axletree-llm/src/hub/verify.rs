//! Tells whether a file on disk is the one that the hub has.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use axletree_core::{Cancel, Error, Result};
use ring::digest::{Context, SHA256};
use serde::de::IgnoredAny;

use super::client::Facts;
use crate::errors::io_error;
use crate::files::parse_json;
use crate::read_text;

const CHUNK_BYTES: u64 = 1 << 20;

pub(super) struct Expected {
    pub(super) facts: Facts,
    /// The bytes that were read for its header.
    pub(super) start: Vec<u8>,
}

impl Expected {
    /// How the file at `path` differs from the hub's file `name`, if it does.
    pub(super) fn fault(&self, path: &Path, name: &str, cancel: &Cancel) -> Result<Option<String>> {
        let unreadable = |error| io_error("read", path, &error);
        let mut file = File::open(path).map_err(unreadable)?;
        let len = file.metadata().map_err(unreadable)?.len();
        if let Some(size) = self.facts.size.filter(|&size| size != len) {
            return Ok(Some(format!("it has {len} bytes, not {size}")));
        }
        let mut read = |len: u64| {
            let mut bytes = Vec::with_capacity(len as usize);
            file.by_ref().take(len).read_to_end(&mut bytes).map(|_| bytes).map_err(unreadable)
        };
        let Some(expected) = &self.facts.sha256 else {
            let is_json = || read_text(path).and_then(|text| parse_json::<IgnoredAny>(&text)).is_ok();
            let is_sound =
                if name.ends_with(".json") { is_json() } else { read(self.start.len() as u64)? == self.start };
            return Ok((!is_sound).then(|| "its contents are damaged".to_owned()));
        };
        let mut hash = Context::new(&SHA256);
        for _ in 0..len.div_ceil(CHUNK_BYTES) {
            if cancel.is_cancelled() {
                return Err(Error::cancelled());
            }
            hash.update(&read(CHUNK_BYTES)?);
        }
        let actual: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok((!actual.eq_ignore_ascii_case(expected))
            .then(|| format!("its SHA-256 is {actual}, not the hub's {expected}")))
    }
}
