//! Tensors by name, for graphs of one's own.

use std::path::Path;

use axletree_core::{BufferType, Cancel, Layout, Result, Tensor};

use crate::errors::not_found;
use crate::files::{Disk, Source};
use crate::stored::{StoredTensor, StoredTensors};
use crate::{checkpoint, gguf};

/// The tensors of a GGUF file or a safetensors checkpoint of any architecture, under the names that they have there.
///
/// Its files are memory-mapped, so other programs must not change them while it exists.
#[derive(Clone, Debug)]
pub struct TensorSource(StoredTensors);

impl TensorSource {
    /// Opens a GGUF file or any shard of one, a safetensors file, or a checkpoint's folder. It reads only headers.
    pub fn open(path: impl AsRef<Path>) -> Result<TensorSource> {
        let path = path.as_ref();
        let tensors = if path.is_dir() {
            checkpoint::read_folder(&Disk, path, |_| true)?
        } else if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors")) {
            checkpoint::read_file(Disk.open(path)?, |_| true)?
        } else {
            gguf::open(&Disk, path)?.1
        };
        Ok(TensorSource(tensors))
    }

    /// In alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// A tensor's type and shape. That is innermost first, which is the reverse of PyTorch's order.
    pub fn layout(&self, name: &str) -> Result<Layout> {
        let stored = self.stored(name)?;
        Layout::new(stored.dtype, &stored.dims()).map_err(|error| error.context(name))
    }

    /// Reads a tensor into this memory.
    pub fn load(&self, name: &str, memory: &BufferType) -> Result<Tensor> {
        self.load_as(name, self.layout(name)?, memory)
    }

    /// Like [`TensorSource::load`], for a matrix that the backend may repack; see [`Layout::weights`].
    pub fn load_weights(&self, name: &str, memory: &BufferType) -> Result<Tensor> {
        let stored = self.stored(name)?;
        self.load_as(name, Layout::weights(stored.dtype, &stored.dims()).map_err(|error| error.context(name))?, memory)
    }

    fn load_as(&self, name: &str, layout: Layout, memory: &BufferType) -> Result<Tensor> {
        let (stored, tensor) = (self.stored(name)?, memory.tensor(layout)?);
        if !layout.is_empty() {
            stored.load_into(&tensor, &Cancel::new()).map_err(|error| error.context(name))?;
        }
        Ok(tensor)
    }

    fn stored(&self, name: &str) -> Result<&StoredTensor> {
        let stored = self.0.get(name).ok_or_else(|| {
            let shared = |other: &&str| other.bytes().zip(name.bytes()).take_while(|(own, other)| own == other).count();
            let hint = self.names().max_by_key(shared).map_or(String::new(), |near| format!("; one name is {near:?}"));
            not_found(format!("there is no tensor {name:?}{hint}"))
        })?;
        if stored.is_bytes { Err(checkpoint::unsupported_type(name, "U8")) } else { Ok(stored) }
    }
}
