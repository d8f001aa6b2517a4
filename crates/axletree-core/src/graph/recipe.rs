//! How each value's layout follows from the variables, so that it can be worked out again for each size.

use super::{Dim, Graph};
use crate::error::ensure;
use crate::op::shapes;
use crate::{DType, Layout, Op, Result};

#[derive(Clone, Debug)]
pub(super) enum Recipe {
    Input(DType, Vec<Dim>),
    Stored(Layout),
    Result { op: Op, inputs: Vec<usize>, dtype: Option<DType> },
    Reshape { of: usize, dims: Vec<Dim> },
    Permute { of: usize, order: [usize; 4] },
    // Without a start, it reaches to the end.
    Slice { of: usize, axis: usize, start: Option<usize>, len: Dim },
}

impl Recipe {
    pub(super) fn layout(&self, earlier: &[Layout], size_of: impl Fn(&Dim) -> usize) -> Result<Layout> {
        let sizes = |dims: &[Dim]| dims.iter().map(&size_of).collect::<Vec<_>>();
        match self {
            Recipe::Input(dtype, dims) => Layout::new(*dtype, &sizes(dims)),
            Recipe::Stored(layout) => Ok(*layout),
            Recipe::Result { op, inputs, dtype } => {
                let inputs: Vec<Layout> = inputs.iter().map(|&input| earlier[input]).collect();
                let natural = shapes::infer(op, &inputs)?;
                let Some(dtype) = dtype else { return Ok(natural) };
                let converted = Layout::new(*dtype, &natural.shape())?;
                shapes::check(op, &inputs, &converted).map(|()| converted)
            }
            Recipe::Reshape { of, dims } => earlier[*of].reshape(&sizes(dims)),
            Recipe::Permute { of, order } => earlier[*of].permute(*order),
            Recipe::Slice { of, axis, start, len } => {
                let (whole, len) = (earlier[*of], size_of(len));
                let start = start.unwrap_or(whole.shape().get(*axis).map_or(0, |end| end.saturating_sub(len)));
                whole.slice(*axis, start..start.saturating_add(len))
            }
        }
    }
}

impl Graph {
    /// Every value's layout when the variables have these sizes.
    pub(crate) fn layouts_at(&self, sizes: &[usize]) -> Result<Vec<Layout>> {
        let mut layouts = Vec::with_capacity(self.recipes.len());
        for (recipe, at_bounds) in self.recipes.iter().zip(&self.layouts) {
            let layout =
                recipe.layout(&layouts, |dim| dim.variable.map_or(dim.bound, |variable| sizes[variable.index]))?;
            ensure!(layout.size() <= at_bounds.size(), "{layout} outgrows the {at_bounds} that was planned");
            layouts.push(layout);
        }
        Ok(layouts)
    }

    /// Whether the value covers its storage, in order, at every size.
    pub(crate) fn is_whole(&self, mut value: usize) -> bool {
        while let Recipe::Reshape { of, .. } = self.recipes[value] {
            value = of;
        }
        value == self.storage(value).root
    }
}
