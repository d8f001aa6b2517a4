//! The instructions that multiply tiles of bytes. Each has a twin of the same name in kernels/engines.cuh.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Engine {
    /// Any card.
    Dp4a,
    /// NVIDIA's tensor cores, from Ampere on.
    Mma,
    /// CDNA.
    Mfma,
    /// RDNA 3.
    Wmma,
    /// RDNA 4.
    Wmma12,
}

impl Engine {
    pub(crate) const ALL: [Engine; 5] = [Engine::Dp4a, Engine::Mma, Engine::Mfma, Engine::Wmma, Engine::Wmma12];

    /// The matrix instructions of an architecture such as `sm_80` or `gfx90a:xnack-`.
    pub(crate) fn of(architecture: &str, warp_size: usize) -> Option<Engine> {
        let chip = architecture.split(':').next().unwrap_or_default();
        if let Some(capability) = chip.strip_prefix("sm_") {
            return capability.parse().is_ok_and(|capability: u32| capability >= 80).then_some(Engine::Mma);
        }
        match (chip, chip.get(..6), warp_size) {
            ("gfx908" | "gfx90a" | "gfx942" | "gfx950", _, 64) => Some(Engine::Mfma),
            (_, Some("gfx110" | "gfx115"), 32) => Some(Engine::Wmma),
            (_, Some("gfx120"), 32) => Some(Engine::Wmma12),
            _ => None,
        }
    }

    pub(crate) fn kernel(self) -> &'static str {
        match self {
            Engine::Dp4a => "tiles_dp4a",
            Engine::Mma => "tiles_mma",
            Engine::Mfma => "tiles_mfma",
            Engine::Wmma => "tiles_wmma",
            Engine::Wmma12 => "tiles_wmma12",
        }
    }

    /// The threads in a block of its kernel.
    pub(crate) fn threads(self) -> usize {
        if self == Engine::Mfma { 256 } else { 128 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_chips_get_matrix_instructions() {
        for (architecture, warp_size, engine) in [
            ("sm_75", 32, None),
            ("sm_120", 32, Some(Engine::Mma)),
            ("gfx906", 64, None),
            ("gfx942:sramecc+:xnack-", 64, Some(Engine::Mfma)),
            ("gfx1030", 32, None),
            ("gfx1151", 32, Some(Engine::Wmma)),
            ("gfx1100", 64, None),
            ("gfx1201", 32, Some(Engine::Wmma12)),
            ("gfx1250", 32, None),
            ("mp_22", 32, None),
        ] {
            assert_eq!(Engine::of(architecture, warp_size), engine, "{architecture}");
        }
    }
}
