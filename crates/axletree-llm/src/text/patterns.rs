//! The word patterns with which each family of models was trained. Where llama.cpp approximates one for want of
//! Unicode classes, this is the original.

/// A pattern in the style of GPT-4's: these alternatives, then runs of white space.
macro_rules! words {
    ($($alternative:expr),+) => {
        concat!($($alternative, "|",)+ r"\s*[\r\n]+|\s+(?!\S)|\s+")
    };
}

macro_rules! contraction {
    () => {
        "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    };
}

/// Letters, after at most one other character.
macro_rules! word {
    () => {
        word!(r"\p{L}+")
    };
    ($($letters:expr),+) => {
        concat!(r"[^\r\n\p{L}\p{N}]?", $($letters),+)
    };
}

/// A word that ends before the next capital, as in camel case. `$except` narrows both classes.
macro_rules! cased_word {
    ($except:expr, $($ending:expr),+) => {
        concat!(
            word!(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", $except, r"]*[\p{Ll}\p{Lm}\p{Lo}\p{M}", $except, "]+", $($ending),+),
            "|",
            word!(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", $except, r"]+[\p{Ll}\p{Lm}\p{Lo}\p{M}", $except, "]*", $($ending),+),
        )
    };
}

/// A run of signs, and what may follow it.
macro_rules! signs {
    () => {
        signs!(r"[\r\n]*")
    };
    ($tail:expr) => {
        concat!(r" ?[^\s\p{L}\p{N}]+", $tail)
    };
}

pub(crate) const DIGIT: &str = r"\p{N}";
pub(crate) const NUMBER: &str = r"\p{N}+";
pub(crate) const THREE_DIGITS: &str = r"\p{N}{1,3}";
/// Groups a [`NUMBER`] from the right.
pub(crate) const THOUSANDS: &str = r"\p{N}{1,3}(?=(?:\p{N}{3})*\z)";
pub(crate) const PUNCTUATION: &str = r"[\p{P}!-/:-@\[-`{-~]";
pub(crate) const LINE_BREAK: &str = r"[\r\n]";
pub(crate) const LINES: &str = r"[^\n]+|\n+";

pub(crate) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub(crate) const LLAMA3: &str = words!(contraction!(), word!(), r"\p{N}{1,3}", signs!());
pub(crate) const QWEN2: &str = words!(contraction!(), word!(), r"\p{N}", signs!());
pub(crate) const QWEN35: &str =
    words!(contraction!(), word!(r"[\p{L}\p{M}]+"), r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*");
pub(crate) const MINICPM5: &str = words!(contraction!(), word!(), r"\p{N}+", signs!());
pub(crate) const SEED_CODER: &str = words!(contraction!(), word!(), r"\p{N}", signs!(""));
pub(crate) const UFAKZEKA: &str = words!(word!(), r"\p{N}", signs!());
pub(crate) const K2_HORIZON: &str =
    words!(contraction!(), word!(r"[\p{L}\p{M}\x{200C}\x{200D}]+"), r"\p{N}{1,3}", signs!());
pub(crate) const EXAONE_MOE: &str =
    words!(contraction!(), word!(r"\p{L}(?:\p{M}| ?\p{L})*"), r"\p{N}", signs!(r"[\r\n/]?"));
pub(crate) const JAIS2: &str = concat!(
    contraction!(),
    "|",
    word!(),
    r"|\p{N}{1,3}|",
    signs!(),
    r"|\s*[\r\n]+|(?:\s{512}|\s{256}|\s{128}|\s{64}|\s{32}|\s{16}|\s{8}|\s{4}|\s{1,2})(?!\S)|\s",
);

pub(crate) const TEKKEN: &str = words!(cased_word!("", ""), r"\p{N}", signs!(r"[\r\n/]*"));
pub(crate) const TEKKEN_THOUSANDS: &str =
    words!(cased_word!("", ""), r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))", signs!(r"[\r\n/]*"));
pub(crate) const GPT4O: &str = words!(cased_word!("", contraction!(), "?"), r"\p{N}{1,3}", signs!(r"[\r\n/]*"));
pub(crate) const YOUTU: &str = words!(cased_word!("", contraction!(), "?"), r"\p{N}", signs!(r"[\r\n/]*"));
pub(crate) const FLINT: &str = words!(cased_word!("", contraction!(), "?"), r" ?[\p{P}\p{S}]+[\r\n]*");
pub(crate) const KIMI: &str =
    words!(r"\p{Han}+", cased_word!(r"&&[^\p{Han}]", contraction!(), "?"), r"\p{N}{1,3}", signs!());

pub(crate) const DEEPSEEK3: &str =
    words!(r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*");
pub(crate) const SPARK: &str =
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+";
pub(crate) const BLOOM: &str = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C})]+";
pub(crate) const CHINESE_AND_KANA: &str = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{309F}\x{30A0}-\x{30FF}]+";
pub(crate) const DEEPSEEK_CJK: &str = r"[\x{4E00}-\x{9FA5}\x{800}-\x{4E00}\x{AC00}-\x{D7FF}]+";
pub(crate) const DEEPSEEK_SIGNS: &str =
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+";
pub(crate) const DEEPSEEK_LETTERS: &str = concat!(
    r"\s?[A-Za-z\x{B5}\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{1BA}\x{1BC}-\x{1BF}\x{1C4}-\x{293}\x{295}-\x{2AF}",
    r"\x{370}-\x{373}\x{376}\x{377}\x{37B}-\x{37D}\x{37F}\x{386}\x{388}-\x{38A}\x{38C}\x{38E}-\x{3A1}\x{3A3}-",
    r"\x{3F5}\x{3F7}-\x{481}\x{48A}-\x{52F}\x{531}-\x{556}\x{10A0}-\x{10C5}\x{13A0}-\x{13F5}\x{13F8}-\x{13FD}",
    r"\x{1C90}-\x{1CBA}\x{1CBD}-\x{1CBF}\x{1D00}-\x{1D2B}\x{1D6B}-\x{1D77}\x{1D79}-\x{1D9A}\x{1E00}-\x{1F15}",
    r"\x{1F18}-\x{1F1D}\x{1F20}-\x{1F45}\x{1F48}-\x{1F4D}\x{1F50}-\x{1F57}\x{1F59}\x{1F5B}\x{1F5D}\x{1F5F}-",
    r"\x{1F7D}\x{1F80}-\x{1FB4}\x{1FB6}-\x{1FBC}\x{1FBE}\x{1FC2}-\x{1FC4}\x{1FC6}-\x{1FCC}\x{1FD0}-\x{1FD3}",
    r"\x{1FD6}-\x{1FDB}\x{1FE0}-\x{1FEC}\x{1FF2}-\x{1FF4}\x{1FF6}-\x{1FFC}\x{2102}\x{2107}\x{210A}-\x{2113}",
    r"\x{2115}\x{2119}-\x{211D}\x{2124}\x{2126}\x{2128}\x{212A}-\x{212D}\x{212F}-\x{2134}\x{2139}\x{213C}-",
    r"\x{213F}\x{2145}-\x{2149}\x{214E}\x{2183}\x{2184}\x{2C00}-\x{2C7B}\x{2C7E}-\x{2CE4}\x{2CEB}-\x{2CEE}",
    r"\x{2CF2}\x{2CF3}\x{A640}-\x{A66D}\x{A680}-\x{A69B}\x{A722}-\x{A76F}\x{A771}-\x{A787}\x{A78B}-\x{A78E}",
    r"\x{AB70}-\x{ABBF}\x{FB00}-\x{FB06}\x{FB13}-\x{FB17}\x{FF21}-\x{FF3A}\x{FF41}-\x{FF5A}\x{10400}-\x{1044F}",
    r"\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}\x{10C80}-\x{10CB2}\x{10CC0}-\x{10CF2}\x{118A0}-\x{118DF}\x{1E900}-",
    r"\x{1E943}]+",
);
pub(crate) const YOUTU_SCRIPTS: &str = concat!(
    r"[\x{AC00}-\x{D7A3}\x{3131}-\x{318E}]+|[\x{FF01}\x{2026}\x{201C}\x{201D}\x{2018}\x{2019}\x{2014}\x{FF1A}",
    r"\x{FF1B}\x{FF0C}\x{3001}-\x{303F}\x{FE30}-\x{FE4F}]+|[\x{3105}-\x{312F}]+|[\x{4E00}-\x{9FA5}\x{3040}-",
    r"\x{309F}\x{30A0}-\x{30FF}]+",
);
pub(crate) const AFMOE_SCRIPTS: &str = concat!(
    r"[\x{4E00}-\x{9FFF}\x{3400}-\x{4DBF}\x{8C48}-\x{FAFF}\x{3040}-\x{309F}\x{30A0}-\x{30FF}\x{FF65}-\x{FF9F}",
    r"\x{2F00}-\x{2FDF}\x{E40}-\x{E7F}\x{E80}-\x{EFF}\x{1780}-\x{17FF}\x{1000}-\x{109F}\x{AA60}-\x{AA7F}\x{A9E0}",
    r"-\x{A9FF}\x{AC00}-\x{D7AF}\x{1100}-\x{11FF}]+",
);
