//! Tools, variables and started answers in chat templates.

use axletree::llm::{ChatOptions, Message, Tokenizer, read_text};
use serde_json::{Value, json};

use crate::support::gguf::{END_OF_TURN, Gguf, Value as Key, text};
use crate::support::{fixtures, inspect_gguf};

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
