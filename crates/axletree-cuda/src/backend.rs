//! Finds one vendor's GPUs.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use axletree_core::{Result, Stream, backend};

use crate::driver::{Driver, call};
use crate::gpu::Gpu;
use crate::stream::CudaStream;
use crate::tuning::Tuning;
use crate::{CudaDevice, Vendor};

const MAX_DEVICES: i32 = 16;
const TUNING_VARIABLE: &str = "AXLETREE_CUDA_TUNE";

/// One vendor's GPUs. Add it to a [`Registry`](axletree_core::Registry); it does nothing until devices are listed.
pub struct CudaBackend {
    vendor: Vendor,
    paths: Paths,
    tuning: Option<String>,
    driver: OnceLock<Result<Arc<Driver>>>,
}

/// Files and folders that replace the usual ones.
#[derive(Clone, Debug, Default)]
pub(crate) struct Paths {
    pub(crate) driver: Option<PathBuf>,
    pub(crate) compiler: Option<PathBuf>,
    pub(crate) blas: Option<PathBuf>,
    pub(crate) cache: Option<PathBuf>,
    pub(crate) kernels: Option<PathBuf>,
}

impl CudaBackend {
    /// The backend for this vendor's installed libraries.
    pub fn new(vendor: Vendor) -> CudaBackend {
        let kernels = std::env::var_os("AXLETREE_CUDA_KERNELS").filter(|path| !path.is_empty()).map(PathBuf::from);
        CudaBackend { vendor, paths: Paths { kernels, ..Paths::default() }, tuning: None, driver: OnceLock::new() }
    }

    /// The backend with these files and settings, whatever the environment says.
    pub(crate) fn with(vendor: Vendor, paths: Paths, tuning: &str) -> CudaBackend {
        CudaBackend { vendor, paths, tuning: Some(tuning.into()), driver: OnceLock::new() }
    }

    /// The vendor whose GPU runs this stream, if it is one of this crate's.
    pub fn vendor_of(stream: &Stream) -> Option<Vendor> {
        stream.downcast(CudaStream::vendor)
    }

    fn driver(&self) -> Result<Arc<Driver>> {
        self.driver.get_or_init(|| Driver::open(self.vendor, self.paths.driver.as_deref()).map(Arc::new)).clone()
    }

    fn find(&self) -> Result<Vec<Result<Arc<dyn backend::Device>>>> {
        let driver = self.driver()?;
        let tuning = match &self.tuning {
            Some(text) => Tuning::parse(text)?,
            None => Tuning::parse(&std::env::var_os(TUNING_VARIABLE).unwrap_or_default().to_string_lossy())
                .map_err(|error| error.context(TUNING_VARIABLE))?,
        };
        let mut count = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(driver, device_count(&mut count))? };
        if count <= 0 {
            return Err(driver.no_device());
        }
        let device = |index| -> Result<Arc<dyn backend::Device>> {
            Ok(Arc::new(CudaDevice::new(Gpu::new(driver.clone(), index, tuning, self.paths.clone())?)))
        };
        let mut devices: Vec<_> = (0..count.min(MAX_DEVICES)).map(device).collect();
        if count > MAX_DEVICES {
            let variable = self.vendor.facts().visibility_variable;
            let message = format!("only {MAX_DEVICES} of {count} GPUs are used; choose them with {variable}");
            devices.push(Err(axletree_core::Error::new(axletree_core::ErrorKind::Unsupported, message)));
        }
        Ok(devices)
    }
}

impl backend::Backend for CudaBackend {
    fn name(&self) -> &str {
        self.vendor.facts().name
    }

    fn devices(&self) -> Vec<Result<Arc<dyn backend::Device>>> {
        self.find().unwrap_or_else(|error| vec![Err(error)])
    }

    fn features(&self) -> Vec<(String, String)> {
        let (kernels, verified) = match self.vendor {
            Vendor::Nvidia => ("embedded PTX", "on a stand-in driver, and compiled"),
            Vendor::Amd => ("compiled at first use", "on a stand-in driver, and compiled"),
            Vendor::MooreThreads => ("compiled at first use", "untested"),
        };
        vec![("kernels".into(), kernels.into()), ("verified".into(), verified.into())]
    }
}

impl std::fmt::Debug for CudaBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("CudaBackend").field(&self.vendor).finish()
    }
}
