//! What differs between the three makers: names, libraries and constants.

use std::ffi::c_int;

/// A maker of GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Vendor {
    /// CUDA. Devices are `CUDA0` and so on.
    Nvidia,
    /// HIP. Devices are `ROCm0` and so on.
    Amd,
    /// MUSA, which is untested. Devices are `MUSA0` and so on.
    MooreThreads,
}

pub(crate) struct Facts {
    pub(crate) name: &'static str,
    /// What the kernels know the vendor by.
    pub(crate) define: &'static str,
    pub(crate) visibility_variable: &'static str,
    /// Where the vendor's installer puts libraries, often without telling the system's loader.
    pub(crate) folder: &'static str,
    pub(crate) driver: Part,
    pub(crate) compiler: Part,
    pub(crate) blas: Part,
    /// The oldest driver that serves, as it numbers itself.
    pub(crate) oldest_driver: c_int,
    pub(crate) attributes: Attributes,
    pub(crate) gemm: GemmConstants,
}

/// One of a vendor's libraries.
pub(crate) struct Part {
    /// What its functions' names start with.
    pub(crate) prefix: &'static str,
    /// Newest first.
    pub(crate) files: &'static [&'static str],
    pub(crate) package: &'static str,
}

pub(crate) struct Attributes {
    pub(crate) warp_size: c_int,
    pub(crate) multiprocessors: c_int,
    pub(crate) integrated: c_int,
    pub(crate) major: c_int,
    pub(crate) minor: c_int,
    pub(crate) shared_memory: c_int,
}

pub(crate) struct GemmConstants {
    pub(crate) plain: c_int,
    pub(crate) transposed: c_int,
    pub(crate) compute_f32: c_int,
    pub(crate) algorithm: c_int,
}

const fn files(unix: &'static [&'static str], windows: &'static [&'static str]) -> &'static [&'static str] {
    if cfg!(windows) { windows } else { unix }
}

const CUDA_ATTRIBUTES: Attributes =
    Attributes { warp_size: 10, multiprocessors: 16, integrated: 18, major: 75, minor: 76, shared_memory: 97 };

const NVIDIA: Facts = Facts {
    name: "CUDA",
    define: "VENDOR_CUDA",
    visibility_variable: "CUDA_VISIBLE_DEVICES",
    folder: "/usr/local/cuda/lib64",
    driver: Part {
        prefix: "cu",
        files: files(&["libcuda.so.1"], &["nvcuda.dll"]),
        package: "NVIDIA's driver 525 (CUDA 12.0) or later",
    },
    compiler: Part {
        prefix: "nvrtc",
        files: files(&["libnvrtc.so.13", "libnvrtc.so.12"], &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]),
        package: "NVRTC 12 or later",
    },
    blas: Part {
        prefix: "cublas",
        files: files(&["libcublas.so.13", "libcublas.so.12"], &["cublas64_13.dll", "cublas64_12.dll"]),
        package: "cuBLAS 12 or later",
    },
    oldest_driver: 12_000,
    attributes: CUDA_ATTRIBUTES,
    gemm: GemmConstants { plain: 0, transposed: 1, compute_f32: 68, algorithm: -1 },
};

const AMD: Facts = Facts {
    name: "ROCm",
    define: "VENDOR_HIP",
    visibility_variable: "HIP_VISIBLE_DEVICES",
    folder: "/opt/rocm/lib",
    driver: Part {
        prefix: "hip",
        files: files(&["libamdhip64.so.7", "libamdhip64.so.6"], &["amdhip64_7.dll", "amdhip64_6.dll"]),
        package: "ROCm's HIP runtime 6.1 or later",
    },
    compiler: Part {
        prefix: "hiprtc",
        files: files(
            &["libhiprtc.so.7", "libhiprtc.so.6"],
            &["hiprtc0701.dll", "hiprtc0700.dll", "hiprtc0604.dll", "hiprtc0602.dll", "hiprtc0601.dll"],
        ),
        package: "hiprtc and comgr from ROCm 6.1 or later",
    },
    blas: Part {
        prefix: "hipblas",
        files: files(&["libhipblas.so.3", "libhipblas.so.2"], &["hipblas.dll"]),
        package: "hipBLAS from ROCm 6.1 or later",
    },
    oldest_driver: 60_100_000,
    attributes: Attributes {
        warp_size: 87,
        multiprocessors: 63,
        integrated: 16,
        major: 23,
        minor: 61,
        shared_memory: 74,
    },
    gemm: GemmConstants { plain: 111, transposed: 112, compute_f32: 2, algorithm: 160 },
};

/// No header could be had, so the constants are assumed. A wrong one fails the self-test.
const MOORE_THREADS: Facts = Facts {
    name: "MUSA",
    define: "VENDOR_MUSA",
    visibility_variable: "MUSA_VISIBLE_DEVICES",
    folder: "/usr/local/musa/lib",
    driver: Part { prefix: "mu", files: &["libmusa.so.1", "libmusa.so"], package: "Moore Threads' MUSA driver" },
    compiler: Part { prefix: "mtrtc", files: &["libmtrtc.so"], package: "the MUSA SDK 5.2 or later" },
    blas: Part { prefix: "mublas", files: &["libmublas.so"], package: "muBLAS" },
    oldest_driver: 0,
    attributes: CUDA_ATTRIBUTES,
    gemm: GemmConstants { plain: 111, transposed: 112, compute_f32: 68, algorithm: 0 },
};

impl Vendor {
    /// Every vendor.
    pub const ALL: &[Vendor] = &[Vendor::Nvidia, Vendor::Amd, Vendor::MooreThreads];

    pub(crate) fn facts(self) -> &'static Facts {
        match self {
            Vendor::Nvidia => &NVIDIA,
            Vendor::Amd => &AMD,
            Vendor::MooreThreads => &MOORE_THREADS,
        }
    }

    /// A driver's version number as people write it.
    pub(crate) fn version_text(self, version: c_int) -> String {
        match self {
            Vendor::Nvidia => format!("{}.{}", version / 1000, version % 1000 / 10),
            Vendor::Amd => format!("{}.{}", version / 10_000_000, version / 100_000 % 100),
            Vendor::MooreThreads => version.to_string(),
        }
    }
}
