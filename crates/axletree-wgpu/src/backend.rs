//! Finds the GPUs.

use std::sync::Arc;

use axletree_core::{Error, ErrorKind, Registry, Result, Stream, backend};

use crate::card::Card;
use crate::context::Gpu;
use crate::settings::{MAX_DEVICES, Settings};
use crate::stream::WgpuStream;
use crate::{WgpuDevice, native};

/// Metal's GPUs on Apple systems, and Vulkan's on others. Add it to a [`Registry`]; it does nothing until devices are
/// listed.
#[derive(Debug, Default)]
pub struct WgpuBackend {
    /// In place of the environment's.
    pub(crate) settings: Option<Settings>,
}

impl WgpuBackend {
    /// The backend for this system.
    pub fn new() -> WgpuBackend {
        WgpuBackend::default()
    }

    /// Opens a stream on the best GPU, with no registry. A software device is never the default.
    pub fn open_default() -> Result<Stream> {
        Registry::new().with(WgpuBackend::new()).virtual_devices(1).best()?.stream()
    }

    /// Whether this crate runs the stream on Metal.
    pub fn is_metal(stream: &Stream) -> bool {
        stream.downcast(|_: &WgpuStream| native::IS_METAL) == Some(true)
    }

    fn find(&self) -> Result<Vec<Result<Arc<dyn backend::Device>>>> {
        let settings = self.settings.clone().map_or_else(Settings::from_environment, Ok)?;
        let (mut cards, mut failures) = (Vec::new(), Vec::new());
        for adapter in native::adapters()? {
            match Card::new(adapter, &settings) {
                Ok(card) => cards.push(card),
                Err(error) => failures.push(error),
            }
        }
        cards.sort_by_key(Card::kind);
        if cards.is_empty() && failures.is_empty() {
            failures.push(Error::new(ErrorKind::NotFound, "the driver lists no GPU"));
        } else if cards.len() > MAX_DEVICES {
            let message = format!("only {MAX_DEVICES} of {} GPUs are used", cards.len());
            failures.push(Error::new(ErrorKind::Unsupported, message));
        }
        let (used, sharers) = settings.virtual_devices.map_or((MAX_DEVICES, 1), |count| (1, count));
        let gpus = cards.into_iter().take(used).enumerate().map(|(index, card)| Arc::new(Gpu::new(index, card)));
        let shares = gpus.flat_map(|gpu| std::iter::repeat_n(gpu, sharers)).enumerate();
        let devices = shares.map(|(index, gpu)| -> Result<Arc<dyn backend::Device>> {
            Ok(Arc::new(WgpuDevice::new(format!("{}{index}", native::NAME), gpu, sharers as u64)))
        });
        Ok(devices.chain(failures.into_iter().map(Err)).collect())
    }
}

impl backend::Backend for WgpuBackend {
    fn name(&self) -> &str {
        native::NAME
    }

    fn devices(&self) -> Vec<Result<Arc<dyn backend::Device>>> {
        self.find().unwrap_or_else(|error| vec![Err(error)])
    }

    fn features(&self) -> Vec<(String, String)> {
        let verified = if native::IS_METAL { "compiled only; its kernels on lavapipe" } else { "on lavapipe" };
        vec![("kernels".into(), "compiled at first use".into()), ("verified".into(), verified.into())]
    }
}
