//! llama.cpp's flags that clap cannot be left to read. Each works, or is refused by name with a remedy.
//!
//! clap takes `-fa` for `-f a`, so every short flag of several letters must be in one of these tables.

use std::ffi::OsString;

use clap::{Arg, Command};

/// Its spellings, separated by spaces, and our flag.
const SPELLINGS: [(&str, &str); 21] = [
    ("-cnv", "--conversation"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-dev", "--device"),
    ("-hf -hfr --hf-repo -mu --model-url", "--model"),
    ("-hff", "--hf-file"),
    ("-hft", "--hf-token"),
    ("-jf", "--json-schema-file"),
    ("-mg", "--main-gpu"),
    ("-ngl", "--n-gpu-layers"),
    ("-no-cnv --no-conversation", "--raw"),
    ("-np", "--parallel"),
    ("-nr", "--no-repack"),
    ("-ot", "--override-tensor"),
    ("-rpc", "--rpc"),
    ("-sm", "--split-mode"),
    ("-st", "--single-turn"),
    ("-sys", "--system-prompt"),
    ("-sysf", "--system-prompt-file"),
    ("-ts", "--tensor-split"),
    ("-ub", "--ubatch-size"),
];

/// They ask for what is always so.
const IMPLIED: &str = "--jinja --no-mmap --no-warmup --no-display-prompt --no-escape --no-context-shift --no-mmproj \
    --simple-io --repack -kvo --kv-offload --op-offload --perf --show-timings";
/// So do these, alone or with one of these values.
const IMPLIED_WITH_VALUE: [(&str, &str); 2] =
    [("-fa --flash-attn", "on auto 1 true enabled"), ("-fit --fit", "on auto")];
const OFF_VALUES: &str = "off 0 false disabled";

const ELSEWHERE: &str = "leave it out, or run llama.cpp itself on Axletree: see `axletree plugin`";
/// A name that ends in `*` stands for all that start so.
const REFUSED: [(&str, &str); 25] = [
    ("-fa --flash-attn", "attention is always fused, with the same results; leave it out"),
    (
        "-fit --fit -fitt --fit-target -fitc --fit-ctx",
        "the model is always fitted; steer that with --memory-budget, -c and -ngl",
    ),
    (
        "-md --model-draft -hfd -hfrd --hf-repo-draft -ngld -devd -td -tbd -Cd -Crd -Cbd -ctkd -ctvd -otd -cmoed \
         -ncmoed --spec-* --draft* --gpu-layers-draft",
        "there is no speculative decoding; leave it out, or run llama.cpp itself on Axletree: see `axletree plugin`",
    ),
    (
        "--mlock --mmap -mmp -lm --load-mode -lzm --lazy-mode -dio --direct-io --no-host",
        "the weights are copied, or with --no-repack mapped; leave it out",
    ),
    ("-tb --threads-batch", "-t sets the threads for both prefill and decode"),
    (
        "-C -Cr -Cb -Crb --cpu-mask* --cpu-range* --cpu-strict* --prio* --poll* --numa",
        "start the command under taskset, numactl or nice",
    ),
    (
        "-i --interactive -if --interactive-first -mli --multiline-input --in-prefix* --in-suffix",
        "-cnv starts a chat, in which several pasted lines are one message",
    ),
    ("--no-jinja --chat-template", "give a Jinja template with --chat-template-file, or use none with --raw"),
    ("-rea --reasoning*", "tell the template, as with --chat-template-kwargs '{\"enable_thinking\": false}'"),
    (
        "--samplers --sampler-seq --sampling-seq --top-nsigma --top-n-sigma --typical* --xtc-* --dry-* \
         --adaptive-* --dynatemp-* --mirostat* -bs --backend-sampling",
        "sampling takes --temp, --top-k, --top-p, --min-p, --logit-bias and the penalties",
    ),
    ("--lora* --control-vector* -mm -mmu --mmproj* --image* --audio --video*", ELSEWHERE),
    ("--hellaswag* --winogrande* --multiple-choice* --kl-divergence* --save-all-logits --ppl-*", ELSEWHERE),
    (
        "-embd --embedding* --embd-* --pooling",
        "`axletree embed` gives vectors, pooled and normalized as the model says, and -o sets their format",
    ),
    ("--parallel --cont-batching -cb", "only `axletree bench --parallel N` runs several sequences; leave it out"),
    (
        "--rope-* --yarn-* -gan -gaw --grp-attn-* --override-kv",
        "the model's own settings are used; change them in its config.json or GGUF keys",
    ),
    (
        "-cmoe --cpu-moe -ncmoe --n-cpu-moe --moe-cache-* -ncffn --n-cpu-ffn",
        "keep weights on the CPU with -ot, as in -ot ffn_=CPU",
    ),
    (
        "-nkvo --no-kv-offload -nopo --no-op-offload",
        "the KV cache and the ops stay with their layer; choose those with -ngl or -dev",
    ),
    (
        "--keep --context-shift --swa-* -ctxcp --ctx-checkpoints -cram --cache-ram -kvu -no-kvu --kv-unified \
         --no-kv-unified --prompt-cache*",
        "the KV cache is not shifted or saved; size it with -c",
    ),
    ("--list-devices", "run `axletree devices`"),
    ("-cl --cache-list -dr --docker-repo", "models come from the Hugging Face hub, and `hf cache ls` lists them"),
    ("--completion-bash", "run `axletree completions bash`"),
    ("-bf --binary-file", "give the prompt as text, with -f"),
    ("-pg", "measure prefill with -p, and decode after a prompt with -n and -d"),
    (
        "-v --verbose* -lv --verbosity --log-* -co --color -sp --special --display-prompt -ptc --print-token-count \
         --no-perf --no-show-timings -oe --output-err --progress",
        "standard output gets only the results, and standard error the rest; leave it out",
    ),
    ("--warmup --delay --check-tensors", "leave it out"),
];

fn lists(names: &str, flag: &str) -> bool {
    names.split(' ').any(|name| name.strip_suffix('*').map_or(name == flag, |start| flag.starts_with(start)))
}

fn look_up(table: &[(&str, &'static str)], flag: &str) -> Option<&'static str> {
    table.iter().find(|(names, _)| lists(names, flag)).map(|(_, entry)| *entry)
}

fn defined<'c>(command: &'c Command, flag: &str) -> Option<&'c Arg> {
    command.get_arguments().find(|argument| {
        let longs = argument.get_long().into_iter().chain(argument.get_all_aliases().unwrap_or_default());
        longs
            .map(|long| format!("--{long}"))
            .chain(argument.get_short().map(|short| format!("-{short}")))
            .any(|name| name == flag)
    })
}

/// The arguments as clap should see them, or why one is refused. `root` must be built.
pub(crate) fn translate(
    root: &Command,
    arguments: impl IntoIterator<Item = OsString>,
) -> Result<Vec<OsString>, String> {
    let mut arguments = arguments.into_iter().peekable();
    let (mut command, mut translated) = (root, Vec::from_iter(arguments.next()));
    while let Some(argument) = arguments.next() {
        let Some(text) = argument.to_str().filter(|text| text.starts_with('-')) else {
            command = command.find_subcommand(&argument).unwrap_or(command);
            translated.push(argument);
            // The rest is another program's.
            if command.get_name() == "exec" {
                translated.extend(&mut arguments);
            }
            continue;
        };
        let (typed, value) = text.split_at(text.find('=').unwrap_or(text.len()));
        let flag = look_up(&SPELLINGS, typed).unwrap_or(typed);
        if let Some(definition) = defined(command, flag) {
            translated.push(format!("{flag}{value}").into());
            // A prompt may look like a flag.
            translated.extend(arguments.next_if(|_| value.is_empty() && definition.is_allow_hyphen_values_set()));
            continue;
        }
        if let Some(values) = look_up(&IMPLIED_WITH_VALUE, flag) {
            let is_value = |next: &OsString| {
                next.to_str()
                    .is_some_and(|next| next.split(',').all(|value| lists(values, value) || lists(OFF_VALUES, value)))
            };
            let value = value.strip_prefix('=').map(OsString::from).or_else(|| arguments.next_if(is_value));
            if value.is_none_or(|value| lists(values, &value.to_string_lossy())) {
                continue;
            }
        }
        match look_up(&REFUSED, flag) {
            _ if lists(IMPLIED, text) => {}
            Some(remedy) => return Err(format!("llama.cpp's {typed} is not supported: {remedy}")),
            None if flag != typed => {
                return Err(format!("{typed} ({flag}) does not apply to `{}`; leave it out", command.get_name()));
            }
            None => translated.push(argument),
        }
    }
    Ok(translated)
}

#[cfg(test)]
mod tests {
    use crate::args::definition;

    fn translate(line: &str) -> Result<String, String> {
        let arguments =
            super::translate(&definition(), ["axletree"].into_iter().chain(line.split(' ')).map(Into::into))?;
        Ok(arguments[1..].join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn spellings_become_our_flags_and_values_stay() {
        let cases = [
            (
                "run -ts 3,1 -ngl=3 -p -ts -sys -fa",
                "run --tensor-split 3,1 --n-gpu-layers=3 -p -ts --system-prompt -fa",
            ),
            ("run -fa -n5 --flash-attn on --jinja -fa=auto -st", "run -n5 --single-turn"),
            ("bench -fa 1 -r 2 -n -1", "bench -r 2 -n -1"),
            ("bench -np 8", "bench --parallel 8"),
            ("check -v", "check -v"),
        ];
        for (line, expected) in cases {
            assert_eq!(translate(line).unwrap(), expected);
        }
    }

    #[test]
    fn the_rest_are_refused_by_name_with_a_remedy() {
        let cases = [
            ("run -md draft.gguf", "-md is not supported: there is no speculative"),
            ("run -fa off", "-fa is not supported: attention"),
            ("bench -fa 0,1", "-fa is not supported"),
            ("run --dry-base=2", "--dry-base is not supported: sampling takes"),
            ("run -np 8", "-np is not supported: only `axletree bench"),
            ("plan -cnv", "-cnv (--conversation) does not apply to `plan`"),
        ];
        for (line, expected) in cases {
            assert!(translate(line).unwrap_err().contains(expected), "{line}");
        }
    }
}
