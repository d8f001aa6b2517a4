//! One card: what is known of it without a context, and the context once something needs it.

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Arc, Mutex};

use axletree_core::{Error, ErrorKind, Result};

use crate::backend::Paths;
use crate::context::Context;
use crate::driver::{Driver, HIP_ARCHITECTURE_OFFSET, HipProperties, call};
use crate::tuning::Tuning;
use crate::{Vendor, compiler, lock, source};

/// Room for the static shared memory of kernels that also take dynamic.
const STATIC_SHARED_BYTES: usize = 1024;
const USUAL_SHARED_BYTES: usize = 48 << 10;

pub(crate) struct Card {
    pub(crate) driver: Arc<Driver>,
    pub(crate) handle: c_int,
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) address: Option<String>,
    /// Such as `sm_90` or `gfx1100`.
    pub(crate) architecture: String,
    /// Ten times the major version, plus the minor.
    pub(crate) capability: u32,
    pub(crate) integrated: bool,
    pub(crate) total_memory: usize,
    pub(crate) warp_size: usize,
    pub(crate) multiprocessors: usize,
    /// The dynamic shared memory that a block can have.
    pub(crate) shared_bytes: usize,
    pub(crate) tuning: Tuning,
    pub(crate) paths: Paths,
}

impl Card {
    pub(crate) fn vendor(&self) -> Vendor {
        self.driver.vendor
    }

    /// Whether it is an NVIDIA card of at least this capability.
    pub(crate) fn is_nvidia_from(&self, capability: u32) -> bool {
        self.vendor() == Vendor::Nvidia && self.capability >= capability
    }

    fn query(driver: Arc<Driver>, index: c_int, name: &str, tuning: Tuning, paths: Paths) -> Result<Card> {
        let (vendor, ids) = (driver.vendor, &driver.vendor.facts().attributes);
        let (mut handle, mut total_memory) = (0, 0);
        let (mut description, mut address, mut properties) = ([0u8; 256], [0u8; 64], HipProperties([0; 1472]));
        // SAFETY: each call writes one value, or no more text than it is told fits.
        let has_address = unsafe {
            call!(driver, device(&mut handle, index))?;
            call!(driver, device_memory(&mut total_memory, handle))?;
            call!(driver, device_name(description.as_mut_ptr().cast::<c_char>(), 255, handle))?;
            if vendor == Vendor::Amd {
                call!(driver, hip_properties(&mut properties, handle))?;
            }
            call!(driver, device_address(address.as_mut_ptr().cast::<c_char>(), 63, handle)).is_ok()
        };
        let attribute = |id| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            unsafe { call!(driver, device_attribute(&mut value, id, handle)).map(|()| value.max(0) as usize) }
        };
        let capability = (10 * attribute(ids.major)? + attribute(ids.minor)?) as u32;
        Ok(Card {
            handle,
            name: name.into(),
            description: text(&description),
            address: has_address.then(|| text(&address).to_lowercase()),
            architecture: match vendor {
                Vendor::Nvidia => format!("sm_{capability}"),
                Vendor::Amd => text(&properties.0[HIP_ARCHITECTURE_OFFSET..]),
                Vendor::MooreThreads => format!("mp_{capability}"),
            },
            capability,
            integrated: attribute(ids.integrated)? != 0,
            total_memory,
            // MUSA cards report widths up to 128, and their shuffles take any narrower one.
            warp_size: if vendor == Vendor::Amd { attribute(ids.warp_size)?.clamp(32, 64) } else { 32 },
            multiprocessors: attribute(ids.multiprocessors)?.max(1),
            shared_bytes: match attribute(ids.shared_memory)? {
                // Cards that offer no more on request may report none.
                0 => USUAL_SHARED_BYTES - STATIC_SHARED_BYTES,
                bytes => bytes.saturating_sub(STATIC_SHARED_BYTES),
            },
            tuning,
            paths,
            driver,
        })
    }

    /// Whether the card can be expected to get kernels, without compiling any.
    fn check(&self) -> Result<()> {
        if self.vendor() != Vendor::Nvidia || self.paths.kernels.is_some() {
            return compiler::Compiler::open(self.vendor(), self.paths.compiler.as_deref()).map(drop);
        }
        source::ptx_target(self.capability).map(drop).ok_or_else(|| {
            let (description, architecture, oldest) = (&self.description, &self.architecture, source::PTX_TARGETS[0]);
            let message = format_args!("{description} is {architecture}, and the kernels need sm_{oldest} or later");
            Error::new(ErrorKind::Unsupported, message)
        })
    }
}

fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

pub(crate) struct Gpu {
    pub(crate) card: Arc<Card>,
    context: Mutex<Option<Arc<Context>>>,
}

impl Gpu {
    pub(crate) fn new(driver: Arc<Driver>, index: c_int, tuning: Tuning, paths: Paths) -> Result<Arc<Gpu>> {
        let name = format!("{}{index}", driver.vendor.facts().name);
        let card = Card::query(driver, index, &name, tuning, paths).and_then(|card| card.check().map(|()| card));
        Ok(Arc::new(Gpu { card: Arc::new(card.map_err(|error| error.context(name))?), context: Mutex::default() }))
    }

    /// A failure is not remembered, since a full card may empty.
    pub(crate) fn context(&self) -> Result<Arc<Context>> {
        let mut context = lock(&self.context);
        Ok(match &*context {
            Some(context) => context.clone(),
            None => context.insert(Context::new(self.card.clone())?).clone(),
        })
    }
}
