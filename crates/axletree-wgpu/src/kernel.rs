//! Makes a kernel's WGSL from the templates in `kernels/`, and compiles it.

use std::sync::LazyLock;

use axletree_core::{DType, Error, ErrorKind, Result};
use minijinja::{Environment, Value, context};

use crate::card::Matrices;
use crate::context::Context;
use crate::{codebooks, lock, native};

macro_rules! templates {
    ($($name:ident: $($file:literal),+;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Template {
            $($name),*
        }

        impl Template {
            #[cfg(test)]
            pub(crate) const ALL: &[Template] = &[$(Template::$name),*];

            fn text(self) -> &'static str {
                match self {
                    $(Template::$name => concat!(
                        include_str!("../kernels/prelude.wgsl"),
                        include_str!("../kernels/access.wgsl"),
                        $(include_str!(concat!("../kernels/", $file, ".wgsl"))),+
                    )),*
                }
            }
        }
    };
}

templates! {
    Argsort: "argsort";
    Attention: "formats", "blocks", "reduce", "functions", "masks", "attending", "attention";
    AttentionMatrices: "formats", "blocks", "functions", "masks", "attending", "attention_matrices";
    Cast: "each_value", "cast";
    Copy: "formats", "blocks", "encode", "indices", "copy";
    CumSum: "cumsum";
    Elementwise: "angles", "functions", "indices", "each_value", "elementwise";
    Fill: "each_value", "fill";
    Heads: "reduce", "angles", "indices", "heads";
    Mark: "mark";
    Matrices: "formats", "blocks", "indices", "matmul", "tiling", "matrices";
    Matvec: "formats", "blocks", "reduce", "functions", "indices", "matmul", "matvec";
    Merge: "masks", "merge";
    Norm: "reduce", "norm";
    Pad: "each_value", "pad";
    Recurrence: "reduce", "functions", "indices", "recurrence";
    Resample: "indices", "each_value", "resample";
    Route: "indices", "route";
    SetRows: "reduce", "encode", "indices", "set_rows";
    ShortConv: "functions", "each_value", "short_conv";
    Softmax: "reduce", "masks", "softmax";
    Solve: "solve";
    Sum: "each_value", "sum";
    SumRows: "reduce", "sum_rows";
    Tiles: "formats", "blocks", "indices", "matmul", "tiling", "tiles";
    Triangle: "each_value", "triangle";
}

/// How a kernel uses a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// It reads single values or bytes.
    Values,
    /// It reads 16 values at a time.
    Runs,
    Written,
}

/// A tensor, as far as a kernel's text depends on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slot {
    pub(crate) name: &'static str,
    pub(crate) dtype: DType,
    pub(crate) role: Role,
    /// 16, 4, 2 or 1: what the address of every block or run is a multiple of.
    pub(crate) alignment: usize,
    /// wgpu lets no dispatch bind one buffer both ways, so an input in a result's buffer is writable too.
    pub(crate) writable: bool,
}

/// Everything that a kernel's text depends on. Shapes and strides are not part of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub(crate) template: Template,
    pub(crate) workers: u32,
    pub(crate) subgroups: bool,
    pub(crate) matrices: Option<Matrices>,
    pub(crate) slots: Vec<Slot>,
    /// The names and types of the parameters that follow the tensors'.
    pub(crate) numbers: Vec<(&'static str, &'static str)>,
    pub(crate) constants: Vec<(&'static str, u32)>,
    /// An expression in `a` and `b`.
    pub(crate) function: Option<&'static str>,
}

#[derive(Clone)]
pub(crate) struct Pipeline {
    pub(crate) layout: wgpu::BindGroupLayout,
    pub(crate) code: wgpu::ComputePipeline,
}

impl Slot {
    /// WGSL stores whole words, so anything narrower is written with atomic operations.
    fn is_atomic(&self) -> bool {
        self.role == Role::Written && !(self.dtype == DType::F32 || self.dtype.is_integer())
    }

    fn describe(&self) -> Value {
        use DType::*;
        let levels = matches!(self.dtype, IQ4_NL | IQ4_XS).then(|| Value::from_iter(axletree_quant::IQ4_LEVELS));
        context! {
            name => self.name,
            type => self.dtype.name(),
            is_float => self.dtype.is_float(),
            block_len => self.dtype.block_len(),
            block_bytes => self.dtype.block_bytes(),
            levels => levels,
            codebook => codebooks::start(self.dtype),
            // Other codes never reach their sign bit, and are cheaper to unpack without it.
            signed => matches!(
                self.dtype,
                Q8_0 | MXFP4 | NVFP4 | IQ4_NL | IQ4_XS | IQ3_S | IQ3_XXS | IQ2_S | IQ2_XS | IQ2_XXS
            ),
            alignment => self.alignment,
            runs => self.role == Role::Runs,
            written => self.role == Role::Written,
            atomic => self.is_atomic(),
            access => if self.writable { "read_write" } else { "read" },
        }
    }
}

impl Kernel {
    pub(crate) fn source(&self) -> Result<String> {
        static TEMPLATES: LazyLock<Environment> = LazyLock::new(Environment::new);
        let slots: Vec<Value> = self.slots.iter().map(Slot::describe).collect();
        let numbers = self.numbers.iter().map(|&(name, kind)| context! { name, type => kind });
        let common = [
            ("workers", Value::from(self.workers)),
            ("subgroups", self.subgroups.into()),
            (
                "matrices",
                self.matrices.map(|own| context! { shape => Value::from_iter(own.shape), side => own.side }).into(),
            ),
            ("function", self.function.into()),
            ("writes_bits", self.slots.iter().any(Slot::is_atomic).into()),
            ("reads_blocks", self.slots.iter().any(|slot| slot.role == Role::Runs && slot.dtype.is_quantized()).into()),
            ("slot", Value::from_pairs(self.slots.iter().map(|slot| slot.name).zip(slots.clone()))),
            ("slots", slots.into_iter().collect()),
            ("numbers", numbers.collect()),
        ];
        let constants = self.constants.iter().map(|&(name, value)| (name, Value::from(value)));
        let text = TEMPLATES.render_str(self.template.text(), Value::from_pairs(common.into_iter().chain(constants)));
        text.map_err(|error| Error::new(ErrorKind::Backend, error))
    }

    /// Compiles it, unless the context already has.
    pub(crate) fn pipeline(&self, context: &Context) -> Result<Pipeline> {
        if let Some(pipeline) = lock(&context.pipelines).get(self) {
            return Ok(pipeline.clone());
        }
        let (source, mut complaints) = (self.source()?, String::new());
        let compiled = context.checked(|| {
            let module = self.module(&context.device, source)?;
            let notes = pollster::block_on(module.get_compilation_info()).messages;
            complaints.extend(notes.into_iter().map(|note| note.message));
            Ok(self.compile(&context.device, &module))
        });
        let pipeline = compiled.flatten().map_err(|error: Error| {
            Error::new(error.kind(), format_args!("compiling the {:?} kernel: {error}{complaints}", self.template))
        })?;
        Ok(lock(&context.pipelines).entry(self.clone()).or_insert(pipeline).clone())
    }

    fn module(&self, device: &wgpu::Device, source: String) -> Result<wgpu::ShaderModule> {
        let module = wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl((&source).into()) };
        // SAFETY: kernels stay inside their operands, divide only by extents that are not 0, and end every loop.
        unsafe {
            match self.matrices.filter(Matrices::is_reshaped) {
                Some(Matrices { shape, .. }) => native::reshaped_module(device, &source, shape, self.workers)
                    .map_err(|cause| Error::new(ErrorKind::Backend, cause)),
                None => Ok(device.create_shader_module_trusted(module, wgpu::ShaderRuntimeChecks::unchecked())),
            }
        }
    }

    fn compile(&self, device: &wgpu::Device, module: &wgpu::ShaderModule) -> Pipeline {
        let name = format!("{:?} {}", self.template, self.slots[0].dtype);
        let label = Some(name.as_str());
        let tensors = self.slots.iter().map(|slot| wgpu::BufferBindingType::Storage { read_only: !slot.writable });
        let entries = [wgpu::BufferBindingType::Uniform].into_iter().chain(tensors).zip(0..).map(|(ty, binding)| {
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
            wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
        });
        let entries = &entries.collect::<Vec<_>>();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries });
        let layouts = wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
        let code = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&layouts)),
            module,
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        Pipeline { layout, code }
    }
}
