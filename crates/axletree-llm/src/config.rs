//! A model's mathematics, layer by layer, whichever architecture and format it came from.

use std::sync::Arc;

use axletree_core::{Glu, Unary};

use crate::rope::Rope;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    /// GGUF's name for it.
    pub(crate) architecture: &'static str,
    pub(crate) width: usize,
    pub(crate) vocabulary_len: usize,
    pub(crate) trained_context_len: usize,
    pub(crate) norm: Norm,
    pub(crate) embedding_scale: Option<f32>,
    /// As BERT: learned positions, attention in both directions, and no logits.
    pub(crate) is_encoder: bool,
    pub(crate) layers: Vec<Layer>,
    pub(crate) logit_softcap: Option<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Norm {
    Rms {
        epsilon: f32,
    },
    /// With a bias.
    Layer {
        epsilon: f32,
    },
}

/// The mixer and then the feed-forward each add their result to the residual stream.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub(crate) mixer: Mixer,
    pub(crate) mixer_norms: Norms,
    pub(crate) feed_forward: FeedForward,
    pub(crate) feed_forward_norms: Norms,
}

impl Layer {
    /// With a norm before each half, as in Llama.
    pub(crate) fn pre_norm(mixer: Mixer, feed_forward: FeedForward) -> Layer {
        let [mixer_norms, feed_forward_norms] = ["attn_norm", "ffn_norm"].map(Norms::before);
        Layer { mixer, mixer_norms, feed_forward, feed_forward_norms }
    }
}

/// The GGUF names of the norms around half a layer: `x = sum(x + output(half(input(x))))`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Norms {
    pub(crate) input: Option<&'static str>,
    pub(crate) output: Option<&'static str>,
    pub(crate) sum: Option<&'static str>,
}

impl Norms {
    pub(crate) fn before(input: &'static str) -> Norms {
        Norms { input: Some(input), output: None, sum: None }
    }

    pub(crate) fn around(input: &'static str, output: &'static str) -> Norms {
        Norms { output: Some(output), ..Norms::before(input) }
    }

    pub(crate) fn after_sum(sum: &'static str) -> Norms {
        Norms { input: None, output: None, sum: Some(sum) }
    }
}

/// What moves information between tokens.
#[derive(Clone, Debug)]
pub(crate) enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
}

#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    /// Multiplies the scores.
    pub(crate) scale: f32,
    /// How many tokens, itself included, a token attends to.
    pub(crate) window: Option<usize>,
    /// Layers that share one also share its table of angles.
    pub(crate) rope: Option<Arc<Rope>>,
    /// Each head of the queries and keys is normed before the rope.
    pub(crate) has_qk_norm: bool,
    pub(crate) has_sinks: bool,
    /// Each head of queries is followed by a gate, whose sigmoid multiplies that head's result.
    pub(crate) has_gate: bool,
}

impl Attention {
    /// The rows of the Q, K and V matrices.
    pub(crate) fn qkv_rows(&self) -> [usize; 3] {
        [self.heads * (1 + usize::from(self.has_gate)), self.kv_heads, self.kv_heads].map(|heads| heads * self.head_dim)
    }
}

/// A short convolution and a gated delta rule, which keep a state of fixed size in place of a KV cache.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeltaNet {
    pub(crate) key_heads: usize,
    pub(crate) value_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) taps: usize,
    /// Whether neighbouring value heads share a key head. Otherwise they take the key heads in turn.
    pub(crate) groups_heads: bool,
}

impl DeltaNet {
    /// Queries, keys and values, which are convolved together.
    pub(crate) fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * self.head_dim
    }

    pub(crate) fn values(&self) -> usize {
        self.value_heads * self.head_dim
    }

    /// What one sequence keeps: the convolution's last inputs, and the delta rule's matrices.
    pub(crate) fn state_lens(&self) -> [usize; 2] {
        [(self.taps - 1) * self.channels(), self.values() * self.head_dim]
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum FeedForward {
    /// `down(activation(up(x)))`
    Plain {
        width: usize,
        activation: Unary,
    },
    /// `down(glu(gate(x), up(x)))`
    Gated {
        width: usize,
        glu: Glu,
    },
    Experts(Experts),
}

/// Gated feed-forwards, of which a router picks a few for each token.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Experts {
    pub(crate) count: usize,
    pub(crate) used: usize,
    pub(crate) width: usize,
    pub(crate) glu: Glu,
    /// Whether the softmax that weighs them is over those picked, rather than over all.
    pub(crate) renormalizes: bool,
    /// The width of one more, which every token passes, weighed by a sigmoid gate.
    pub(crate) shared_width: Option<usize>,
}

impl Config {
    pub(crate) fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::DeltaNet(_) => None,
        })
    }

    pub(crate) fn is_recurrent(&self) -> bool {
        self.attentions().count() < self.layers.len()
    }
}
