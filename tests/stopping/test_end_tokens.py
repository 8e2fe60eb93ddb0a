import pytest

from stopping import Vocabulary
from stopping.end_tokens import find_end_tokens

# For each family: a user's turn, an assistant's turn, what ends the whole text, and the token that closes a turn.
TEMPLATES = {
    "ChatML": ("<|im_start|>user\n{}<|im_end|>\n", "<|im_start|>assistant\n{}<|im_end|>\n", "", "<|im_end|>"),
    "Llama 2": ("<s>[INST] {} [/INST]", " {} </s>", "", "</s>"),
    "Llama 3": ("<|header|>user\n\n{}<|eot_id|>", "<|header|>assistant\n\n{}<|eot_id|>", "", "<|eot_id|>"),
    "Gemma": ("<start_of_turn>user\n{}<end_of_turn>\n", "<start_of_turn>model\n{}<end_of_turn>\n", "", "<end_of_turn>"),
    "Phi": ("<|user|>\n{}<|end|>\n", "<|assistant|>\n{}<|end|>\n", "</s>", "<|end|>"),
    "no roles": ("{}</s>", "{}</s>", "", "</s>"),
    "no closer": ("<|user|>\n{}", "<|assistant|>\n{}", "", None),
    "always prompts": ("<|user|>\n{}", "<|assistant|>\n{}", "<|assistant|>", None),
    "plain text": ("User: {}\n\n", "Assistant: {}\n\n", "", None),
}
SPECIAL = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|header|>", "<|eot_id|>"),
    *("<start_of_turn>", "<end_of_turn>", "<|user|>", "<|assistant|>", "<|end|>"),
]
VOCABULARY = Vocabulary([*map(str.encode, SPECIAL), b"a"], range(len(SPECIAL)))


def renderer(family, open_last_turn=False):
    user, assistant, ending, _ = TEMPLATES[family]

    def render(turns):
        text = "".join((user if role == "user" else assistant).format(content) for role, content in turns) + ending
        return text[: text.index(turns[-1][1]) + len(turns[-1][1])] if open_last_turn else text

    return render


@pytest.mark.parametrize("open_last_turn", [False, True])
@pytest.mark.parametrize("family", TEMPLATES)
def test_the_token_that_closes_an_assistants_turn_is_an_end_token(family, open_last_turn):
    closer = TEMPLATES[family][-1]
    found = find_end_tokens(VOCABULARY, {}, {}, None, renderer(family, open_last_turn))
    assert found == ({SPECIAL.index(closer): ("chat template",)} if closer else {})


def test_the_end_tokens_are_the_union_of_all_four_places():
    config = {"eos_token_id": 0, "text_config": {"eos_token_id": [5]}}
    assert find_end_tokens(VOCABULARY, config, {"eos_token_id": [0, 1]}, 2, renderer("ChatML")) == {
        0: ("config.json", "generation_config.json"),
        1: ("generation_config.json",),
        2: ("tokenizer",),
        3: ("chat template",),
        5: ("config.json",),
    }


@pytest.mark.parametrize("value", [None, -1, 99, True, "1", [], [None], {}])
def test_what_is_not_a_token_is_passed_over(value):
    config = {"eos_token_id": value, "text_config": value}
    assert find_end_tokens(VOCABULARY, config, config, None, lambda turns: None) == {}
