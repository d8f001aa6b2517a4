//! Decides once for each pair of cards whether they can copy directly.
//!
//! Some boards and virtual machines accept such a copy and lose its data, so it is tried with a pattern.

use std::sync::Arc;

use axletree_core::{Error, ErrorKind, Result};

use crate::context::Context;
use crate::driver::call;
use crate::lock;

const PATTERN_BYTES: usize = 256 << 10;
const ALREADY_ENABLED: i32 = 704;

pub(crate) fn can_copy(from: &Arc<Context>, to: &Arc<Context>) -> bool {
    if Arc::ptr_eq(from, to) {
        return true;
    }
    if !Arc::ptr_eq(&from.card.driver, &to.card.driver) || to.card.tuning.peer == 0 {
        return false;
    }
    let mut peers = lock(&to.peers);
    if let Some(&(_, works)) = peers.iter().find(|(card, _)| *card == from.card.handle) {
        return works;
    }
    let works = verify(from, to).unwrap_or_else(|error| {
        tracing::warn!("copies from {} to {} will pass through the host: {error}", from.card.name, to.card.name);
        false
    });
    peers.push((from.card.handle, works));
    works
}

fn verify(from: &Arc<Context>, to: &Arc<Context>) -> Result<bool> {
    let (driver, _entered, mut connected) = (to.driver(), to.enter()?, 0);
    // SAFETY: it writes one integer, and both contexts are retained.
    unsafe {
        call!(driver, can_access_peer(&mut connected, to.card.handle, from.card.handle))?;
        if connected == 0 {
            return Ok(false);
        }
        let code = if driver.has_contexts() {
            (driver.functions.enable_peer)(from.handle, 0)
        } else {
            (driver.functions.enable_peer_device)(from.card.handle, 0)
        };
        match code {
            ALREADY_ENABLED => {}
            code => driver.check("enable_peer", code)?,
        }
    }
    let pattern: Vec<u8> = (0..PATTERN_BYTES).map(|at| (at % 251 + 1) as u8).collect();
    let (source, target, mut arrived) =
        (from.allocate(PATTERN_BYTES)?, to.allocate(PATTERN_BYTES)?, vec![0; PATTERN_BYTES]);
    source.write(0, &pattern)?;
    target.copy(0, &source, 0, PATTERN_BYTES)?;
    target.read(0, &mut arrived)?;
    if arrived != pattern {
        return Err(Error::new(
            ErrorKind::Backend,
            "a direct copy lost its data; check the IOMMU and PCIe ACS settings",
        ));
    }
    Ok(true)
}
