//! A point in a stream, and what the GPU reports there.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use axletree_core::{Error, ErrorKind, Result, backend};
use wgpu::SubmissionIndex;

use crate::context::{Context, READABLE, TENSORS};
use crate::{lock, native};

const STATUS_BYTES: usize = 8;

/// Two words that a stream's kernels write: whether an index was out of range, and how many command buffers have run to
/// their end. wgpu does not say when Metal abandons one, so the count is what shows it.
pub(crate) struct Status {
    pub(crate) words: wgpu::Buffer,
    /// The command buffers that have been reported as failed.
    missing: AtomicU32,
    spare_copies: Mutex<Vec<wgpu::Buffer>>,
}

impl Status {
    pub(crate) fn new(context: &Context) -> Result<Status> {
        Ok(Status { words: context.buffer(STATUS_BYTES, TENSORS)?, missing: 0.into(), spare_copies: Mutex::default() })
    }
}

pub(crate) struct WgpuFence {
    pub(crate) submission: SubmissionIndex,
    /// Absent if nothing new has been submitted since the stream's last fence.
    report: Option<Report>,
    result: OnceLock<Result<()>>,
    pub(crate) context: Arc<Context>,
}

struct Report {
    status: Arc<Status>,
    copy: wgpu::Buffer,
    submitted: u32,
    seal: native::Seal,
}

impl WgpuFence {
    /// A fence behind everything so far, on a stream that has submitted this many command buffers of kernels.
    pub(crate) fn submit(context: &Arc<Context>, status: &Arc<Status>, submitted: u32) -> Result<WgpuFence> {
        let spare = lock(&status.spare_copies).pop();
        let copy = spare.map_or_else(|| context.buffer(STATUS_BYTES, READABLE), Ok)?;
        let copying = context.record(|encoder| {
            encoder.copy_buffer_to_buffer(&status.words, 0, &copy, 0, STATUS_BYTES as u64);
            encoder.clear_buffer(&status.words, 0, Some(4));
        })?;
        let mut seal = native::Seal::default();
        let sealing = context.record(|encoder| seal.record(&context.device, encoder))?;
        let submission = context.turn().submit([copying, sealing])?;
        let report = Some(Report { status: status.clone(), copy, submitted, seal });
        Ok(WgpuFence { submission, report, result: OnceLock::new(), context: context.clone() })
    }

    /// A fence that only waits.
    pub(crate) fn after(context: &Arc<Context>, submission: SubmissionIndex) -> WgpuFence {
        WgpuFence { submission, report: None, result: OnceLock::new(), context: context.clone() }
    }

    fn outcome(&self) -> Result<()> {
        let Some(Report { status, copy, submitted, seal }) = &self.report else {
            return self.context.wait(&self.submission);
        };
        let words =
            self.context.read_back(copy, STATUS_BYTES, &self.submission, bytemuck::pod_read_unaligned::<[u32; 2]>);
        let [bad_index, ended] = words?;
        lock(&status.spare_copies).push(copy.clone());
        if let Some(cause) = seal.failure() {
            return Err(self.context.lose(&cause));
        }
        let missing = submitted.wrapping_sub(ended);
        if missing > status.missing.swap(missing, Ordering::Relaxed) {
            let message = "the driver abandoned a command buffer, as it does when the GPU runs out of memory or time; \
                           try again with fewer layers on the GPU, or a smaller batch";
            return Err(Error::new(ErrorKind::Backend, message));
        }
        if bad_index != 0 {
            return Err(Error::new(ErrorKind::BadIndex, "a row or expert index is out of range"));
        }
        Ok(())
    }
}

impl backend::Fence for WgpuFence {
    fn wait(&self) -> Result<()> {
        self.result.get_or_init(|| self.outcome()).clone()
    }

    fn poll(&self) -> bool {
        self.result.get().is_some() || self.context.wait_for(&self.submission, Some(Duration::ZERO)).unwrap_or(true)
    }
}
