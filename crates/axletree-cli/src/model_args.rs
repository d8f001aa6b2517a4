//! The flags that several commands share.

use std::ffi::OsString;

use axletree::llm::{ModelFile, ModelOptions, SplitMode};
use axletree::{Cancel, DType};
use clap::ValueEnum;

use crate::failure::Result;
use crate::open::{HubArgs, Need};
use crate::values::{self, Layers, List};

pub(crate) const DEFAULT_BATCH_LEN: usize = 512;

/// One model, and how to run it.
#[derive(Debug, clap::Args)]
pub(crate) struct ModelArgs {
    /// A GGUF file, a checkpoint folder, or a Hugging Face name or link, such as owner/name[@revision][:Q4_K_M] (-hf)
    #[arg(short, long)]
    pub(crate) model: OsString,
    /// The most tokens in the context; 0 for the model's full length
    #[arg(short, long, value_name = "N")]
    pub(crate) ctx_size: Option<usize>,
    /// The most tokens computed at once [default: 512]
    #[arg(short, long, value_name = "N", value_parser = values::positive)]
    batch_size: Option<usize>,
    /// The same; given both, the smaller counts (-ub)
    #[arg(long, value_name = "N", value_parser = values::positive)]
    ubatch_size: Option<usize>,
    /// CPU threads [default: the cores that this process may use]
    #[arg(short, long, value_name = "N", value_parser = values::threads, allow_negative_numbers = true)]
    threads: Option<usize>,
    #[command(flatten)]
    placement: PlacementArgs,
    #[command(flatten)]
    hub: HubArgs,
}

impl ModelArgs {
    pub(crate) fn open(&self, need: Need, cancel: &Cancel) -> Result<ModelFile> {
        self.hub.open(&self.model, need, cancel)
    }

    pub(crate) fn options(&self, cancel: &Cancel) -> ModelOptions {
        let batch_len = self.batch_size.into_iter().chain(self.ubatch_size).min().unwrap_or(DEFAULT_BATCH_LEN);
        let options = self.placement.options(cancel).batch_len(batch_len).threads(self.threads.unwrap_or(0));
        self.ctx_size.into_iter().fold(options, ModelOptions::context_len)
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Split {
    /// Only the main GPU
    None,
    /// Whole layers on each device
    Layer,
    /// Some rows of every matrix on each device
    Row,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Placement", about = None, long_about = None)]
pub(crate) struct PlacementArgs {
    /// Use only these devices, such as CPU or CUDA0,CUDA1 (-dev)
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    device: Vec<String>,
    /// Put exactly this many layers on GPUs, or `all`; `auto` fits what it can (-ngl)
    #[arg(long, alias = "gpu-layers", value_name = "N", value_parser = values::layers, allow_negative_numbers = true)]
    n_gpu_layers: Option<Layers>,
    /// How to divide the model among devices (-sm)
    #[arg(long, value_name = "MODE", default_value = "layer", ignore_case = true)]
    split_mode: Split,
    /// Each device's share of the bytes, such as 3,1 (-ts)
    #[arg(long, value_name = "SHARES", value_parser = values::proportions)]
    tensor_split: Option<List<f32>>,
    /// The index of the GPU to use first (-mg)
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    main_gpu: usize,
    /// Keep the weights that match a regular expression on a device (-ot)
    #[arg(long, value_name = "PATTERN=DEVICE", value_parser = values::overrides)]
    override_tensor: Vec<List<(String, String)>>,
    /// Limit a device's memory, such as CUDA0=6GiB; a size alone limits every device
    #[arg(long, value_name = "DEVICE=SIZE", value_delimiter = ',', value_parser = values::budget)]
    memory_budget: Vec<(Option<String>, u64)>,
    /// Make any fallback to a lesser device an error
    #[arg(long)]
    strict: bool,
    /// Run the CPU's weights from the mapped file: it starts at once and is shared, but computes more slowly (-nr)
    #[arg(long)]
    no_repack: bool,
    /// Convert F32, F16 and BF16 weights as they load, such as to q8_0 or q4_0
    #[arg(long, value_name = "TYPE", value_parser = values::dtype)]
    pub(crate) quantize: Option<DType>,
    /// The type of the KV cache's keys: f16, q8_0 or f32 (-ctk)
    #[arg(long, value_name = "TYPE", default_value = "f16", value_parser = values::dtype)]
    cache_type_k: DType,
    /// The type of its values (-ctv)
    #[arg(long, value_name = "TYPE", default_value = "f16", value_parser = values::dtype)]
    cache_type_v: DType,
}

impl PlacementArgs {
    pub(crate) fn options(&self, cancel: &Cancel) -> ModelOptions {
        // llama.cpp's name for no GPU.
        let devices = self.device.iter().map(|name| if name.eq_ignore_ascii_case("none") { "CPU" } else { name });
        let mut options = ModelOptions::default()
            .devices(devices)
            .split_mode(match self.split_mode {
                Split::None => SplitMode::None,
                Split::Layer => SplitMode::Layer,
                Split::Row => SplitMode::Row,
            })
            .tensor_split(self.tensor_split.iter().flat_map(|shares| shares.0.clone()))
            .main_gpu(self.main_gpu)
            .strict(self.strict)
            .repack(!self.no_repack)
            .cache_types(self.cache_type_k, self.cache_type_v)
            .cancel(cancel.clone());
        options = self.n_gpu_layers.and_then(|layers| layers.0).into_iter().fold(options, ModelOptions::gpu_layers);
        options = self.quantize.into_iter().fold(options, ModelOptions::quantize);
        for (pattern, device) in self.override_tensor.iter().flat_map(|list| &list.0) {
            options = options.override_tensor(pattern, device);
        }
        for (device, bytes) in &self.memory_budget {
            let every_device =
                || crate::backends::registry().devices().iter().map(|device| device.name().to_owned()).collect();
            let names: Vec<String> = device.as_ref().map_or_else(every_device, |name| vec![name.clone()]);
            options = names.into_iter().fold(options, |options, name| options.memory_budget(name, *bytes));
        }
        options
    }
}
