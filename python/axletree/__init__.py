"""Axletree's plugin for ggml programs. The `axletree` command is installed with this package."""

import ctypes
import functools
import os
import sys
import warnings
from pathlib import Path

__all__ = ["cpu_backend_path", "plugin_path", "use_in_llama_cpp"]

_DISCRETE_GPU = 1  # GGML_BACKEND_DEVICE_TYPE_GPU


def plugin_path() -> Path:
    """The library that adds Axletree's devices to ggml, for `GGML_BACKEND_PATH` or `ggml_backend_load`."""
    return _library("ggml-axletree")


def cpu_backend_path() -> Path:
    """The same library, under the name by which a program takes it as its CPU backend."""
    return _library("ggml-cpu-axletree")


@functools.cache
def use_in_llama_cpp() -> None:
    """Makes llama-cpp-python run on Axletree the models that it loads from now on.

    It loads the plugin, and changes the default of `Llama`'s `n_gpu_layers` from none to all, since those are the
    layers that a device runs. Where llama-cpp-python has a discrete GPU of its own, it only warns.

    Raises:
        ImportError: llama-cpp-python is not installed.
        RuntimeError: its ggml did not take the plugin.
    """
    import llama_cpp

    # `llama_cpp._ggml` can be a second copy of ggml, which no model uses.
    ggml = llama_cpp.llama_cpp._lib
    if sys.platform == "win32":
        # Windows does not look for a name in what a library depends on.
        ggml = ctypes.CDLL(str(Path(ggml._name).with_name("ggml.dll")))
    device_by_type = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("ggml_backend_dev_by_type", ggml))
    load = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("ggml_backend_load", ggml))

    if device_by_type(_DISCRETE_GPU):
        warnings.warn("llama-cpp-python has a GPU of its own, so Axletree is not used", stacklevel=2)
        return
    path = plugin_path()
    if not load(str(path).encode("mbcs") if sys.platform == "win32" else os.fsencode(path)):
        raise RuntimeError(
            f"llama-cpp-python {llama_cpp.__version__} did not load {path}, and standard error says why; "
            "Axletree needs a version with ggml 0.9 to 1.0"
        )
    llama_cpp.Llama.__init__.__kwdefaults__["n_gpu_layers"] = -1


def _library(name: str) -> Path:
    path = Path(__file__).absolute().with_name(f"{name}.dll" if sys.platform == "win32" else f"lib{name}.so")
    if not path.is_file():
        raise FileNotFoundError(f"there is no {path}; install a wheel that scripts/build-wheel has made")
    return path
