//! Checks a header's table of tensors against the file.

use std::sync::Arc;

use axletree_core::Result;
use axletree_quant::DType;

use super::header::{Header, TensorEntry};
use crate::errors::{invalid_model, unsupported};
use crate::files::{TensorFile, cut_off};
use crate::stored::{StoredTensor, StoredTensors};

/// Adds the tensors of `file` to `tensors`.
pub(super) fn collect(file: &Arc<TensorFile>, header: &Header<'_>, tensors: &mut StoredTensors) -> Result<()> {
    let mut needed = 0;
    for entry in &header.tensors {
        let dtype = dtype_of(entry)?;
        let start = header.data_start as u128 + u128::from(entry.offset);
        needed = needed.max(start + byte_len(entry, dtype)? as u128);
        // An offset that does not fit is past the end of the file, which is refused below.
        let tensor = StoredTensor::in_file(dtype, entry.shape.clone(), file, start as usize);
        if tensors.insert(entry.name.to_owned(), tensor).is_some() {
            return Err(invalid_model(format!("the tensor {} appears twice", entry.name)));
        }
    }
    if needed > file.len().into() { Err(cut_off("data", file.len(), needed)) } else { Ok(()) }
}

fn dtype_of(entry: &TensorEntry<'_>) -> Result<DType> {
    let TensorEntry { name, type_id, .. } = entry;
    DType::from_ggml_id(*type_id).ok_or_else(|| {
        let what =
            retired_name(*type_id).map_or_else(|| "which is unknown".to_owned(), |old| format!("the retired {old}"));
        unsupported(format!(
            "tensor {name} has type {type_id}, {what}; use a Q4_0, Q4_K_M or Q8_0 file of this model instead"
        ))
    })
}

fn retired_name(type_id: u32) -> Option<&'static str> {
    Some(match type_id {
        4 => "Q4_2",
        5 => "Q4_3",
        31 => "Q4_0_4_4",
        32 => "Q4_0_4_8",
        33 => "Q4_0_8_8",
        36 => "IQ4_NL_4_4",
        37 => "IQ4_NL_4_8",
        38 => "IQ4_NL_8_8",
        _ => return None,
    })
}

fn byte_len(entry: &TensorEntry<'_>, dtype: DType) -> Result<usize> {
    let (&columns, outer) = entry.shape.split_last().unwrap_or((&1, &[]));
    dtype
        .row_bytes(columns)
        .and_then(|row| outer.iter().try_fold(row, |bytes, &len| bytes.checked_mul(len)))
        .ok_or_else(|| {
            invalid_model(format!("tensor {} cannot have the shape {:?} in type {dtype}", entry.name, entry.shape))
        })
}
