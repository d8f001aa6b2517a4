//! Valid random blocks of any type, for tests and for benchmarks on made-up weights.

use half::f16;

use crate::{DType, Error, encode, error::check_lengths};

/// Fills whole blocks with random values of both signs, the largest of them near `magnitude` and none above twice it.
///
/// Every code and group scale occurs, and block scales vary by a factor of two. The same arguments give the same
/// bytes. Magnitudes from 0.01 to 100 suit the scales of every type.
pub fn fill_random(dtype: DType, seed: u64, magnitude: f32, bytes: &mut [u8]) -> Result<(), Error> {
    check_lengths(dtype, bytes.len() / dtype.block_bytes() * dtype.block_len(), bytes.len())?;
    let mut rng = fastrand::Rng::with_seed(seed);
    if dtype.is_float() {
        let mut values = [0.0; 256];
        for chunk in bytes.chunks_mut(values.len() * dtype.block_bytes()) {
            let values = &mut values[..chunk.len() / dtype.block_bytes()];
            values.fill_with(|| rng.i32(..) as f32 * (magnitude / i32::MAX as f32));
            encode(dtype, values, chunk)?;
        }
        return Ok(());
    }
    if dtype == DType::F8_E4M3 {
        bytes.fill_with(|| e4m3_below(magnitude * rng.f32() * 1.1) | u8::from(rng.bool()) << 7);
        return Ok(());
    }
    let (scale, reach) = scale_of(dtype).ok_or(Error::unsupported(dtype))?;
    for block in bytes.chunks_exact_mut(dtype.block_bytes()) {
        rng.fill(block);
        let noise = rng.u32(..);
        let unit = magnitude / reach * (0.5 + f32::from(noise as u16) / 131_072.0);
        scale.put(block, unit, (noise >> 16) as u8);
    }
    Ok(())
}

/// How a block stores the unit that all its values are multiples of.
#[derive(Clone, Copy)]
enum Scale {
    /// A signed F16 at this byte.
    Half(usize),
    /// An F16 at this byte, followed by an offset: this multiple of it centres the values on zero.
    WithOffset(usize, f32),
    /// An F16 in the top nibbles of the last four 16-bit words.
    Scattered,
    /// An E8M0 exponent in the first byte.
    Exponent,
    /// Four unsigned E4M3 bytes.
    Bytes,
}

/// The scale's place, and the largest magnitude that a unit of one gives.
fn scale_of(dtype: DType) -> Option<(Scale, f32)> {
    Some(match dtype {
        DType::F32 | DType::F16 | DType::BF16 | DType::F8_E4M3 | DType::I32 | DType::I64 => return None,
        DType::Q1_0 => (Scale::Half(0), 1.0),
        DType::Q2_0 => (Scale::Half(0), 2.0),
        DType::Q4_0 => (Scale::Half(0), 8.0),
        DType::Q5_0 => (Scale::Half(0), 16.0),
        DType::Q8_0 => (Scale::Half(0), 128.0),
        DType::Q4_1 => (Scale::WithOffset(0, -7.4), 7.6),
        DType::Q5_1 => (Scale::WithOffset(0, -15.4), 15.6),
        DType::Q2_K => (Scale::WithOffset(80, 1.5), 15.0 * 3.0),
        DType::Q3_K => (Scale::Half(108), 32.0 * 4.0),
        DType::Q4_K => (Scale::WithOffset(0, 7.5), 63.0 * 15.0),
        DType::Q5_K => (Scale::WithOffset(0, 15.5), 63.0 * 31.0),
        DType::Q6_K => (Scale::Half(208), 128.0 * 32.0),
        DType::IQ4_NL => (Scale::Half(0), 127.0),
        DType::IQ4_XS => (Scale::Half(0), 32.0 * 127.0),
        DType::IQ1_S => (Scale::Half(0), 15.0 * 1.125),
        DType::IQ1_M => (Scale::Scattered, 15.0 * 1.125),
        DType::IQ2_XXS | DType::IQ2_XS | DType::IQ2_S => (Scale::Half(0), 15.5 * 0.25 * 43.0),
        DType::IQ3_XXS => (Scale::Half(0), 15.5 * 0.5 * 62.0),
        DType::IQ3_S => (Scale::Half(0), 31.0 * 15.0),
        DType::TQ1_0 => (Scale::Half(52), 1.0),
        DType::TQ2_0 => (Scale::Half(64), 2.0),
        DType::MXFP4 => (Scale::Exponent, 6.0),
        DType::NVFP4 => (Scale::Bytes, 6.0),
    })
}

/// The largest E4M3 number that does not exceed a magnitude.
fn e4m3_below(magnitude: f32) -> u8 {
    let code =
        if magnitude < 1.0 / 64.0 { (magnitude * 512.0) as u32 } else { (magnitude.to_bits() >> 20) - (120 << 3) };
    code.min(0x7e) as u8
}

impl Scale {
    #[inline]
    fn put(self, block: &mut [u8], unit: f32, noise: u8) {
        let mut put_half = |at: usize, value| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
        match self {
            Scale::Half(at) => put_half(at, f32::from_bits(unit.to_bits() ^ u32::from(noise) << 31)),
            Scale::WithOffset(at, multiple) => {
                put_half(at, unit);
                put_half(at + 2, unit * multiple);
            }
            Scale::Scattered => {
                let bits = f16::from_f32(unit).to_bits();
                for (i, byte) in block[49..].iter_mut().step_by(2).enumerate() {
                    *byte = *byte & 15 | ((bits >> (4 * i)) as u8) << 4;
                }
            }
            Scale::Exponent => block[0] = ((unit * 1.5).to_bits() >> 23) as u8,
            Scale::Bytes => {
                for (i, byte) in block[..4].iter_mut().enumerate() {
                    *byte = e4m3_below(unit).saturating_sub(noise >> (2 * i) & 3).max(1);
                }
            }
        }
    }
}
