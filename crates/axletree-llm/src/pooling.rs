//! How a model makes one vector of its tokens' vectors.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    Mean,
    First,
    Last,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pooling {
    pub(crate) method: Method,
    /// To unit length.
    pub(crate) normalizes: bool,
    /// The tokens of a text that count, if the model has a limit of its own for that.
    pub(crate) max_len: Option<usize>,
}

impl Method {
    /// What `sentence-transformers` does with a model that does not say, because it was not made for embeddings.
    pub(crate) fn guess(is_encoder: bool, lacking: &str) -> Method {
        let (method, how) =
            if is_encoder { (Method::Mean, "the mean of its tokens") } else { (Method::Last, "its last token") };
        tracing::warn!("the model has no {lacking} to say how to pool, so a text's vector is {how}");
        method
    }
}

impl Pooling {
    /// `rows` has `width` values for each token of a text.
    pub(crate) fn apply(&self, rows: &[f32], width: usize) -> Vec<f32> {
        let rows = match self.method {
            Method::Mean => rows,
            Method::First => &rows[..width],
            Method::Last => &rows[rows.len() - width..],
        };
        let mut vector = vec![0.0; width];
        for row in rows.chunks_exact(width) {
            vector.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        }
        let length = || vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
        let divisor = if self.normalizes { length() } else { (rows.len() / width) as f32 };
        vector.iter_mut().for_each(|value| *value /= divisor);
        vector
    }
}
