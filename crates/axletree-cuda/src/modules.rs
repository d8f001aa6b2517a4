//! Loads kernels when they are first needed: from the embedded PTX, the disk cache or the compiler.

use std::collections::HashMap;
use std::ffi::CString;
use std::io::Write;
use std::path::Path;

use axletree_core::{Error, ErrorKind, Result};

use crate::Vendor;
use crate::compiler::Compiler;
use crate::driver::{FUNCTION_DYNAMIC_SHARED, Handle, call};
use crate::gpu::Card;
use crate::source::{self, Module, Sources};

#[derive(Default)]
pub(crate) struct Modules {
    /// HIP reads a module's image again when a kernel first runs, so the image is kept.
    loaded: HashMap<Module, (Handle, Vec<u8>)>,
    functions: HashMap<(Module, &'static str), Handle>,
    archives: HashMap<u32, Vec<u8>>,
}

impl Modules {
    pub(crate) fn handles(&self) -> impl Iterator<Item = Handle> {
        self.loaded.values().map(|(handle, _)| *handle)
    }

    /// A kernel, which for weights has its format's name after `name`. The card's context must be current.
    pub(crate) fn function(
        &mut self,
        card: &Card,
        module: Module,
        name: &'static str,
        takes_shared_memory: bool,
    ) -> Result<Handle> {
        if let Some(&function) = self.functions.get(&(module, name)) {
            return Ok(function);
        }
        let loaded = self.module(card, module)?;
        let full = module.format().map_or_else(|| name.to_owned(), |dtype| format!("{name}_{dtype}"));
        let (symbol, mut function) = (CString::new(&*full).unwrap_or_default(), Handle::NULL);
        // SAFETY: the module is loaded, and the name ends in a zero.
        unsafe {
            call!(card.driver, function(&mut function, loaded, symbol.as_ptr()))
                .map_err(|error| error.context(full))?;
            // HIP gives every kernel all of the shared memory unasked.
            if takes_shared_memory && card.vendor() != Vendor::Amd {
                call!(
                    card.driver,
                    set_function_attribute(function, FUNCTION_DYNAMIC_SHARED, card.shared_bytes as i32)
                )?;
            }
        }
        self.functions.insert((module, name), function);
        Ok(function)
    }

    fn module(&mut self, card: &Card, module: Module) -> Result<Handle> {
        if let Some((handle, _)) = self.loaded.get(&module) {
            return Ok(*handle);
        }
        let embedded = card.vendor() == Vendor::Nvidia && card.paths.kernels.is_none();
        let image = if embedded { self.embedded(card, module)? } else { compiled(card, module)? };
        let mut handle = Handle::NULL;
        // SAFETY: the image is whole: it is our own, the compiler's, or has passed its checksum.
        unsafe { call!(card.driver, load_module(&mut handle, image.as_ptr().cast())) }.map_err(|error| {
            error.context(format_args!("the {} kernels do not load on {}", module.name(), card.architecture))
        })?;
        self.loaded.insert(module, (handle, image));
        Ok(handle)
    }

    fn embedded(&mut self, card: &Card, module: Module) -> Result<Vec<u8>> {
        let best = source::ptx_target(card.capability).filter(|_| !module.is_for_old_cards());
        let target = best.unwrap_or(source::PTX_TARGETS[0]);
        let archive = self.archives.entry(target).or_insert_with(|| source::archive(target));
        source::entries(target, archive).find(|(known, _)| *known == module).map(|(_, text)| text.to_vec()).ok_or_else(
            || {
                let message = format_args!("this build lacks the {} kernels; run `cargo xtask kernels`", module.name());
                Error::new(ErrorKind::Backend, message)
            },
        )
    }
}

fn compiled(card: &Card, module: Module) -> Result<Vec<u8>> {
    let compiler = Compiler::open(card.vendor(), card.paths.compiler.as_deref())?;
    let sources = card.paths.kernels.as_deref().map_or_else(|| Ok(Sources::built_in()), Sources::read)?;
    let key =
        format!("{module:?} {} {} {:?} {}", card.architecture, card.warp_size, compiler.version, card.driver.version);
    let folder = card.paths.cache.clone().or_else(|| Some(dirs::cache_dir()?.join("axletree").join("kernels")));
    let path = folder.map(|folder| folder.join(format!("{}-{}.zlib", module.name(), sources.fingerprint(&key))));
    // The compressed format's checksum catches a damaged file.
    let cached = path.as_ref().and_then(|path| std::fs::read(path).ok());
    if let Some(image) = cached.and_then(|bytes| miniz_oxide::inflate::decompress_to_vec_zlib(&bytes).ok()) {
        return Ok(image);
    }
    tracing::info!("compiling the {} kernels for {}", module.name(), card.architecture);
    let image = compiler.compile(&sources, module, &card.architecture, card.warp_size)?;
    if let Some(path) = path
        && let Err(error) = store(&path, &image)
    {
        tracing::warn!("cannot write {}: {error}; these kernels will be compiled again next time", path.display());
    }
    Ok(image)
}

fn store(path: &Path, image: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&miniz_oxide::deflate::compress_to_vec_zlib(image, 1))?;
    file.persist(path).map(drop).map_err(|error| error.error)
}
