//! One copy of ggml in this process.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use axletree_core::{DType, Error, ErrorKind, Result};

use super::measure::{Geometry, OLLAMA_DEVICE_SLOTS};
use super::{BufferFields, BufferTable, Library, Tensor, Word};

/// `enum ggml_log_level`
#[derive(Clone, Copy)]
pub(crate) enum Level {
    Info = 2,
    Warning = 3,
    Error = 4,
}

/// Each field is the function of its name with `ggml_` before it.
macro_rules! calls {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// What it takes to drive the host's own CPU backend and buffers.
        pub(crate) struct Calls {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Calls {
            unsafe fn new(library: &Library) -> Result<Calls> {
                // SAFETY: these are ggml's declarations.
                unsafe { Ok(Calls { $($name: library.function(concat!("ggml_", stringify!($name)))?,)* }) }
            }
        }
    };
}

calls! {
    backend_reg_dev_count(Word) -> usize;
    backend_reg_dev_get(Word, usize) -> Word;
    backend_reg_get_proc_address(Word, *const c_char) -> Word;
    backend_dev_backend_reg(Word) -> Word;
    backend_dev_supports_op(Word, &Tensor) -> bool;
    backend_dev_init(Word, *const c_char) -> Word;
    backend_buft_is_host(Word) -> bool;
    backend_buffer_get_base(Word) -> *mut u8;
    backend_tensor_set(&Tensor, *const u8, usize, usize);
    backend_tensor_get(&Tensor, *mut u8, usize, usize);
    backend_graph_compute(Word, Word) -> c_int;
    backend_free(Word);
}

/// A ggml whose layout is known.
pub(crate) struct Host {
    pub(crate) geometry: Geometry,
    pub(crate) calls: Calls,
    version: String,
    /// Filled as ids are seen, because the host's tables have no bounds checks.
    dtypes: [OnceLock<Option<DType>>; 64],
    describe_op: unsafe extern "C" fn(&Tensor) -> *const c_char,
    type_name: unsafe extern "C" fn(u32) -> *const c_char,
    block_len: unsafe extern "C" fn(u32) -> i64,
    block_bytes: unsafe extern "C" fn(u32) -> usize,
    tensor_bytes: unsafe extern "C" fn(&Tensor) -> usize,
    log: unsafe extern "C" fn(c_int, *const c_char, ...),
    synchronize_event: unsafe extern "C" fn(Word),
    /// Takes a table by value, so its type depends on the geometry.
    new_buffer: unsafe extern "C" fn(),
    library: Library,
}

impl Host {
    /// # Safety
    /// Whatever the library exports under ggml's names is ggml's.
    pub(crate) unsafe fn new(library: Library) -> Result<Host> {
        // SAFETY: these are ggml's declarations, and the host keeps the library.
        unsafe {
            let version = library.function::<unsafe extern "C" fn() -> *const c_char>("ggml_version");
            let version = version.map_or("of an unknown version", |version| text(version())).to_owned();
            let unknown = |error: Error| error.context(format_args!("ggml {version} is not one that Axletree knows"));
            Ok(Host {
                geometry: Geometry::measure(&library).map_err(unknown)?,
                calls: Calls::new(&library).map_err(unknown)?,
                dtypes: std::array::from_fn(|_| OnceLock::new()),
                describe_op: library.function("ggml_op_desc").map_err(unknown)?,
                type_name: library.function("ggml_type_name").map_err(unknown)?,
                block_len: library.function("ggml_blck_size").map_err(unknown)?,
                block_bytes: library.function("ggml_type_size").map_err(unknown)?,
                tensor_bytes: library.function("ggml_nbytes").map_err(unknown)?,
                log: library.function("ggml_log_internal").map_err(unknown)?,
                synchronize_event: library.function("ggml_backend_event_synchronize").map_err(unknown)?,
                new_buffer: library.function("ggml_backend_buffer_init").map_err(unknown)?,
                version,
                library,
            })
        }
    }

    pub(crate) fn version(&self) -> &str {
        &self.version
    }

    pub(crate) fn api_version(&self) -> c_int {
        self.geometry.api_version
    }

    /// Whether it is Ollama's patched ggml.
    pub(crate) fn is_ollama(&self) -> bool {
        self.geometry.device_slots == OLLAMA_DEVICE_SLOTS
    }

    /// The device that the host computes on when no other will, if its list of devices can be seen from here.
    pub(crate) fn cpu_device(&self) -> Option<Word> {
        // SAFETY: this is ggml's declaration.
        let device = unsafe {
            self.library.function::<unsafe extern "C" fn(c_int) -> Word>("ggml_backend_dev_by_type").ok()?(
                super::device_type::CPU,
            )
        };
        (!device.is_null()).then_some(device)
    }

    /// The type of each device whose backend's name is wanted, if its list of devices can be seen from here.
    pub(crate) fn device_types(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<c_int> {
        // SAFETY: these are ggml's declarations, and each index is below the count.
        let list = || unsafe {
            let count = self.library.function::<unsafe extern "C" fn() -> usize>("ggml_backend_dev_count")?;
            let get = self.library.function::<unsafe extern "C" fn(usize) -> Word>("ggml_backend_dev_get")?;
            let name = self.library.function::<unsafe extern "C" fn(Word) -> *const c_char>("ggml_backend_reg_name")?;
            let kind = self.library.function::<unsafe extern "C" fn(Word) -> c_int>("ggml_backend_dev_type")?;
            let wanted = (0..count()).map(|index| get(index)).filter(|&device| {
                let registry = (self.calls.backend_dev_backend_reg)(device);
                !registry.is_null() && is_wanted(text(name(registry)))
            });
            Ok::<_, Error>(wanted.map(|device| kind(device)).collect())
        };
        list().unwrap_or_default()
    }

    /// # Safety
    /// `backend` is a stock CPU backend, whose context starts with its count of threads.
    pub(crate) unsafe fn cpu_threads(&self, backend: Word) -> c_int {
        // SAFETY: the context follows the measured table and the device.
        unsafe { backend.cast::<*const c_int>().add(self.geometry.backend_slots + 2).read().read() }
    }

    /// A function that only some backends have.
    ///
    /// # Safety
    /// `registry` is one of this ggml's registries, and `F` is the type of a pointer to the function.
    pub(crate) unsafe fn extension<F: Copy>(&self, registry: Word, name: &CStr) -> Option<F> {
        // SAFETY: the caller vouches for both.
        unsafe {
            let address = (self.calls.backend_reg_get_proc_address)(registry, name.as_ptr());
            (!address.is_null()).then(|| std::mem::transmute_copy(&address))
        }
    }

    pub(crate) fn is_same_as(&self, other: &Host) -> bool {
        std::ptr::fn_addr_eq(self.new_buffer, other.new_buffer)
    }

    /// Such as `MUL_MAT`; for unary ops and gates, the kind, such as `SILU` or `SWIGLU`.
    pub(crate) fn op_name(&self, tensor: &Tensor) -> &str {
        // SAFETY: the tensor is the host's, and names are constants.
        unsafe { text((self.describe_op)(tensor)) }
    }

    /// Whether the tensor's op has to run.
    pub(crate) fn is_selected(&self, tensor: &Tensor) -> bool {
        !self.geometry.selects_nodes || tensor.flags & Tensor::COMPUTE != 0
    }

    pub(crate) fn type_name(&self, tensor: &Tensor) -> &str {
        // SAFETY: the id is that of one of the host's tensors, and names are constants.
        unsafe { text((self.type_name)(tensor.type_id)) }
    }

    /// Our type with the name and block size of the tensor's.
    pub(crate) fn dtype(&self, tensor: &Tensor) -> Result<DType> {
        let id = tensor.type_id;
        let find = || {
            // SAFETY: the id is that of one of the host's tensors.
            let block = unsafe { ((self.block_len)(id) as usize, (self.block_bytes)(id)) };
            DType::from_name(self.type_name(tensor)).filter(|dtype| (dtype.block_len(), dtype.block_bytes()) == block)
        };
        self.dtypes.get(id as usize).map_or_else(find, |known| *known.get_or_init(find)).ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, format_args!("the type {} is not known", self.type_name(tensor)))
        })
    }

    /// The bytes from the tensor's first value to the end of its last, whatever its type.
    pub(crate) fn size_of(&self, tensor: &Tensor) -> usize {
        // SAFETY: the tensor is the host's.
        unsafe { (self.tensor_bytes)(tensor) }
    }

    /// Writes to wherever the host's log goes.
    pub(crate) fn log(&self, level: Level, line: &CStr) {
        // SAFETY: the format takes one string.
        unsafe { (self.log)(level as c_int, c"%s".as_ptr(), line.as_ptr()) }
    }

    /// # Safety
    /// `event` is one of the host's events.
    pub(crate) unsafe fn synchronize_event(&self, event: Word) {
        // SAFETY: the caller vouches for it.
        unsafe { (self.synchronize_event)(event) }
    }

    /// Makes a buffer object. The host has to, since it frees them with C++'s `delete`.
    pub(crate) fn new_buffer(&self, buffer_type: Word, table: &BufferTable, context: Word, size: usize) -> Word {
        #[repr(C)]
        struct Table<const SLOTS: usize>([Word; SLOTS]);
        type New<const SLOTS: usize> = unsafe extern "C" fn(Word, Table<SLOTS>, Word, usize) -> Word;
        let words = table.words(&self.geometry);
        macro_rules! with_slots {
            ($slots:literal) => {{
                // SAFETY: this is the function's type for the measured table, and it only stores its arguments.
                let new = unsafe { std::mem::transmute::<unsafe extern "C" fn(), New<$slots>>(self.new_buffer) };
                // SAFETY: as above.
                unsafe { new(buffer_type, Table(std::array::from_fn(|slot| words.get(slot))), context, size) }
            }};
        }
        match self.geometry.buffer_slots {
            9 => with_slots!(9),
            11 => with_slots!(11),
            _ => with_slots!(14),
        }
    }

    /// # Safety
    /// `buffer` is null, or one of the host's buffers that lives for `'a`.
    pub(crate) unsafe fn buffer_fields<'a>(&self, buffer: Word) -> Option<&'a BufferFields> {
        // SAFETY: the fields follow the measured table.
        (!buffer.is_null()).then(|| unsafe { &*buffer.cast::<Word>().add(self.geometry.buffer_slots).cast() })
    }

    /// The buffer type that the model loader is trying for this tensor, if it is.
    pub(crate) fn buffer_type_on_trial(&self, tensor: &Tensor) -> Option<Word> {
        self.buffer_of(tensor).filter(|buffer| buffer.is_trial()).map(|buffer| buffer.buffer_type)
    }

    /// The buffer that holds the tensor, once it has one.
    pub(crate) fn buffer_of<'a>(&self, tensor: &'a Tensor) -> Option<&'a BufferFields> {
        // SAFETY: a tensor's buffer outlives its use.
        unsafe { self.buffer_fields(tensor.root().buffer) }
    }
}

/// # Safety
/// `pointer` is null, or a C string that lives for `'a`.
pub(crate) unsafe fn text<'a>(pointer: *const c_char) -> &'a str {
    // SAFETY: the caller vouches for it.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }).and_then(|text| text.to_str().ok()).unwrap_or("?")
}
