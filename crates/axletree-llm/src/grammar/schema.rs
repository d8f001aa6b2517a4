//! Gives a JSON Schema the two habits of llama.cpp that keep a model from rambling: no unlisted properties, and
//! little white space.

use axletree_core::Result;
use llguidance::api::TopLevelGrammar;
use serde_json::{Map, Value, json};

use crate::errors::invalid_input;

const WHITE_SPACE: &str = r" |\n{1,2}[ \t]{0,20}";
/// llguidance's key for its options.
const OPTIONS: &str = "x-guidance";

pub(super) fn read(text: &str) -> Result<TopLevelGrammar> {
    let mut schema =
        match serde_json::from_str(text).map_err(|error| invalid_input(format!("it is not JSON: {error}")))? {
            Value::Bool(true) => Map::new(),
            Value::Object(schema) => schema,
            _ => return Err(invalid_input("it must be an object, such as {\"type\": \"string\"}")),
        };
    let has_parts = close_objects(&mut schema);
    // A definition may be one of those parts.
    for key in ["$defs", "definitions"].into_iter().filter(|_| !has_parts) {
        let Some(definitions) = schema.get_mut(key) else { continue };
        let mut closed = definitions.clone();
        if !close_each(closed.as_object_mut().into_iter().flat_map(Map::values_mut)) {
            *definitions = closed;
        }
    }
    if let Some(options) = schema.entry(OPTIONS).or_insert(json!({})).as_object_mut()
        && !options.contains_key("whitespace_flexible")
    {
        options.entry("whitespace_pattern").or_insert(WHITE_SPACE.into());
    }
    Ok(TopLevelGrammar::from_json_schema(schema.into()))
}

/// Forbids unlisted properties, except where several parts describe one object, since each would forbid the others'.
/// Tells whether there was such a place.
fn close_objects(schema: &mut Map<String, Value>) -> bool {
    let has_any = |keys: &[&str]| keys.iter().any(|&key| schema.contains_key(key));
    let sources = ["properties", "items", "prefixItems", "required", "minProperties"];
    let parts = [has_any(&sources), has_any(&["anyOf"]), has_any(&["$ref"])].into_iter().filter(|&has| has).count();
    if parts > 1 || has_any(&["allOf", "oneOf"]) {
        return true;
    }
    if let Some(listed) = schema.get("properties").and_then(Value::as_object).filter(|listed| !listed.is_empty())
        && !has_any(&["additionalProperties", "patternProperties", "minProperties"])
        && (schema.get("required").and_then(Value::as_array).into_iter().flatten())
            .all(|name| name.as_str().is_some_and(|name| listed.contains_key(name)))
    {
        schema.insert("additionalProperties".into(), false.into());
    }
    close_each(schema.iter_mut().flat_map(|(key, value)| match (key.as_str(), value) {
        ("properties", Value::Object(schemas)) => schemas.values_mut().collect(),
        ("anyOf" | "prefixItems" | "items", Value::Array(schemas)) => schemas.iter_mut().collect(),
        ("items" | "additionalProperties", schema) => vec![schema],
        _ => Vec::new(),
    }))
}

fn close_each<'a>(schemas: impl Iterator<Item = &'a mut Value>) -> bool {
    schemas.filter_map(Value::as_object_mut).fold(false, |has_parts, schema| has_parts | close_objects(schema))
}
