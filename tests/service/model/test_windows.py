"""A text that is tokenized in windows has the ids that it has as a whole."""

import random
from functools import cache

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from service.model import windows
from service.model.chat import ChatEncoder, ChatOptions, ChatTemplate
from service.model.windows import NoJoint, TooManyTokens, WindowedTokenizer
from stopping import Vocabulary

LLAMA3 = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# Words end before a capital, as in gpt-oss, and digits are grouped from the right, as in Command A.
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lo}]*[\p{Ll}\p{Lo}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lo}]+[\p{Ll}\p{Lo}]*"
    r"|\d{1,3}(?=(?:\d{3})*(?!\d))| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UNITS = (" ", " ", "\n", "\n ", "-", "a", "ab", "A", "1", "120", "語", "語A", "😀", "e\u0301", "ﬁ", ".", "\4")
WORDS = ("the", " cat", " sat", ".", "\n", " 12", "<s>", "<left>", "<right>", "<plain>", "語", "A", "a", " ")
WINDOW, MARGIN = 512, 24


def sample(seed, parts, longest):
    rng = random.Random(seed)

    def part():
        if (kind := rng.random()) < 0.5:
            return rng.choice(UNITS) * rng.randrange(1, longest)
        if kind < 0.6:
            return "".join(rng.choices(rng.sample(UNITS, 2), k=rng.randrange(longest)))
        return "".join(rng.choices(WORDS, k=rng.choice((1, 1, longest // 8))))

    return "".join(part() for _ in range(parts))


@cache
def trained(kind):
    """Byte-level merges are learned across words, so that a word which ends in the wrong place changes the ids."""
    corpus, quiet = [sample(seed, 6, 24).replace("\4", "") for seed in range(300)], {"show_progress": False}
    if kind == "bytes":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        trainer = trainers.BpeTrainer(vocab_size=400, max_token_length=12, **quiet)
    elif kind == "pieces":
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        trainer = trainers.BpeTrainer(vocab_size=300, max_token_length=12, special_tokens=["<unk>"], **quiet)
    elif kind == "unigram":
        pieces = sorted({*Tokenizer.from_str(trained("pieces")).get_vocab()} - {"<unk>"})
        scores = [(piece, -random.Random(piece).uniform(3, 9)) for piece in pieces]
        return Tokenizer(models.Unigram([("<unk>", 0), *scores], 0)).to_str()
    else:
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(vocab_size=200, special_tokens=["<unk>"], **quiet)
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer.to_str()


def split_by(pattern):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])


PREPENDING = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
SQUEEZING = normalizers.Sequence([normalizers.NFKC(), normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")])
KINDS = {
    "gpt2": ("bytes", None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "roberta": ("bytes", None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "llama3": ("bytes", normalizers.NFC(), split_by(LLAMA3)),
    "cased": ("bytes", None, split_by(CASED)),
    "llama2": ("pieces", PREPENDING, None),
    "mistral": ("pieces", None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "t5": ("unigram", SQUEEZING, pre_tokenizers.Metaspace()),
    "unsplit unigram": ("unigram", PREPENDING, None),
    "bert": ("wordpiece", normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
}


@cache
def tokenizer_of(name):
    kind, normalizer, pre_tokenizer = KINDS[name]
    tokenizer = Tokenizer.from_str(trained(kind))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.add_special_tokens(["<s>", "</s>", AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)])
    tokenizer.add_tokens([AddedToken("<plain>", normalized=True)])
    bos, eos = ((spelling, tokenizer.token_to_id(spelling)) for spelling in ("<s>", "</s>"))
    around = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[bos, eos])
    tokenizer.post_processor = processors.RobertaProcessing(eos, bos) if name == "roberta" else around
    return tokenizer


class Watched:
    """A tokenizer that keeps the length of each text that it is given."""

    def __init__(self, tokenizer):
        self._tokenizer, self.lengths = tokenizer, []

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def encode_batch(self, texts, **options):
        self.lengths += map(len, texts)
        return self._tokenizer.encode_batch(texts, **options)


def windowed(tokenizer):
    return WindowedTokenizer(tokenizer, window=WINDOW, margin=MARGIN)


@pytest.mark.parametrize("name", KINDS)
def test_windows_give_the_ids_of_the_whole_text(name):
    tokenizer = tokenizer_of(name)
    for seed in range(12):
        text = sample(seed, 12, 900)
        assert windowed(tokenizer).encode(text) == tokenizer.encode(text).ids, seed


@pytest.mark.parametrize("name", ["llama3", "cased", "roberta", "llama2"])
@pytest.mark.parametrize(
    ("before", "unit", "after"),
    [
        ("a", " ", "<left>"),
        ("<right>", " ", "a"),
        ("a\n", " ", "\n" + " " * 700 + "a"),
        ("a.", "\n", " \n \na"),
        ("語", "A", "a"),
        ("a", "語", "Aa"),
        ("a", "120", "1 a"),
        ("\4" * 8, "-", "a"),
    ],
    ids=repr,
)
def test_one_end_of_a_long_run_still_acts_on_the_other(name, before, unit, after):
    tokenizer = tokenizer_of(name)
    for count in (1500, 1501, 1502):
        text = before + unit * count + after
        assert windowed(tokenizer).encode(text) == tokenizer.encode(text).ids


@pytest.mark.parametrize("name", ["gpt2", "llama3", "llama2", "mistral"])
@pytest.mark.parametrize("unit", [" ", "-", "ab", "120", "語", "😀", " the cat"])
def test_bpe_reads_an_endless_run_in_narrow_windows_and_a_few_times_at_most(name, unit):
    watched, text = Watched(tokenizer_of(name)), "a" + unit * (6000 // len(unit))
    assert windowed(watched).encode(text) == watched.encode(text).ids
    assert max(watched.lengths) < 3 * WINDOW
    assert sum(watched.lengths) < 4 * len(text)


def test_reading_stops_once_there_are_too_many_tokens():
    watched, text = Watched(tokenizer_of("gpt2")), " the cat sat" * 100_000
    with pytest.raises(TooManyTokens) as caught:
        windowed(watched).encode(text, most=1000)
    assert 1000 < caught.value.least <= len(watched.encode(text[: sum(watched.lengths)]).ids) < 2000


def test_a_word_that_cannot_be_read_in_parts_is_refused_at_the_widest_window(monkeypatch):
    monkeypatch.setattr(windows, "WIDEST_TOKENS", 1000)
    watched = Watched(tokenizer_of("t5"))
    for text in ("ab" * 50_000, "a" + " " * 100_000 + "a"):
        with pytest.raises(NoJoint):
            windowed(watched).encode(text)
    assert max(watched.lengths) < 9000


@pytest.mark.parametrize("normalized", [False, True], ids=["found anywhere", "found after a space"])
@pytest.mark.parametrize("name", ["llama2", "llama3", "t5"])
def test_a_chat_has_the_same_ids_in_windows(name, normalized):
    tokenizer = Tokenizer.from_str(tokenizer_of(name).to_str())
    tokenizer.decoder = decoders.ByteLevel() if name == "llama3" else decoders.Metaspace()
    tokenizer.add_special_tokens([AddedToken("<end>", normalized=normalized, special=True)])
    template = ChatTemplate("{% for m in messages %}<right>{{ m.content }}<end>{% endfor %}", {})
    encoder = ChatEncoder(template, tokenizer, Vocabulary.from_tokenizer(tokenizer))
    turns = [("user", f"a{sample(seed, 2, 400)}{' ' * (seed % 2)}") for seed in range(20)]
    whole = encoder.encode(turns)
    encoder.windows = windowed(watched := Watched(encoder.windows._tokenizer))
    assert encoder.encode(turns) == whole
    assert len(watched.lengths) > 5
    # An alias that is taken for text is no reason to refuse a chat that fits.
    short = encoder.write([("user", "a")] * 200, ChatOptions())
    whole = encoder.tokenize(short)
    assert encoder.tokenize(short, most=len(whole)) == whole
