"""How each family of byte-level vocabularies cuts text into words before merging.

A file names its family in `tokenizer.ggml.pre`. Each pattern cuts the pieces that the
one before it left.
"""

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_POROS = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
# DeepSeek lists the cased letters of an older Unicode.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}\x{295}&&[^\x{560}\x{587}\x{588}\x{10c7}-\x{10ff}"
    r"\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}\x{a790}-\x{a7ff}\x{ab30}-\x{ab6f}"
    r"\x{1d400}-\x{1dfff}]]"
)


def _by_letters(digits: str, letters: str = r"\p{L}", ends: str = r"[\r\n]*") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+{ends}"
    return f"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}|{others}|{_SPACES}"


def _by_case(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# These start with BOS unless told not to.
LIKE_LLAMA3 = "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2"
STARTING_WITH_BOS = {*LIKE_LLAMA3.split(), "tekken", "pixtral"}
# These look a word up whole before merging.
WHOLE_WORDS = STARTING_WITH_BOS | {"glm4", "glm5", "minicpm5"}
COMPOSED = {"qwen2", "qwen35", "deepseek-r1-qwen"}

_FAMILIES = {
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling": [_GPT2],
    "gigachat a.x-4.0 mellum exaone4": [_GPT2],
    "smollm starcoder refact command-r codeshell exaone minerva-7b": [_DIGIT, _GPT2],
    f"{LIKE_LLAMA3} dbrx smaug-bpe chatglm-bpe glm4 glm5": [_by_letters(_THREE_DIGITS)],
    "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez domyn-edge": [_by_letters(_DIGIT)],
    "stablelm2 hunyuan solar-open grok-2": [_by_letters(_DIGIT)],
    "qwen35": [_by_letters(_DIGIT, r"\p{L}\p{M}")],
    "seed-coder": [_by_letters(_DIGIT, ends="")],
    "minicpm5": [_THREE_DIGITS, _by_letters(r"\p{N}+")],
    "tekken pixtral": [_by_case(_DIGIT)],
    "gpt-4o llama4 kanana2 talkie minimax-m2": [
        _by_case(_THREE_DIGITS, f"{_CONTRACTION}?")
    ],
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"],
    "poro-chat bloom gpt3-finnish": [_POROS],
    "viking": [_POROS, _DIGIT],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT],
    "deepseek-llm": [
        r"[\r\n]",
        rf"\s?{_CASED}+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        _CJK,
        r"\p{N}+",
    ],
    "deepseek-v3 hunyuan-dense joyai-llm": [
        _THREE_DIGITS,
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
        rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
    ],
}
PATTERNS = {name: cuts for names, cuts in _FAMILIES.items() for name in names.split()}
