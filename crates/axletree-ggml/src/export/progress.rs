//! What a stream has in flight, and what becomes of a failure that is found after its call has returned.
//!
//! The host's `synchronize` has no status. So such a failure turns the results that the host has asked for into NaNs,
//! and is the status of the stream's next graph.

use std::sync::{Arc, Mutex, Weak};

use axletree_core::{Error, Fence, Result, Stream, Tensor};

use super::{lock, logged};

/// No float can be taken for a result if its bytes are this.
pub(super) const NAN_BYTE: u8 = 0xff;

/// A stream's failure, until a graph has returned it.
type Unreported = Mutex<Option<Error>>;

/// A point in one stream's work.
#[derive(Clone)]
pub(super) struct Mark {
    fence: Fence,
    unreported: Arc<Unreported>,
}

impl Mark {
    /// Says whether all is well with its stream.
    pub(super) fn wait(&self) -> bool {
        let failure = logged(|| self.fence.wait()).err();
        let mut unreported = lock(&self.unreported);
        *unreported = unreported.take().or(failure);
        unreported.is_none()
    }
}

pub(super) struct Progress {
    unreported: Arc<Unreported>,
    /// The latest point of each other stream that the host counts as coming before this one's work.
    followed: Mutex<Vec<Mark>>,
    /// The host's memory that has been promised results since it last waited.
    promised: Mutex<Vec<Tensor>>,
}

impl Progress {
    /// Where `stream`, whose progress this is, and those that it follows have got to.
    pub(super) fn marks(&self, stream: &Stream) -> Vec<Mark> {
        let own = Mark { fence: stream.fence(), unreported: self.unreported.clone() };
        lock(&self.followed).iter().cloned().chain([own]).collect()
    }

    /// The core orders work by the memory that it touches, so only the host ever has to wait for these.
    pub(super) fn follow(&self, marks: Vec<Mark>) {
        let mut followed = lock(&self.followed);
        for mark in marks.into_iter().filter(|mark| !Arc::ptr_eq(&mark.unreported, &self.unreported)) {
            let is_alike = |known: &Mark| Arc::ptr_eq(&known.unreported, &mark.unreported);
            // Either of two points in flight may be the later.
            followed.retain(|known| !is_alike(known) || !known.fence.poll());
            followed.push(mark);
        }
    }

    pub(super) fn promise(&self, results: Tensor) {
        lock(&self.promised).push(results);
    }

    pub(super) fn fail(&self, error: Error) {
        lock(&self.unreported).get_or_insert(error);
    }

    /// Waits for everything, and says whether it went well.
    pub(super) fn synchronize(&self, stream: &Stream) -> bool {
        let failures = self.marks(stream).iter().filter(|mark| !mark.wait()).count();
        lock(&self.followed).clear();
        for results in lock(&self.promised).drain(..).filter(|_| failures > 0) {
            let _ = logged(|| results.fill(0, results.layout().size(), NAN_BYTE));
        }
        failures == 0
    }

    pub(super) fn take_failure(&self) -> Result<()> {
        lock(&self.unreported).take().map_or(Ok(()), |error| Err(error.context("earlier work failed")))
    }
}

/// A device's open streams.
#[derive(Default)]
pub(super) struct Streams(Mutex<Vec<Weak<Unreported>>>);

impl Streams {
    pub(super) fn add(&self) -> Progress {
        let (unreported, mut streams) = (Arc::default(), lock(&self.0));
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&unreported));
        Progress { unreported, followed: Mutex::default(), promised: Mutex::default() }
    }

    pub(super) fn any_is_open(&self) -> bool {
        lock(&self.0).iter().any(|stream| stream.strong_count() > 0)
    }

    pub(super) fn any_has_failed(&self) -> bool {
        lock(&self.0).iter().filter_map(Weak::upgrade).any(|unreported| lock(&unreported).is_some())
    }
}
