//! The vendors' run-time compilers, which share one interface.

use std::ffi::{CString, c_char, c_int};
use std::path::Path;

use axletree_core::{Error, ErrorKind, Result};

use crate::Vendor;
use crate::driver::Handle;
use crate::library::Library;
use crate::source::{Module, Sources};

type Texts = *const *const c_char;
/// The functions that give the size of some output, and the output.
type Output =
    (unsafe extern "system" fn(Handle, *mut usize) -> c_int, unsafe extern "system" fn(Handle, *mut c_char) -> c_int);

pub(crate) struct Compiler {
    vendor: Vendor,
    pub(crate) version: [c_int; 2],
    create: unsafe extern "system" fn(*mut Handle, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int,
    compile: unsafe extern "system" fn(Handle, c_int, Texts) -> c_int,
    destroy: unsafe extern "system" fn(*mut Handle) -> c_int,
    log: Output,
    code: Output,
}

impl Compiler {
    pub(crate) fn open(vendor: Vendor, path: Option<&Path>) -> Result<Compiler> {
        let library = Library::open(vendor, &vendor.facts().compiler, path)?;
        let code = match vendor {
            Vendor::Nvidia => "PTX",
            Vendor::Amd => "Code",
            Vendor::MooreThreads => "FatBin",
        };
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the types are those of nvrtc.h and hiprtc.h.
        unsafe {
            let output = |name: &str| -> Result<Output> {
                Ok((library.function(&[&format!("Get{name}Size")])?, library.function(&[&format!("Get{name}")])?))
            };
            if let Ok(version) =
                library.function::<unsafe extern "system" fn(*mut c_int, *mut c_int) -> c_int>(&["Version"])
            {
                version(&mut major, &mut minor);
            }
            Ok(Compiler {
                vendor,
                version: [major, minor],
                create: library.function(&["CreateProgram"])?,
                compile: library.function(&["CompileProgram"])?,
                destroy: library.function(&["DestroyProgram"])?,
                log: output("ProgramLog")?,
                code: output(code)?,
            })
        }
    }

    /// Makes what the driver loads, for an architecture such as `sm_80` or `gfx1100`.
    pub(crate) fn compile(
        &self,
        sources: &Sources,
        module: Module,
        architecture: &str,
        warp: usize,
    ) -> Result<Vec<u8>> {
        let target = match self.vendor {
            Vendor::Nvidia => format!("--gpu-architecture={}", architecture.replace("sm_", "compute_")),
            Vendor::Amd => format!("--offload-arch={architecture}"),
            Vendor::MooreThreads => format!("--gpu-architecture={architecture}"),
        };
        let options =
            [target, "-std=c++17".into(), format!("-D{}", self.vendor.facts().define), format!("-DWARP={warp}")];
        let options = CStrings::new(options.iter().map(String::as_str))?;
        let main = CStrings::new([&*module.text(), &*format!("{}_module.cu", module.name())])?;
        let names = CStrings::new(sources.0.iter().map(|(name, _)| *name))?;
        let texts = CStrings::new(sources.0.iter().map(|(_, text)| &**text))?;
        let mut program = Handle::NULL;
        // SAFETY: the strings outlive the program, and each output's buffer has the size that was asked for.
        let (status, log, code) = unsafe {
            let read = |program, (size, get): Output| {
                let mut len = 0;
                size(program, &mut len);
                let mut bytes = vec![0u8; len + 1];
                get(program, bytes.as_mut_ptr().cast());
                bytes.truncate(len);
                bytes
            };
            let (text, name) = (main.pointers[0], main.pointers[1]);
            match (self.create)(&mut program, text, name, names.len(), texts.pointers.as_ptr(), names.pointers.as_ptr())
            {
                0 => {
                    let status = (self.compile)(program, options.len(), options.pointers.as_ptr());
                    let outputs = (status, read(program, self.log), (status == 0).then(|| read(program, self.code)));
                    (self.destroy)(&mut program);
                    outputs
                }
                status => (status, Vec::new(), None),
            }
        };
        code.filter(|code| !code.is_empty()).ok_or_else(|| {
            let (name, package) = (module.name(), self.vendor.facts().compiler.package);
            let log: String = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).chars().take(2000).collect();
            let message = format!(
                "the {name} kernels do not compile for {architecture} (error {status}); install {package}\n{log}"
            );
            Error::new(ErrorKind::Unsupported, message.trim_end())
        })
    }
}

struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<CStrings> {
        let owners = texts.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>();
        let owners = owners.map_err(|_| Error::new(ErrorKind::InvalidInput, "a kernel's source holds a zero byte"))?;
        Ok(CStrings { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners })
    }

    fn len(&self) -> c_int {
        self.pointers.len() as c_int
    }
}
