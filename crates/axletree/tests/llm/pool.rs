//! Many sequences in one cache, and going back in layers that forget.

use std::collections::BTreeMap;

use axletree::llm::{Ending, Model, ModelFile, ModelOptions, Placement, Pool, Sampler, Sequence};
use axletree::{Cancel, DType, ErrorKind};

use crate::support::gguf::{Gguf, VOCABULARY_LEN};
use crate::support::{assert_close, assert_error, fixtures, gpu, gpus, inspect_gguf, load, options, registry, tokens};

/// Only the order of sums differs.
const TOLERANCE: f32 = 1e-3;

fn exact() -> ModelOptions {
    options().cache_types(DType::F32, DType::F32).context_len(1024).batch_len(24)
}

/// Full attention; windows; recurrent layers; and experts with sinks.
fn each_kind(test: impl Fn(&ModelFile)) {
    inspect_gguf(&Gguf::tiny(), &test);
    for name in ["gemma3.gguf", "qwen35moe.gguf", "gpt-oss.gguf"] {
        fixtures().inspect(|folder| test(&ModelFile::open(folder.join(name)).unwrap()));
    }
}

fn text(len: usize, seed: u64) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.u32(..256)).collect()
}

#[track_caller]
fn assert_as_alone(model: &Model, tokens: &[u32], logits: &[f32]) {
    assert_close(logits, model.context().unwrap().eval(tokens).unwrap(), TOLERANCE);
}

fn finish(pool: &mut Pool) {
    while !pool.step().unwrap().is_empty() {}
}

#[test]
fn each_sequence_gets_the_logits_that_it_would_alone_whatever_the_others_do() {
    each_kind(|file| {
        // Too few slots and cells for all, so that some wait and some are evicted.
        let mut pool = load(file, &exact().context_len(512).sequences(5)).pool().unwrap();
        let (alone, prefix, mut random) =
            (load(file, &exact().batch_len(512)), text(70, 0), fastrand::Rng::with_seed(7));
        let (mut live, mut compared) = (Vec::<Sequence>::new(), 0);
        for round in 0..40 {
            if live.len() < 7 {
                let own = text([1, 5, 30, 150][random.usize(..4)], round + 1);
                live.push(pool.add(&[&prefix[..[0, 3, 70][random.usize(..3)]], &own].concat()).unwrap());
            }
            for sequence in pool.step().unwrap() {
                let fork = (random.u8(..8) == 0).then(|| pool.fork(sequence).unwrap());
                live.extend(fork);
                for sequence in fork.into_iter().chain([sequence]) {
                    if random.u8(..3) == 0 {
                        assert_as_alone(&alone, pool.tokens(sequence).unwrap(), pool.logits(sequence).unwrap());
                        compared += 1;
                    }
                    pool.push(sequence, &text([1, 1, 1, 9][random.usize(..4)], random.u64(..))).unwrap();
                }
            }
            if random.u8(..3) == 0 {
                pool.remove(live.swap_remove(random.usize(..live.len())));
            }
        }
        assert!(compared > 20, "{compared}");
    });
}

#[test]
fn a_padded_batch_changes_nothing() {
    each_kind(|file| {
        let model = load(file, &exact().sequences(12));
        let mut pool = model.pool().unwrap();
        let sequences = Vec::from_iter((0..9).map(|seed| pool.add(&text(2, seed)).unwrap()));
        finish(&mut pool);
        for token in [5, 6] {
            sequences.iter().for_each(|&sequence| pool.push(sequence, &[token]).unwrap());
            let prompt = pool.add(&text(17, token.into())).unwrap();
            assert_eq!(pool.step().unwrap(), [&sequences[..], &[prompt]].concat(), "one step holds them all");
            for sequence in [sequences[0], sequences[8], prompt] {
                assert_as_alone(&model, pool.tokens(sequence).unwrap(), pool.logits(sequence).unwrap());
            }
        }
    });
}

#[test]
fn a_common_prefix_is_stored_once_and_freed_with_its_last_user() {
    each_kind(|file| {
        let mut pool = load(file, &exact().sequences(5)).pool().unwrap();
        let (empty, prefix) = (pool.room(), text(100, 0));
        let add = |pool: &mut Pool, token: u32| pool.add(&[&prefix[..], &[token; 3]].concat()).unwrap();
        let mut sequences = Vec::from_iter((1..4).map(|token| add(&mut pool, token)));
        finish(&mut pool);
        // Prompts that come together do not wait a run for the last 15 tokens or fewer.
        let together = empty - pool.room();
        assert!((100 + 3 * 3..=100 + 3 * 3 + 2 * 15).contains(&together), "{}: {together}", file.architecture());
        sequences.push(pool.fork(sequences[0]).unwrap());
        sequences.push(pool.add(&[pool.tokens(sequences[1]).unwrap(), &[9; 2]].concat()).unwrap());
        finish(&mut pool);
        assert_eq!(empty - pool.room(), together + 2, "{}", file.architecture());
        sequences.into_iter().for_each(|sequence| pool.remove(sequence));
        assert_eq!(pool.room(), empty);
    });
}

#[test]
fn sequences_that_outgrow_the_cache_take_turns() {
    inspect_gguf(&Gguf::tiny(), |file| {
        let model = load(file, &exact().context_len(256).sequences(4));
        let mut pool = model.pool().unwrap();
        (0..4).for_each(|seed| _ = pool.add(&text(40, seed)).unwrap());
        let mut finished = 0;
        while let ready @ [_, ..] = &pool.step().unwrap()[..] {
            for &sequence in ready {
                if pool.tokens(sequence).unwrap().len() < 100 {
                    pool.push(sequence, &[9]).unwrap();
                    continue;
                }
                assert_as_alone(&model, pool.tokens(sequence).unwrap(), pool.logits(sequence).unwrap());
                pool.remove(sequence);
                finished += 1;
            }
        }
        assert_eq!(finished, 4);
    });
}

#[test]
fn an_idle_sequence_gives_way_and_comes_back() {
    inspect_gguf(&Gguf::tiny(), |file| {
        let model = load(file, &exact());
        let mut pool = model.pool().unwrap();
        let [first, second] = [1, 2].map(|seed| pool.add(&text(10, seed)).unwrap());
        assert_eq!(
            [pool.step().unwrap(), pool.step().unwrap(), pool.step().unwrap()],
            [vec![first], vec![second], vec![]]
        );
        pool.push(first, &[3]).unwrap();
        assert_eq!(pool.step().unwrap(), [first]);
        assert_as_alone(&model, pool.tokens(first).unwrap(), pool.logits(first).unwrap());

        assert_error(pool.logits(second), ErrorKind::InvalidInput, &["no logits"]);
        assert_error(pool.push(first, &[VOCABULARY_LEN as u32]), ErrorKind::InvalidInput, &["vocabulary"]);
        assert_error(pool.add(&[1; 1025]), ErrorKind::InvalidInput, &["1025", "1024"]);
        pool.remove(first);
        assert_error(pool.fork(first), ErrorKind::InvalidInput, &["no such sequence"]);
    });
}

#[test]
fn a_cancelled_step_loses_nothing() {
    each_kind(|file| {
        let model = load(file, &exact().sequences(2));
        let mut pool = model.pool().unwrap();
        let sequences = [1, 2].map(|seed| pool.add(&text(60, seed)).unwrap());
        finish(&mut pool);
        sequences.iter().for_each(|&sequence| pool.push(sequence, &[4]).unwrap());
        let cancel = Cancel::new();
        cancel.cancel();
        pool.set_cancel(cancel);
        assert_error(pool.step(), ErrorKind::Cancelled, &[]);
        pool.set_cancel(Cancel::new());
        let ready = pool.step().unwrap();
        assert_as_alone(&model, pool.tokens(ready[0]).unwrap(), pool.logits(ready[0]).unwrap());
    });
}

#[test]
fn answers_are_those_of_a_context_and_cancelling_one_disturbs_no_other() {
    inspect_gguf(&Gguf::tiny(), |file| {
        let model = load(file, &exact().context_len(40).sequences(3));
        let sampler = |index: usize| Sampler::default().seed(index as u64).max_tokens([0, 12, 12, 12, 99][index]);
        let mut generations = model.pool().unwrap().generations();
        let sequences =
            Vec::from_iter((0..5).map(|index| generations.generate(&tokens(20 + index), sampler(index)).unwrap()));
        let mut answers = BTreeMap::<Sequence, (String, Option<Ending>)>::new();
        while let Some(piece) = generations.next().transpose().unwrap() {
            let answer = answers.entry(piece.sequence).or_default();
            assert_eq!(std::mem::replace(&mut answer.1, piece.ending), None);
            answer.0 += &piece.text;
            if piece.sequence == sequences[2] {
                generations.cancel(sequences[2]);
            }
        }
        assert_eq!(answers[&sequences[2]].1, None);
        for index in [0, 1, 3, 4] {
            let mut context = model.context().unwrap();
            let mut alone = context.generate(&tokens(20 + index), sampler(index)).unwrap();
            let text: String = alone.by_ref().map(Result::unwrap).collect();
            assert_eq!(answers[&sequences[index]], (text, alone.ending()), "{index}");
        }
    });
}

#[test]
fn a_pool_stays_within_its_plan() {
    inspect_gguf(&Gguf::tiny(), |file| {
        let simulators = gpus([gpu()]);
        let placement = Placement::new(&registry(&simulators), file, &exact().sequences(8)).unwrap();
        let planned = placement.devices()[0].total();
        let mut pool = placement.load().unwrap().pool().unwrap();
        (0..20).for_each(|seed| _ = pool.add(&text(100, seed)).unwrap());
        finish(&mut pool);
        let peak = simulators[0].peak_bytes();
        assert!(peak <= planned && peak > planned / 2, "{peak} of {planned}");
    });
}

#[test]
fn windowed_layers_keep_only_their_window() {
    let Some(folder) = fixtures() else { return };
    let cache = |name: &str, len: usize| {
        let file = ModelFile::open(folder.join(name)).unwrap();
        Placement::new(&registry(&[]), &file, &exact().context_len(len)).unwrap().devices()[0].cache
    };
    assert_eq!(cache("phi3-window.gguf", 8192), cache("phi3-window.gguf", 256));
    // Every other layer has one.
    assert_eq!(2 * cache("gpt-oss.gguf", 8192), (32 + 1) * cache("gpt-oss.gguf", 256));
}

#[test]
fn a_context_goes_back_any_distance_and_again_for_nothing() {
    each_kind(|file| {
        let (model, text) = (load(file, &exact()), text(300, 1));
        let mut context = model.context().unwrap();
        context.set_profiling(true);
        let mut ops_after = |len: usize| {
            context.eval(&text[context.tokens().len().min(299)..]).unwrap();
            context.truncate(len);
            context.take_events();
            assert_as_alone(&model, &[&text[..len], &[7]].concat(), context.eval(&[7]).unwrap());
            context.truncate(len);
            context.take_events().len()
        };
        let [_, _, _, again, from_nothing] = [295, 200, 100, 100, 0].map(&mut ops_after);
        assert_eq!(again, from_nothing, "{}", file.architecture());
    });
}
