//! Settings that trade one way of doing the work for another, so that a card can be tuned without a rebuild.

use axletree_core::{Error, ErrorKind, Result};

macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident = $default:literal in $range:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) struct Tuning {
            $($(#[$doc])* pub(crate) $name: usize,)*
        }

        impl Default for Tuning {
            fn default() -> Tuning {
                Tuning { $($name: $default,)* }
            }
        }

        impl Tuning {
            fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
                let (field, range) = match name {
                    $(stringify!($name) => (&mut self.$name, $range),)*
                    _ => {
                        let names = [$(stringify!($name)),*].join(", ");
                        return Err(format!("there is no setting {name:?}; the settings are: {names}"));
                    }
                };
                *field = value.parse().ok().filter(|value| range.contains(value)).ok_or_else(|| {
                    format!("{name} must be a number from {} to {}, not {value:?}", range.start(), range.end())
                })?;
                Ok(())
            }
        }
    };
}

settings! {
    /// Whether the vendor's BLAS library is used.
    blas = 1 in 0..=1;
    /// Whether our tensor-core kernels are used.
    tensor_cores = 1 in 0..=1;
    /// Whether a program that runs again is replayed as a graph.
    graphs = 1 in 0..=1;
    /// Whether neighbouring nodes share a kernel.
    fuse = 1 in 0..=1;
    /// Whether GPUs copy to each other directly.
    peer = 1 in 0..=1;
    /// Whether a kernel may start while the one before it drains.
    overlap = 0 in 0..=1;
    /// The threads in a block of the matrix-vector kernel, in 64s.
    matvec_threads_64 = 8 in 1..=16;
    /// Its blocks for each multiprocessor.
    matvec_blocks = 1 in 1..=32;
    /// The most tokens that it takes for quantized weights. It takes more for floats.
    matvec_tokens = 8 in 1..=4096;
    /// The most tokens that multiply quantized weights as bytes if BLAS could take them as F16. With 0 the card decides.
    tile_tokens = 0 in 0..=16_777_216;
    /// The blocks for each multiprocessor that such a product splits its depth to reach.
    tile_blocks = 2 in 1..=32;
    /// The blocks for each multiprocessor that attention splits the cache to reach.
    attention_blocks = 2 in 1..=32;
    /// The most tokens that the portable attention takes, on a short cache, if tensor cores could.
    attention_tokens = 4 in 0..=4096;
    /// The most weights that are expanded to F16 at a time, in KiB.
    expand_kib = 131_072 in 1..=4_194_304;
}

impl Tuning {
    /// Reads settings such as `graphs=0,matvec_blocks=2`.
    pub(crate) fn parse(text: &str) -> Result<Tuning> {
        let mut tuning = Tuning::default();
        for setting in text.split(',').map(str::trim).filter(|setting| !setting.is_empty()) {
            let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
            tuning.set(name.trim(), value.trim()).map_err(|message| Error::new(ErrorKind::InvalidInput, message))?;
        }
        Ok(tuning)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_and_bad_ones_named() {
        let expected = Tuning { peer: 0, matvec_blocks: 2, ..Tuning::default() };
        assert_eq!(Tuning::parse(" peer=0, matvec_blocks = 2,").unwrap(), expected);
        for (text, cause) in [("speed=1", "the settings are: blas"), ("peer", "from 0 to 1"), ("peer=2", "not \"2\"")] {
            assert!(Tuning::parse(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
