//! The instruction tiers, and the choice among them.

use axletree_core::{Error, ErrorKind, Result};

use crate::isa;
use crate::kernels::Kernels;

pub(crate) struct Tier {
    pub(crate) name: &'static str,
    needs: &'static [&'static str],
    pub(crate) kernels: Kernels,
}

/// Best first.
static TIERS: &[Tier] = &[
    #[cfg(target_arch = "x86_64")]
    Tier {
        name: "avx512-vbmi",
        needs: &["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512vnni", "avx512bf16", "avx512vbmi"],
        kernels: Kernels::of::<isa::avx512::Avx512Vnni>()
            .with_bf16_dots::<isa::avx512::Avx512Bf16>()
            .with_codebooks::<isa::avx512::Avx512Vnni, isa::avx512::Avx512Vbmi>(),
    },
    #[cfg(target_arch = "x86_64")]
    Tier {
        name: "avx512-bf16",
        needs: &["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512vnni", "avx512bf16"],
        kernels: Kernels::of::<isa::avx512::Avx512Vnni>().with_bf16_dots::<isa::avx512::Avx512Bf16>(),
    },
    #[cfg(target_arch = "x86_64")]
    Tier {
        name: "avx512-vnni",
        needs: &["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512vnni"],
        kernels: Kernels::of::<isa::avx512::Avx512Vnni>(),
    },
    #[cfg(target_arch = "x86_64")]
    Tier { name: "avx-vnni", needs: &["avx2", "fma", "f16c", "avxvnni"], kernels: Kernels::of::<isa::avx2::AvxVnni>() },
    #[cfg(target_arch = "x86_64")]
    Tier { name: "avx2", needs: &["avx2", "fma", "f16c"], kernels: Kernels::of::<isa::avx2::Avx2>() },
    #[cfg(target_arch = "aarch64")]
    Tier { name: "i8mm", needs: &["neon", "dotprod", "i8mm"], kernels: Kernels::of::<isa::neon::I8mm>() },
    #[cfg(target_arch = "aarch64")]
    Tier { name: "dotprod", needs: &["neon", "dotprod"], kernels: Kernels::of::<isa::neon::DotProd>() },
    #[cfg(target_arch = "aarch64")]
    Tier { name: "neon", needs: &["neon"], kernels: Kernels::of::<isa::neon::Neon>() },
    Tier { name: "portable", needs: &[], kernels: Kernels::of::<isa::portable::Portable>() },
];

/// The features that this CPU has and whose registers the operating system saves.
pub(crate) fn detected_features() -> Vec<&'static str> {
    #[allow(unused_macros)]
    macro_rules! detect {
        ($detected:ident: $($name:tt)*) => { [$(std::arch::$detected!($name).then_some($name)),*].into_iter().flatten().collect() };
    }
    cfg_select! {
        target_arch = "x86_64" => detect!(is_x86_feature_detected: "avx2" "fma" "f16c" "avxvnni" "avx512f" "avx512bw" "avx512vl" "avx512vnni" "avx512bf16" "avx512vbmi"),
        target_arch = "aarch64" => detect!(is_aarch64_feature_detected: "neon" "dotprod" "i8mm"),
        _ => Vec::new(),
    }
}

pub(crate) fn runnable(features: &[&str]) -> impl Iterator<Item = &'static Tier> {
    TIERS.iter().filter(|tier| tier.needs.iter().all(|need| features.contains(need)))
}

/// The named tier, or else the best.
pub(crate) fn choose(name: Option<&str>, features: &[&str]) -> Result<&'static Tier> {
    let is_wanted = |tier: &&Tier| name.is_none_or(|name| tier.name.eq_ignore_ascii_case(name.trim()));
    runnable(features).find(is_wanted).ok_or_else(|| {
        let choices = runnable(features).map(|tier| tier.name).collect::<Vec<_>>().join(", ");
        let cause = match TIERS.iter().find(is_wanted) {
            Some(tier) => {
                let missing: Vec<&str> = tier.needs.iter().copied().filter(|need| !features.contains(need)).collect();
                format!("the {} tier needs {}, which this CPU or system lacks", tier.name, missing.join(", "))
            }
            None => format!("there is no tier {:?}", name.unwrap_or_default()),
        };
        Error::new(ErrorKind::Unsupported, format_args!("{cause}; unset AXLETREE_CPU or choose one of: {choices}"))
    })
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn the_best_tier_needs_every_one_of_its_features() {
        let best = |features: &[&str]| choose(None, features).unwrap().name;
        assert_eq!(best(&[]), "portable");
        assert_eq!(best(&["avx2", "fma"]), "portable");
        assert_eq!(best(&["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl"]), "avx2");
        assert_eq!(best(&["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512vnni"]), "avx512-vnni");
        assert_eq!(best(TIERS[1].needs), "avx512-bf16");
        assert_eq!(best(TIERS[0].needs), "avx512-vbmi");
    }

    #[test]
    fn forcing_an_unsupported_or_unknown_tier_lists_the_choices() {
        let error = |name| choose(Some(name), &["avx2", "fma", "f16c"]).err().unwrap().to_string();
        assert!(error("AVX-VNNI").contains("needs avxvnni"));
        assert!(error("avx3").ends_with("one of: avx2, portable"));
    }
}
