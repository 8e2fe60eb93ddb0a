"""A chat template on a small tokenizer, with no model."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from service.model.chat import Arguments, Call, ChatEncoder, ChatOptions, ChatTemplate, Turn
from stopping import InvalidRequest, Tool, Tools, Vocabulary

NAMED = {"bos_token": "<s>", "eos_token": "</s>"}


class Chats:
    """Each byte is a token. So are `special` and `added`, of which only the first are marked special."""

    def __init__(self, source, special=(), added=()):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens([*NAMED.values(), *special])
        self.tokenizer.add_tokens([AddedToken(spelling, normalized=True) for spelling in added])
        self.template = ChatTemplate(source, NAMED)
        self.encoder = ChatEncoder(self.template, self.tokenizer, Vocabulary.from_tokenizer(self.tokenizer))

    def write(self, *turns, **options):
        """A turn is a `Turn`'s fields, or a user's words."""
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        turns = [Turn("user", turn) if isinstance(turn, str) else turn for turn in turns]
        return self.encoder.write(turns, ChatOptions(**options))

    def text(self, *turns, **options):
        """The prompt of a chat that gets no warning."""
        written = self.write(*turns, **options)
        assert not written.warnings
        return written.text

    def warned(self, *turns, **options):
        """The fields that the warnings are about."""
        return [warning.parts[0] for warning in self.write(*turns, **options).warnings]

    def tokens(self, *turns, **options):
        return self.encoder.tokenize(self.write(*turns, **options))

    def added(self, *turns, **options):
        """The prompt's tokens that are not single bytes. The prompt must still spell all of its text."""
        tokens = self.tokens(*turns, **options)
        assert self.tokenizer.decode(tokens, skip_special_tokens=False) == self.write(*turns, **options).text
        return [self.tokenizer.id_to_token(token) for token in tokens if token >= 256]


def turns_template(turn="{{ m.content }}", where="true", before="", opening="<assistant>"):
    """Writes `turn` for each message that passes `where`, between its role's token and `<end>`."""
    turns = "{% for m in messages if WHERE %}<{{ m.role }}>TURN<end>{% endfor %}".replace("WHERE", where)
    return before + turns.replace("TURN", turn) + "{% if add_generation_prompt %}" + opening + "{% endif %}"


def refusal(call, *turns, **options):
    with pytest.raises(InvalidRequest) as caught:
        call(*turns, **options)
    return caught.value


def tools_of(*names, description="", choice="auto", **properties):
    schema = json.dumps({"type": "object", "properties": properties})
    return Tools([Tool(name, schema, description=description) for name in names], choice=choice)


def call(name, id="", text=None, **arguments):
    """`text` is the arguments' JSON, where its spelling matters."""
    text = text or json.dumps(arguments, ensure_ascii=False)
    return Call(id, name, Arguments(json.loads(text), text))


def calling(*calls, content="", reasoning=""):
    return Turn("assistant", content, calls=calls, reasoning=reasoning)


def result(content, id="", name=""):
    return Turn("tool", content, name, call_id=id)
