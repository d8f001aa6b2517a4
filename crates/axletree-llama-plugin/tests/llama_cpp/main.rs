//! The plugin inside unmodified builds of llama.cpp, judged by their own CPU backend.
//!
//! `scripts/setup-plugin-tests` makes the folder that `AXLETREE_PLUGIN_FIXTURES` names.

#![cfg(target_os = "linux")]

mod architectures;
mod basket;
mod cpu_backend;
mod drivers;
mod exec;
mod gpus;
mod host;
mod loading;
mod media;
mod memory;
mod run;
mod server;
mod sessions;
mod vulkan;
