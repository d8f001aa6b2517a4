//! An op's parameters as two lists of numbers, which is how the C ABI carries them.

use super::{Rope, Sections, Window};

/// The most reals, and the most integers, that an op can have.
pub const MAX_PARAMETERS: usize = 32;

/// Each field of an op in turn: floats among the reals, all else among the integers. The rest are 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Parameters {
    /// The floats.
    pub reals: [f32; MAX_PARAMETERS],
    /// The counts and flags.
    pub integers: [u32; MAX_PARAMETERS],
}

/// A place in both lists.
#[derive(Default)]
pub(super) struct Cursor {
    pub(super) parameters: Parameters,
    pub(super) real: usize,
    pub(super) integer: usize,
}

#[derive(Default)]
pub(super) struct Names {
    pub(super) reals: Vec<String>,
    pub(super) integers: Vec<String>,
}

pub(super) trait Parameter: Copy {
    fn name(self, name: &str, names: &mut Names);
    fn write(self, to: &mut Cursor);
    fn read(from: &mut Cursor) -> Self;
}

macro_rules! numbers {
    ($($type:ty: $list:ident[$next:ident]),*) => {$(
        impl Parameter for $type {
            fn name(self, name: &str, names: &mut Names) {
                names.$list.push(name.into());
            }

            fn write(self, to: &mut Cursor) {
                to.parameters.$list[to.$next] = self;
                to.$next += 1;
            }

            fn read(from: &mut Cursor) -> $type {
                from.$next += 1;
                from.parameters.$list[from.$next - 1]
            }
        }
    )*};
}
numbers!(f32: reals[real], u32: integers[integer]);

impl Parameter for bool {
    fn name(self, name: &str, names: &mut Names) {
        names.integers.push(name.into());
    }

    fn write(self, to: &mut Cursor) {
        u32::from(self).write(to);
    }

    fn read(from: &mut Cursor) -> bool {
        u32::read(from) != 0
    }
}

impl<T: Parameter, const LEN: usize> Parameter for [T; LEN] {
    fn name(self, name: &str, names: &mut Names) {
        self.into_iter().zip(0..).for_each(|(entry, index)| entry.name(&format!("{name}[{index}]"), names));
    }

    fn write(self, to: &mut Cursor) {
        self.into_iter().for_each(|entry| entry.write(to));
    }

    fn read(from: &mut Cursor) -> [T; LEN] {
        std::array::from_fn(|_| T::read(from))
    }
}

macro_rules! structs {
    ($($name:ident { $($field:ident),* })*) => {$(
        impl Parameter for $name {
            fn name(self, _: &str, names: &mut Names) {
                $(self.$field.name(stringify!($field), names);)*
            }

            fn write(self, to: &mut Cursor) {
                $(self.$field.write(to);)*
            }

            fn read(from: &mut Cursor) -> $name {
                $name { $($field: Parameter::read(from)),* }
            }
        }
    )*};
}
structs! {
    Rope { dims, halves, base, scale, magnitude, extrapolation, ramp }
    Sections { pairs, interleaved }
    Window { stride, padding, dilation }
}
