//! What a user can say about how a model is placed and run.

use axletree_core::{Cancel, DType};

/// How a model is divided among several devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SplitMode {
    /// Only the main device is used, and the CPU for what does not fit.
    None,
    /// Each device takes whole layers, and they work in turn.
    #[default]
    Layer,
    /// Each device takes some rows of every matrix, and they work at the same time.
    Row,
}

/// The choices for a [`Placement`](crate::Placement). Whatever is left open is fitted around the rest.
#[derive(Clone, Debug)]
pub struct ModelOptions {
    pub(crate) context_len: Option<usize>,
    pub(crate) batch_len: usize,
    pub(crate) logit_rows: usize,
    pub(crate) sequences: usize,
    pub(crate) embeddings: bool,
    pub(crate) threads: usize,
    pub(crate) cache_types: [DType; 2],
    pub(crate) quantize: Option<DType>,
    pub(crate) devices: Vec<String>,
    pub(crate) gpu_layers: Option<usize>,
    pub(crate) split_mode: SplitMode,
    pub(crate) tensor_split: Vec<f32>,
    pub(crate) main_gpu: usize,
    pub(crate) overrides: Vec<(String, String)>,
    pub(crate) budgets: Vec<(String, u64)>,
    pub(crate) strict: bool,
    pub(crate) repack: bool,
    pub(crate) cancel: Cancel,
}

impl Default for ModelOptions {
    fn default() -> Self {
        ModelOptions {
            context_len: None,
            batch_len: 512,
            logit_rows: 1,
            sequences: 1,
            embeddings: false,
            threads: 0,
            cache_types: [DType::F16; 2],
            quantize: None,
            devices: Vec::new(),
            gpu_layers: None,
            split_mode: SplitMode::Layer,
            tensor_split: Vec::new(),
            main_gpu: 0,
            overrides: Vec::new(),
            budgets: Vec::new(),
            strict: false,
            repack: true,
            cancel: Cancel::new(),
        }
    }
}

impl ModelOptions {
    /// The most tokens that a context holds; 0 for the length that the model was trained for. The default is that
    /// length or 4,096, whichever is less.
    #[must_use]
    pub fn context_len(self, tokens: usize) -> Self {
        ModelOptions { context_len: Some(tokens), ..self }
    }

    /// The most tokens in one run of the graph. The default is 512.
    #[must_use]
    pub fn batch_len(self, batch_len: usize) -> Self {
        ModelOptions { batch_len, ..self }
    }

    /// The most rows of logits from one run. The default of 1 suits generation; more speed up scoring a text.
    #[must_use]
    pub fn logit_rows(self, logit_rows: usize) -> Self {
        ModelOptions { logit_rows, ..self }
    }

    /// The most sequences that a [`Pool`](crate::Pool) runs at once, up to 256. They share the context's tokens.
    #[must_use]
    pub fn sequences(self, sequences: usize) -> Self {
        ModelOptions { sequences, ..self }
    }

    /// Loads the model for an [`Embedder`](crate::Embedder), with no cache and no logits. An encoder such as BERT
    /// always is. The context is then the longest text.
    #[must_use]
    pub fn embeddings(self, embeddings: bool) -> Self {
        ModelOptions { embeddings, ..self }
    }

    /// The CPU threads of each context; 0, the default, lets the backend choose.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        ModelOptions { threads, ..self }
    }

    /// The types of the cached keys and values: F16, the default, Q8_0 or F32.
    #[must_use]
    pub fn cache_types(self, keys: DType, values: DType) -> Self {
        ModelOptions { cache_types: [keys, values], ..self }
    }

    /// Converts F32, F16 and BF16 matrices to this type, such as Q8_0 or Q4_0, as they load.
    #[must_use]
    pub fn quantize(self, dtype: DType) -> Self {
        ModelOptions { quantize: Some(dtype), ..self }
    }

    /// Uses only the devices with these names, and the CPU for what they cannot take.
    #[must_use]
    pub fn devices<S: Into<String>>(self, names: impl IntoIterator<Item = S>) -> Self {
        ModelOptions { devices: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Puts exactly this many of the last layers on GPUs, or all if there are fewer.
    #[must_use]
    pub fn gpu_layers(self, layers: usize) -> Self {
        ModelOptions { gpu_layers: Some(layers), ..self }
    }

    /// How to divide the model among several devices.
    #[must_use]
    pub fn split_mode(self, split_mode: SplitMode) -> Self {
        ModelOptions { split_mode, ..self }
    }

    /// Divides the bytes in these proportions among the named devices, or else the GPUs, in order.
    #[must_use]
    pub fn tensor_split(self, proportions: impl IntoIterator<Item = f32>) -> Self {
        ModelOptions { tensor_split: proportions.into_iter().collect(), ..self }
    }

    /// The index of the device that is tried alone first, and that does all but the products of a row split.
    #[must_use]
    pub fn main_gpu(self, main_gpu: usize) -> Self {
        ModelOptions { main_gpu, ..self }
    }

    /// Keeps the weights whose GGUF name matches a regular expression on `device`. The first match wins.
    #[must_use]
    pub fn override_tensor(mut self, pattern: impl Into<String>, device: impl Into<String>) -> Self {
        self.overrides.push((pattern.into(), device.into()));
        self
    }

    /// Uses at most this many bytes of `device`.
    #[must_use]
    pub fn memory_budget(mut self, device: impl Into<String>, bytes: u64) -> Self {
        self.budgets.push((device.into(), bytes));
        self
    }

    /// Makes every fallback an error rather than a notice.
    #[must_use]
    pub fn strict(self, strict: bool) -> Self {
        ModelOptions { strict, ..self }
    }

    /// With `false`, the CPU's matrices are used where they lie in the mapped file: the model starts at once,
    /// processes share it, and it may be larger than memory. The default copies them into a faster layout if they fit.
    #[must_use]
    pub fn repack(self, repack: bool) -> Self {
        ModelOptions { repack, ..self }
    }

    /// Stops loading, and the runs of every context, when this fires.
    #[must_use]
    pub fn cancel(self, cancel: Cancel) -> Self {
        ModelOptions { cancel, ..self }
    }
}
