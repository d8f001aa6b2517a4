//! Parsers for the values of flags.

use axletree::DType;
use axletree::llm::decode_text;

pub(crate) fn dtype(text: &str) -> Result<DType, String> {
    DType::from_name(text).ok_or_else(|| {
        let names: Vec<_> = DType::ALL.iter().map(|dtype| dtype.name()).collect();
        format!("there is no type {text:?}; the types are: {}", names.join(", "))
    })
}

/// A count, where `all` and llama.cpp's -1 mean no limit.
pub(crate) fn limit(text: &str) -> Result<usize, String> {
    if text == "-1" || text.eq_ignore_ascii_case("all") {
        Ok(usize::MAX)
    } else {
        text.parse().map_err(|_| "expected a count, or `all`".into())
    }
}

/// llama.cpp's -2 stops when the context is full, as we always do.
pub(crate) fn token_limit(text: &str) -> Result<usize, String> {
    limit(if text == "-2" { "all" } else { text })
}

/// `auto` leaves the count open.
pub(crate) fn layers(text: &str) -> Result<Layers, String> {
    Ok(Layers(if text.eq_ignore_ascii_case("auto") { None } else { Some(limit(text)?) }))
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layers(pub(crate) Option<usize>);

pub(crate) fn positive_limit(text: &str) -> Result<usize, String> {
    limit(text).ok().filter(|&count| count > 0).ok_or_else(|| "expected a count above 0, or `all`".into())
}

/// 0 and llama.cpp's -1 both leave the choice to the backend.
pub(crate) fn threads(text: &str) -> Result<usize, String> {
    if text == "-1" { Ok(0) } else { text.parse().map_err(|_| "expected a count, or 0 for the default".into()) }
}

/// llama.cpp's -1 is a random seed.
pub(crate) fn seed(text: &str) -> Result<u64, String> {
    if text == "-1" { Ok(fastrand::u64(..)) } else { text.parse().map_err(|_| "expected a whole number".into()) }
}

/// Text as a file would give it, since `"$(cat FILE)"` keeps a byte-order mark and carriage returns.
pub(crate) fn text(text: &str) -> Result<String, String> {
    decode_text(text.strip_suffix('\r').unwrap_or(text).as_bytes()).map_err(|error| error.to_string())
}

pub(crate) fn positive(text: &str) -> Result<usize, String> {
    text.parse().ok().filter(|&count| count > 0).ok_or_else(|| "expected a whole number above 0".into())
}

pub(crate) fn non_negative(text: &str) -> Result<f32, String> {
    finite(text).ok().filter(|&number| number >= 0.0).ok_or_else(|| "expected a number, 0 or more".into())
}

pub(crate) fn above_zero(text: &str) -> Result<f32, String> {
    finite(text).ok().filter(|&number| number > 0.0).ok_or_else(|| "expected a number above 0".into())
}

pub(crate) fn finite(text: &str) -> Result<f32, String> {
    text.trim().parse().ok().filter(|number: &f32| number.is_finite()).ok_or_else(|| "expected a number".into())
}

pub(crate) fn json_object(text: &str) -> Result<serde_json::Map<String, serde_json::Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("expected a JSON object: {error}"))
}

pub(crate) fn fraction(text: &str) -> Result<f32, String> {
    non_negative(text).ok().filter(|&number| number <= 1.0).ok_or_else(|| "expected a number from 0 to 1".into())
}

/// A list that is one value to clap.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct List<T>(pub(crate) Vec<T>);

pub(crate) fn proportions(text: &str) -> Result<List<f32>, String> {
    let shares = text.split([',', '/']).map(non_negative).collect::<Result<_, _>>();
    shares.map(List).map_err(|_| "expected numbers of 0 or more, such as 3,1 or 3/1 or 0.75,0.25".into())
}

/// `PATTERN=DEVICE`, several joined by commas. A pattern may itself hold commas, as in `{1,2}`.
pub(crate) fn overrides(text: &str) -> Result<List<(String, String)>, String> {
    let (mut pairs, mut rest) = (Vec::new(), text);
    while !rest.is_empty() {
        let (pattern, after) = rest.split_once('=').ok_or("expected PATTERN=DEVICE, such as ffn_up=CPU")?;
        let device;
        (device, rest) = after.split_once(',').unwrap_or((after, ""));
        pairs.push((pattern.to_owned(), device.to_owned()));
    }
    Ok(List(pairs))
}

/// `DEVICE=SIZE`, or a size alone. `G` and `GB` are powers of ten, and `GiB` of two.
pub(crate) fn budget(text: &str) -> Result<(Option<String>, u64), String> {
    let (device, size) = text.split_once('=').map_or((None, text), |(device, size)| (Some(device.to_owned()), size));
    Ok((device, parse_size::parse_size(size).map_err(|_| "expected DEVICE=SIZE, such as CUDA0=6GiB")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_take_commas_slashes_and_fractions() {
        assert_eq!(proportions("3/1"), proportions("3, 1"));
        assert_eq!(proportions("0.75,0.25"), Ok(List(vec![0.75, 0.25])));
        assert!(["-1,2", "nan", "3,,1"].iter().all(|text| proportions(text).is_err()));
    }

    #[test]
    fn a_pattern_may_hold_commas() {
        let expected = [(r"blk\.\d{1,2}", "CPU"), ("output", "CUDA0")].map(|(a, b)| (a.to_owned(), b.to_owned()));
        assert_eq!(overrides(r"blk\.\d{1,2}=CPU,output=CUDA0"), Ok(List(expected.to_vec())));
    }

    #[test]
    fn budgets_take_units() {
        assert_eq!(budget("CUDA0=1.5GiB"), Ok((Some("CUDA0".into()), 3 << 29)));
        assert_eq!(budget("200m"), Ok((None, 200_000_000)));
    }
}
