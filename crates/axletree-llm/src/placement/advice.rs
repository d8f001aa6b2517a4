//! Notices about choices that are allowed, but may not do what the user expects.

use super::request::Request;
use crate::ModelOptions;
use crate::inventory::Inventory;

pub(super) fn notices(inventory: &Inventory, request: &Request, options: &ModelOptions) -> Vec<String> {
    let weights = &inventory.items[..inventory.weight_count()];
    let mut notices = Vec::new();
    for (pattern, _) in &request.overrides {
        if !weights.iter().any(|weight| pattern.is_match(&weight.name).unwrap_or(false)) {
            notices.push(format!("no weight matches {:?}; names look like blk.0.ffn_up.weight", pattern.as_str()));
        }
    }
    if let Some(dtype) = options.quantize {
        let kept = weights.iter().filter(|weight| weight.layout.is_weights() && weight.layout.dtype() != dtype).count();
        if kept > 0 {
            notices.push(format!(
                "{kept} matrices are not converted to {dtype}: they are quantized already, or their rows are not whole blocks"
            ));
        }
    }
    let (len, trained) = (inventory.context_len, inventory.file.trained_context_len());
    if len > trained {
        notices
            .push(format!("the context of {len} tokens is longer than the {trained} that the model was trained for"));
    }
    notices
}
