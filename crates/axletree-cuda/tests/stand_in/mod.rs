//! Gives each test a copy of the stand-in driver.

mod build;

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::PathBuf;
use std::sync::LazyLock;

use axletree_core::{Device, Registry};
use axletree_cuda::{CudaBackend, Vendor, tooling};

/// Skips the test if there is no C++ compiler, except in CI.
macro_rules! stand_in {
    ($($name:literal = $value:expr),*) => {{
        let Some(stand_in) = $crate::stand_in::StandIn::new() else { return eprintln!("skipped: g++ is not installed") };
        $(stand_in.set($name, $value);)*
        stand_in
    }};
}
pub(crate) use stand_in;

/// Whether prompts use the tensor-core kernels, and BLAS.
pub fn fast_paths(device: &Device) -> [bool; 2] {
    tooling::fast_paths(device.downcast().unwrap()).unwrap()
}

pub struct StandIn {
    library: libloading::Library,
    pub folder: tempfile::TempDir,
}

impl StandIn {
    pub fn new() -> Option<StandIn> {
        static BUILT: LazyLock<Option<PathBuf>> = LazyLock::new(build::library);
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        std::fs::copy(BUILT.as_ref()?, folder.path().join("stand_in.so")).unwrap();
        // rocBLAS keeps its kernels beside itself.
        std::fs::create_dir_all(folder.path().join("rocblas/library")).unwrap();
        std::fs::write(folder.path().join("rocblas/library/TensileLibrary_lazy_gfx90a.dat"), "").unwrap();
        // SAFETY: it is the library that was just built.
        let library = unsafe { libloading::Library::new(folder.path().join("stand_in.so")) }.unwrap();
        Some(StandIn { library, folder })
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("stand_in.so")
    }

    pub fn cache(&self) -> PathBuf {
        self.folder.path().join("cache")
    }

    pub fn backend(&self, vendor: Vendor, tuning: &str) -> CudaBackend {
        // SAFETY: the stand-in has the functions of all three libraries.
        unsafe { tooling::backend(vendor, [(); 3].map(|()| self.path()), self.cache(), tuning) }
    }

    pub fn registry(&self, vendor: Vendor, tuning: &str) -> Registry {
        Registry::new().virtual_devices(0).with(self.backend(vendor, tuning))
    }

    /// The first NVIDIA device.
    pub fn device(&self, tuning: &str) -> Device {
        self.registry(Vendor::Nvidia, tuning).device("CUDA0").unwrap()
    }

    pub fn set(&self, name: &str, value: i64) {
        // SAFETY: this is its type in driver.cpp.
        unsafe {
            let set = self.library.get::<unsafe extern "C" fn(*const c_char, i64)>("stand_in_set").unwrap();
            set(CString::new(name).unwrap().as_ptr(), value);
        }
    }

    pub fn get(&self, name: &str) -> i64 {
        // SAFETY: this is its type in driver.cpp.
        unsafe {
            let get = self.library.get::<unsafe extern "C" fn(*const c_char) -> i64>("stand_in_get").unwrap();
            get(CString::new(name).unwrap().as_ptr())
        }
    }

    /// What the PTX interpreter last refused.
    pub fn fault(&self) -> String {
        // SAFETY: this is its type in driver.cpp, and nothing is running that could change the text.
        unsafe {
            let fault = self.library.get::<unsafe extern "C" fn() -> *const c_char>("stand_in_fault").unwrap();
            CStr::from_ptr(fault()).to_string_lossy().into_owned()
        }
    }

    /// Replaces this text in all PTX that is loaded from now on.
    pub fn plant(&self, text: &str, replacement: &str) {
        // SAFETY: this is its type in driver.cpp.
        unsafe {
            let plant = self.library.get::<unsafe extern "C" fn(*const c_char, *const c_char)>("stand_in_plant");
            plant.unwrap()(CString::new(text).unwrap().as_ptr(), CString::new(replacement).unwrap().as_ptr());
        }
    }

    /// Interprets a kernel whose parameter is the address of `words`.
    pub fn run(&self, module: &CStr, name: &str, [blocks, threads]: [u32; 2], words: &mut [u32]) -> Result<(), String> {
        type Run = unsafe extern "C" fn(*const c_char, *const c_char, u32, u32, *mut u32, usize) -> c_int;
        // SAFETY: this is its type in driver.cpp, and the interpreter stays within the words.
        let status = unsafe {
            let (run, name) = (self.library.get::<Run>("stand_in_run").unwrap(), CString::new(name).unwrap());
            run(module.as_ptr(), name.as_ptr(), blocks, threads, words.as_mut_ptr(), size_of_val(words))
        };
        if status == 0 { Ok(()) } else { Err(self.fault()) }
    }

    /// How much a counter grows during `work`.
    pub fn count(&self, name: &str, work: impl FnOnce()) -> i64 {
        let before = self.get(name);
        work();
        self.get(name) - before
    }
}
