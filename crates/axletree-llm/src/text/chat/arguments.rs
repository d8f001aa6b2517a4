//! Python's way of passing arguments: each by position or by name.

use std::fmt::Display;

use minijinja::value::{Kwargs, from_args};
use minijinja::{Error, ErrorKind, State, Value};

pub(super) type Result<T = Value> = std::result::Result<T, Error>;

pub(super) fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Undefined if it was not given.
pub(super) struct Argument(pub(super) Value);

impl Argument {
    pub(super) fn given(&self) -> Option<&Value> {
        Some(&self.0).filter(|value| !value.is_undefined() && !value.is_none())
    }

    pub(super) fn is_true(&self) -> bool {
        self.0.is_true()
    }

    pub(super) fn text(&self) -> Result<Option<&str>> {
        self.given().map(|value| value.as_str().ok_or_else(|| invalid("an argument must be a string"))).transpose()
    }

    pub(super) fn required_text(&self) -> Result<&str> {
        self.text()?.ok_or_else(|| ErrorKind::MissingArgument.into())
    }

    pub(super) fn integer(&self) -> Result<Option<i64>> {
        self.given().map(|value| i64::try_from(value.clone())).transpose()
    }

    /// A count that is unlimited if it is negative or not given.
    pub(super) fn limit(&self) -> Result<usize> {
        Ok(self.integer()?.and_then(|count| count.try_into().ok()).unwrap_or(usize::MAX))
    }

    /// A length of text to make, which costs the template steps.
    pub(super) fn width(&self, state: &State<'_, '_>, default: usize) -> Result<usize> {
        let width = self.integer()?.map_or(default, |width| width.try_into().unwrap_or(0));
        charge(state, width).map(|()| width)
    }
}

/// Counts the making of so many bytes against the template's steps, at MiniJinja's own rate.
pub(super) fn charge(state: &State<'_, '_>, bytes: usize) -> Result<()> {
    state.consume_fuel(bytes as u64 / 64)
}

pub(super) fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Argument; N]> {
    let mut bound = bind_all(arguments, &names)?.into_iter();
    Ok(names.map(|_| Argument(bound.next().unwrap_or_default())))
}

/// One value for each name.
pub(super) fn bind_all(arguments: &[Value], names: &[&str]) -> Result<Vec<Value>> {
    let (positional, named): (&[Value], Kwargs) = from_args(arguments)?;
    if positional.len() > names.len() {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let by_name = |name: &&str| if named.has(name) { named.get::<Value>(name) } else { Ok(Value::UNDEFINED) };
    let bound = positional.iter().cloned().map(Ok).chain(names[positional.len()..].iter().map(by_name));
    let bound = bound.collect::<Result<_>>()?;
    named.assert_all_used().map(|()| bound)
}
