//! Repeats a call for a while after each use. macOS unwires an idle model within seconds unless residency is requested
//! again and again, and the next prompt would then wait for its pages.

use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::Duration;

/// Its thread sleeps once the beats have run out, and ends when this is dropped.
pub(crate) struct Heartbeat(Option<(SyncSender<()>, JoinHandle<()>)>);

impl Heartbeat {
    pub(crate) fn start(period: Duration, beats: u64, beat: impl Fn() + Send + 'static) -> std::io::Result<Heartbeat> {
        let (sender, renewals) = sync_channel(1);
        let thread = std::thread::Builder::new().name("axletree-residency".into()).spawn(move || {
            while renewals.recv().is_ok() {
                let mut left = beats;
                while left > 0 {
                    beat();
                    left = match renewals.recv_timeout(period) {
                        Ok(()) => beats,
                        Err(RecvTimeoutError::Timeout) => left - 1,
                        Err(RecvTimeoutError::Disconnected) => return,
                    };
                }
            }
        })?;
        Ok(Heartbeat(Some((sender, thread))))
    }

    /// Starts the count of beats anew.
    pub(crate) fn renew(&self) {
        // If it is full, a renewal is already waiting.
        self.0.iter().for_each(|(sender, _)| _ = sender.try_send(()));
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_renewal_gives_its_beats_and_dropping_ends_the_thread() {
        let (sender, beats) = std::sync::mpsc::channel();
        let heartbeat = Heartbeat::start(Duration::from_micros(1), 3, move || sender.send(()).unwrap()).unwrap();
        for _ in 0..2 {
            heartbeat.renew();
            assert_eq!(beats.iter().take(3).count(), 3);
        }
        drop(heartbeat);
        assert_eq!(beats.iter().count(), 0);
    }
}
