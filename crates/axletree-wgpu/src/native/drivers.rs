//! Which Vulkan drivers gain by the optional hardware that they report. The verdicts are those of ggml's Vulkan backend,
//! which has been timed on them.

use ash::{khr, vk};
use wgpu::hal;

use super::{has, properties};

const AMD: u32 = 0x1002;
const INTEL: u32 = 0x8086;
const QUALCOMM: u32 = 0x5143;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Driver {
    vendor: u32,
    id: vk::DriverId,
    is_integrated: bool,
    narrowest_subgroup: u32,
    /// Whether dot products of four bytes are accelerated when both sides are signed, and when only one is.
    signed_dots: bool,
    mixed_dots: bool,
    /// Whether it has Qualcomm's extension that comes only with matrix hardware.
    converts_matrices: bool,
}

impl Driver {
    pub(super) fn of(adapter: &hal::vulkan::Adapter, info: &wgpu::AdapterInfo) -> Driver {
        let driver: vk::PhysicalDeviceDriverProperties = properties(adapter, khr::driver_properties::NAME);
        let dots: vk::PhysicalDeviceShaderIntegerDotProductProperties =
            properties(adapter, khr::shader_integer_dot_product::NAME);
        Driver {
            vendor: info.vendor,
            id: driver.driver_id,
            is_integrated: info.device_type == wgpu::DeviceType::IntegratedGpu,
            narrowest_subgroup: info.subgroup_min_size,
            signed_dots: dots.integer_dot_product4x8_bit_packed_signed_accelerated != 0,
            mixed_dots: dots.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated != 0,
            converts_matrices: has(adapter, c"VK_QCOM_cooperative_matrix_conversion"),
        }
    }

    pub(super) fn gains_by_integer_dots(&self) -> bool {
        self.signed_dots && self.vendor != QUALCOMM && self.id != vk::DriverId::INTEL_PROPRIETARY_WINDOWS
    }

    pub(super) fn gains_by_matrices(&self) -> bool {
        match (self.vendor, self.id) {
            // From Xe2 on, the narrowest subgroup is 16. Before that, only integrated GPUs gain, and only on Windows.
            (INTEL, id) => {
                self.narrowest_subgroup == 16
                    || (self.signed_dots && self.is_integrated && id == vk::DriverId::INTEL_PROPRIETARY_WINDOWS)
            }
            // AMD's own drivers report matrices on every GPU. They came with RDNA 3, as did mixed dot products.
            (AMD, vk::DriverId::AMD_PROPRIETARY | vk::DriverId::AMD_OPEN_SOURCE) => {
                self.narrowest_subgroup == 32 && self.mixed_dots
            }
            (QUALCOMM, _) => self.converts_matrices,
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_drivers_get_the_hardware_that_they_gain_by() {
        use vk::DriverId as Id;
        let driver = |vendor, id, narrowest_subgroup| Driver {
            vendor,
            id,
            narrowest_subgroup,
            signed_dots: true,
            ..Driver::default()
        };
        let integrated = |driver| Driver { is_integrated: true, ..driver };
        let verdicts = [
            ("RDNA 2", driver(AMD, Id::AMD_PROPRIETARY, 32), [true, false]),
            ("RDNA 3", Driver { mixed_dots: true, ..driver(AMD, Id::AMD_PROPRIETARY, 32) }, [true, true]),
            ("Mesa's AMD", driver(AMD, Id::MESA_RADV, 32), [true, true]),
            ("Arc A770", driver(INTEL, Id::INTEL_OPEN_SOURCE_MESA, 8), [true, false]),
            ("Arc B580", driver(INTEL, Id::INTEL_OPEN_SOURCE_MESA, 16), [true, true]),
            ("Xe on Windows", integrated(driver(INTEL, Id::INTEL_PROPRIETARY_WINDOWS, 8)), [false, true]),
            ("Adreno", integrated(driver(QUALCOMM, Id::QUALCOMM_PROPRIETARY, 64)), [false, false]),
            (
                "no dot products",
                Driver { signed_dots: false, ..driver(0x10de, Id::NVIDIA_PROPRIETARY, 32) },
                [false, true],
            ),
        ];
        for (name, driver, expected) in verdicts {
            assert_eq!([driver.gains_by_integer_dots(), driver.gains_by_matrices()], expected, "{name}");
        }
    }
}
