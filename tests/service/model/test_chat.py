"""Chat encoding is transformers', except that a message can never hold a special token."""

import json

import pytest
from huggingface_hub import hf_hub_download

from service.errors import CannotStart
from service.model.chat import ChatEncoder, ChatTemplate
from service.model.checkpoint import read_checkpoint
from stopping import InvalidRequest, Vocabulary
from tests.published import smol_folder
from tests.scripted import tape

LLAMA_2_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }} {{ eos_token }}"
    "{% else %}{{ bos_token }}[INST] {{ m.content | trim }} [/INST]{% endif %}{% endfor %}"
)
CHATS = [
    [("user", "Hello")],
    [("user", "")],
    [
        ("system", "Be brief."),
        ("user", " Caf\u00e9 \u7d42\U0001f30d\n\n"),
        ("assistant", "\n 42 "),
        ("user", "a < b <"),
    ],
    [("user", "{{ 1 + 1 }} <think> \ue000 \r\n\t x")],
]


@pytest.fixture(scope="module", params=["smol", "byte-level", "sentencepiece", "unigram"])
def folder(request, tmp_path_factory):
    if request.param == "smol":
        return smol_folder()
    folder = tmp_path_factory.mktemp("chat")
    if request.param != "unigram":
        tape.build(folder, [], request.param)
        return folder
    (folder / "tokenizer.json").symlink_to(hf_hub_download("FacebookAI/xlm-roberta-base", "tokenizer.json"))
    about = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": LLAMA_2_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(about | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture(scope="module")
def encoding(folder):
    checkpoint = read_checkpoint(folder)
    vocabulary = Vocabulary.from_tokenizer(checkpoint.tokenizer, checkpoint.tokenizer.get_vocab_size())
    return ChatEncoder(checkpoint.template, checkpoint.tokenizer, vocabulary), vocabulary


def test_a_chat_is_encoded_as_transformers_does(folder, encoding):
    import transformers

    # AutoTokenizer would rebuild SmolLM2's as GPT-2's, without the step of its tokenizer.json that splits digits.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for turns in CHATS:
        messages = [{"role": role, "content": content} for role, content in turns]
        wanted = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert encoding[0].encode(turns) == wanted


def test_a_special_tokens_spelling_stays_text(encoding):
    encoder, vocabulary = encoding

    def read(*contents):
        tokens = encoder.encode([("user", content) for content in contents])
        text = b"".join(vocabulary.pieces[token] for token in tokens if token not in vocabulary.special).decode()
        return [token for token in tokens if token in vocabulary.special], text

    structure, _ = read("a", "b")
    for spelling in sorted(vocabulary.special_by_spelling.keys() - {"<unk>"}):
        for contents in ([spelling, spelling * 2], [f"a {spelling[:2]}", spelling[2:]], [f"<{spelling}>", "b"]):
            special, text = read(*contents)
            assert special == structure, contents
            assert all(content in text for content in contents)


def test_a_spelling_split_between_two_joined_messages_stays_text(tmp_path):
    ids = tape.build(tmp_path, [], "byte-level").ids
    tokenizer = read_checkpoint(tmp_path).tokenizer
    template = ChatTemplate("{% for m in messages %}{{ m.content | trim }}{% endfor %}", {})
    encoder = ChatEncoder(template, tokenizer, Vocabulary.from_tokenizer(tokenizer, len(ids)))
    for contents in (["<e ", "ot>"], ["<", "eo", "t>"]):
        assert encoder.encode([("user", text) for text in contents]) == [ids[bytes([b])] for b in b"<eot>"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages[0].content + 1 }}", "cannot render"),
        ("{{ 1 // (messages | length - 1) }}", "cannot render"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_messages_that_a_template_rejects_are_an_invalid_request(source, cause):
    template = ChatTemplate(source, {})
    with pytest.raises(InvalidRequest, match=rf"chat\.messages.*{cause}"):
        template.render([("user", "hi")], prompting=True)
    assert template.render_history([("user", "hi")]) is None


def test_a_broken_template_stops_the_start():
    with pytest.raises(CannotStart, match="line 2"):
        ChatTemplate("a\n{% for %}", {})


def test_a_template_has_the_extras_that_transformers_gives():
    source = "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    rendered = ChatTemplate(source + "{{ strftime_now('%%') }}", {}).render([("user", "<é>")] * 2, prompting=False)
    assert rendered == '{"role": "user", "content": "<é>"}%'


@pytest.mark.parametrize(("known", "expected"), [("system", "system: A"), ("developer", "developer: A")])
def test_a_developer_message_is_a_system_message_unless_the_template_knows_the_role(known, expected):
    source = "{% for m in messages if m.role == 'ROLE' %}{{ m.role }}: {{ m.content }}{% endfor %}"
    assert ChatTemplate(source.replace("ROLE", known), {}).render([("developer", "A")], False) == expected
