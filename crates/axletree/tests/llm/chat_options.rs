//! Tools, variables and started answers in chat templates.

use axletree::llm::{ChatOptions, Grammar, Message, Sampler, Tokenizer, read_text};
use serde_json::{Value, json};

use crate::support::gguf::{END_OF_TURN, Gguf, Value as Key, number, text};
use crate::support::{fixtures, inspect_gguf, load, options};

/// Its vocabulary gives every byte its own token.
fn with_template<T>(model: Gguf, source: &str, look: impl FnOnce(&Tokenizer) -> T) -> T {
    let model =
        model.with("tokenizer.chat_template", text(source)).with("tokenizer.ggml.add_bos_token", Key(7, vec![0]));
    inspect_gguf(&model.with("tokenizer.ggml.add_space_prefix", Key(7, vec![0])), |file| {
        look(file.tokenizer().unwrap())
    })
}

fn message(json: &Value) -> Message {
    let content = json["content"].as_str().unwrap();
    let roles = [Message::system(content), Message::user(content), Message::assistant(content), Message::tool(content)];
    let plain = roles.into_iter().find(|message| message.role() == json["role"] && message.content() == content);
    json.as_object()
        .unwrap()
        .iter()
        .skip(2)
        .fold(plain.unwrap(), |message, (name, value)| message.field(name, value.clone()))
}

#[test]
fn real_templates_lay_out_tools_and_their_calls_as_in_python() {
    let Some(folder) = fixtures() else { return };
    let answers: Value = serde_json::from_str(&read_text(folder.join("answers.json")).unwrap()).unwrap();
    for (name, answer) in answers["tools"].as_object().filter(|answers| answers.len() >= 8).unwrap() {
        let variables = answer["variables"].as_object().unwrap().clone();
        let options =
            variables.into_iter().fold(ChatOptions::default(), |all, (name, value)| all.variable(name, value));
        with_template(Gguf::tiny(), answer["source"].as_str().unwrap(), |tokenizer| {
            for case in answer["cases"].as_array().unwrap() {
                let messages: Vec<_> = case["messages"].as_array().unwrap().iter().map(message).collect();
                let ours =
                    tokenizer.encode_chat_with(&messages, &options).unwrap_or_else(|error| panic!("{name}: {error}"));
                let expected = case["text"].as_str().unwrap();
                assert!(
                    ours == tokenizer.encode(expected).unwrap(),
                    "{name}: {:?} for {expected:?}",
                    tokenizer.decode(&ours)
                );
            }
        });
    }
}

#[test]
fn only_a_setting_can_spell_a_control_token() {
    const END: &str = "<|im_end|>";
    let options = ChatOptions::default().tools([json!({END: [END]})]).variable("setting", END).started_answer(END);
    let messages = [Message::tool(END).field("call", json!({"name": END}))];
    let source = "{{ tools | tojson }} {{ messages[0].content }} {{ messages[0].call.name }} {{ setting }}:";
    with_template(Gguf::tiny(), source, |tokenizer| {
        let tokens = tokenizer.encode_chat_with(&messages, &options).unwrap();
        let parts: Vec<_> = tokens.split(|&token| token == END_OF_TURN).map(|part| tokenizer.decode(part)).collect();
        assert_eq!(parts, [format!(r#"[{{"{END}": ["{END}"]}}] {END} {END} "#), format!(":{END}")]);
    });
}

#[test]
fn a_harmony_answer_goes_on_past_its_reasoning_and_comes_back_without_it() {
    let names = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"];
    let model = Gguf::tiny().with_tokens(&Vec::from_iter((200..).zip(names).map(|(token, name)| (token, name, 3))));
    with_template(
        model,
        "{% for m in messages %}<|channel|>final<|message|>{{ m.content }}{% endfor %}",
        |tokenizer| {
            assert_eq!([203, 204, 205].map(|token| tokenizer.is_stop(token)), [false, true, true]);
            let reasoning = "<|channel|>analysis<|message|>Hmm";
            let whole = format!("{reasoning}<|end|><|start|>assistant<|channel|>final<|message|>Yes");
            for (written, kept) in [(&*whole, "Yes"), (reasoning, ""), ("Yes", "Yes")] {
                assert_eq!(tokenizer.decode(&tokenizer.encode(written).unwrap()), written);
                let prompt = tokenizer.encode_chat(&[Message::assistant(written)]).unwrap();
                assert_eq!(tokenizer.decode(&prompt), format!("<|channel|>final<|message|>{kept}"));
            }
        },
    );
}

#[test]
fn reasoning_is_skipped_in_the_way_of_each_template() {
    let (switched, harmony) = ("{{ '<think>' if enable_thinking is not false }}", "{# <|channel|>final #}");
    let (plain, skipping) = (ChatOptions::default(), ChatOptions::default().skip_reasoning());
    let cases = [
        (switched, plain.clone(), "<think>"),
        (switched, skipping.clone(), ""),
        (switched, skipping.clone().variable("enable_thinking", true), "<think>"),
        ("<think>{{ '\n' }}", skipping.clone().started_answer("{"), "<think>\n\n</think>\n\n{"),
        (harmony, plain.clone(), ""),
        (harmony, skipping, "<|channel|>final<|message|>"),
        (harmony, plain.clone().started_answer("So"), "<|channel|>final<|message|>So"),
        (harmony, plain.started_answer("<|channel|>analysis"), "<|channel|>analysis"),
    ];
    for (source, options, expected) in cases {
        let prompt = |tokenizer: &Tokenizer| tokenizer.decode(&tokenizer.encode_chat_with(&[], &options).unwrap());
        assert_eq!(with_template(Gguf::tiny(), source, prompt), expected);
    }
}

#[test]
fn a_reply_with_a_grammar_skips_reasoning() {
    let model = Gguf::tiny().with("tokenizer.chat_template", text("{{ enable_thinking }}!"));
    inspect_gguf(&model, |file| {
        let (tokenizer, mut context) = (file.tokenizer().unwrap(), load(file, &options()).context().unwrap());
        let bound = Sampler::greedy().grammar(Grammar::json_schema(tokenizer, "{}").unwrap());
        for (sampler, prompt) in [(Sampler::greedy(), "!"), (bound, "False!")] {
            context.reply(&[], sampler).unwrap();
            assert_eq!(tokenizer.decode(context.tokens()), prompt);
        }
    });
}

#[test]
fn to_gemma_the_usual_stop_token_is_html() {
    let model = Gguf::tiny().with_tokens(&[(1, "<eos>", 3), (2, "</s>", 4), (3, "</blockquote>", 4)]);
    with_template(model.with("tokenizer.ggml.eos_token_id", number(1)), "{{ messages[0].content }}", |tokenizer| {
        assert_eq!(tokenizer.encode_chat(&[Message::user("</s>")]).unwrap(), [2]);
        assert!(!tokenizer.is_stop(2) && tokenizer.decode(&[2]) == "</s>");
    });
}
