"""A task with long answers whose reward a program checks: a story that must use some given words."""

import random
import re
import statistics
from collections.abc import Sequence

from samesum.engine import Engine

TRAINING_NOUNS = """
    anchor apple arrow balloon barn basket bell bicycle blanket bottle bridge brush bucket button cabin camel candle
    carpet castle chair cheese cherry clock cloud coin crown desert doctor dragon drum eagle engine farmer feather fence
    flag forest fountain garden glove hammer harbor helmet horse island jacket kettle kitchen ladder lantern lemon
    letter library market mirror monkey needle onion pencil piano pillow pirate rabbit river rocket sailor shadow snake
    spoon storm sword teacher ticket tiger tower train tunnel violin wagon window
""".split()  # noqa: SIM905
HELD_OUT_NOUNS = """
    baker banana barrel beach bench biscuit camera canoe cave chimney circus compass cottage curtain diamond dolphin
    donkey envelope flute glacier guitar honey hospital jungle kite meadow museum orchard parrot pepper puzzle ribbon
    saddle soldier statue temple tomato turtle umbrella whistle
""".split()  # noqa: SIM905


def word_lists(nouns: Sequence[str], *, count: int, words: int, seed: int) -> list[list[str]]:
    """Draw `count` lists, each of so many different `words`."""
    draw = random.Random(seed)
    return [draw.sample(nouns, words) for _ in range(count)]


def prompt_of(engine: Engine, words: Sequence[str]) -> list[int]:
    """Return the tokens that ask for a story with these words. A model with no tokenizer gets only the words."""
    listed = ", ".join(words)
    if engine.tokenizer is None:
        return engine.encode(listed)
    messages = [
        {"role": "system", "content": "You are a writer."},  # Granite's default is longer, and has the day's date.
        {"role": "user", "content": f"Write a story that uses all of these words: {listed}."},
    ]
    text = engine.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return engine.encode(text, add_special_tokens=False)


def reward(text: str, words: Sequence[str]) -> float:
    """Return the share of the words that begin a word of the text, in any case. So a plural counts too."""
    return statistics.fmean(bool(re.search(rf"\b{word}", text, re.IGNORECASE)) for word in words)
