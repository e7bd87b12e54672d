"""Small tokenizers of each kind, and chat templates that each have one trait of a published one."""

import json
from functools import cache

from tokenizers import Tokenizer as RustTokenizer
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.text.examples import read_examples
from samesum.core.text.tokenizer import Tokenizer
from tests.checkpoints import FIELDS, TEXT

VOCABULARY = 400
SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>", "<|end|>"]
STYLES = ("byte-level", "sentencepiece")
ADDED = {"none": "$A", "bos": "<s> $A", "bos+eos": "<s> $A </s>"}
KINDS = [f"{style} {added}" for style in STYLES for added in ADDED]

_TURNS = "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}{{ '\\n' }}CONTENT<|end|>{{ '\\n' }}{% endfor %}"
_ASK = "{% if add_generation_prompt %}<|turn|>assistant{{ '\\n' }}OPENING{% endif %}"
_CALLS = "{% for c in m.tool_calls or [] %}call {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
_TOOLS = "{% if tools is not none %}<|turn|>tools {{ tools | tojson }}<|end|>{% endif %}"
_NO_THOUGHTS = "{{ m.content.split('</think>')[-1] }}"


def _template(content="{{ m.content }}", opening=""):
    return _TURNS.replace("CONTENT", content) + _ASK.replace("OPENING", opening)


PLAIN = _template()
WITH_TOOLS = _TOOLS + _template("{{ m.content }}" + _CALLS)
DATED = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + PLAIN
# As R1's: the prompt opens the thoughts, and every finished answer loses them.
OPENS_THOUGHTS = _template(_NO_THOUGHTS + _CALLS, "<think>{{ '\\n' }}")
CALLS_FIRST = _template(_CALLS + _NO_THOUGHTS, "<think>{{ '\\n' }}")
# As Qwen3's: only the last message keeps its thoughts.
KEEPS_LAST_THOUGHTS = _template("{% if loop.last %}{{ m.content }}{% else %}" + _NO_THOUGHTS + "{% endif %}")
# As Llama 2's: no generation prompt, and a space before the answer.
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'user' %}<s>[I] {{ m.content }} [/I]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
NAMED = {"default": PLAIN, "tool_use": WITH_TOOLS, "short": "{{ messages[-1].content }}"}
TEMPLATES = {
    "plain": PLAIN,
    "tools": WITH_TOOLS,
    "dated": DATED,
    "opens thoughts": OPENS_THOUGHTS,
    "keeps last thoughts": KEEPS_LAST_THOUGHTS,
    "brackets": BRACKETS,
    "named": NAMED,
}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments):
    return assistant(None, tool_calls=[{"type": "function", "function": {"name": "add", "arguments": arguments}}])


TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
TOOL_CHAT = [user("add up"), call({"a": 1}), {"role": "tool", "content": "six"}, assistant("the total")]
CHAT = [user("the cat"), assistant("sat on"), user("and then 🙂"), assistant("the end")]


@cache
def _trained(style):
    """Return the JSON of a BPE tokenizer in which `4` and ` 4` are different tokens, and `🙂` is four bytes."""
    corpus = [TEXT, "2+2= 4 4 4 44 .\n\n .\n\n"]
    if style == "byte-level":
        tokenizer = RustTokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=SPECIAL, initial_alphabet=alphabet)
        tokenizer.train_from_iterator(corpus, trainer)
        return tokenizer.to_str()
    tokenizer = RustTokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY - 256, special_tokens=SPECIAL)
    tokenizer.train_from_iterator([text.replace("\n", " ") for text in corpus], trainer)
    fields = json.loads(tokenizer.to_str())
    vocabulary = fields["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    return json.dumps(fields)


class Model:
    """A folder with a config and a tokenizer, which `ours` and transformers, as `theirs`, each load."""

    def __init__(self, folder, kind="sentencepiece bos", template=PLAIN, context=512):
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        style, added = kind.split()
        backend = RustTokenizer.from_str(_trained(style))
        ends = [(text, SPECIAL.index(text)) for text in ("<s>", "</s>")]
        backend.post_processor = processors.TemplateProcessing(single=ADDED[added], special_tokens=ends)
        names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names).save_pretrained(folder)
        self.theirs = AutoTokenizer.from_pretrained(folder)
        fields = FIELDS | {"vocab_size": VOCABULARY, "max_position_embeddings": context, "num_hidden_layers": 1}
        (folder / "config.json").write_text(json.dumps(fields | {"dtype": "float32"}))
        self.folder = folder
        self.checkpoint = open_checkpoint(folder, load_format="dummy")
        self.ours = Tokenizer(self.checkpoint)

    def tokens(self, text):
        """Tokenize with transformers, adding no special token."""
        return self.theirs.encode(text, add_special_tokens=False)

    def read(self, source, **options):
        return read_examples(str(source), self.checkpoint, self.ours, **options)

    def examples(self, *rows):
        path = self.folder / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return self.read(path)
