"""Text normalization, sentence splitting, tokenization and detokenization."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

from storygen_jax.config.schema import Task


def parse_word_set(words: str) -> frozenset[str]:
    """Returns the set of whitespace-separated entries in `words`."""
    return frozenset(words.split())


# Function words only: general-purpose lists also drop "home", "work" and "help", which stories are about.
# "ca", "wo", "sha" and "ai" are the stems that remain after splitting off "n't".
STOP_WORDS = parse_word_set("""
    a an the this that these those some any each every all both either neither no other another such
    few more most much many own same
    i me my mine myself you your yours yourself yourselves he him his himself she her hers herself
    it its itself we us our ours ourselves they them their theirs themselves
    what which who whom whose when where why how here there
    am is are was were be been being have has had having do does did doing
    can cannot could may might must shall should will would
    about above after against among around as at before below between by down during for from in into
    of off on onto out over since through to toward towards under until up upon with within without
    and but or nor so yet if because although though while than then however
    not only very too also just again once now ever even
    n't 's 'd 'm 're 've 'll ca wo sha ai
    ain't aren't can't couldn't didn't doesn't don't hadn't hasn't haven't isn't mightn't mustn't shan't
    shouldn't wasn't weren't won't wouldn't could've might've must've should've would've
    i'd i'll i'm i've you'd you'll you're you've he'd he'll he's she'd she'll she's it'd it'll it's
    we'd we'll we're we've they'd they'll they're they've
    that'd that'll that's here's there'd there's what's where's who'd who's how's
""")


def is_word(token: str) -> bool:
    """Returns whether `token` contains a letter or a digit."""
    return token.isalnum() or any(map(str.isalnum, token))


def is_content_word(token: str) -> bool:
    """Returns whether `token` is a word that is not in `STOP_WORDS`."""
    return token not in STOP_WORDS and is_word(token)


_ASCII_PUNCTUATION_TABLE = str.maketrans(
    dict.fromkeys("‘’‚‛ʼ", "'") | dict.fromkeys("“”„‟", '"') | {"…": "..."},
)


ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def _is_invisible_character(char: str) -> bool:
    if "\ufe00" <= char <= "\ufe0f":  # Variation selectors, which follow many emoji.
        return True
    return unicodedata.category(char) in ("Cc", "Cf", "Cs") and not char.isspace()


def normalize_text(text: str) -> str:
    """Returns `text` as one NFC line with ASCII quotes, single spaces and no invisible characters.

    Case is preserved.
    """
    if not (text.isascii() and text.isprintable()):
        # NFC runs last, because a removed character may separate a letter from its combining accent.
        visible = "".join(char for char in ANSI_ESCAPE.sub("", text) if not _is_invisible_character(char))
        text = unicodedata.normalize("NFC", visible.translate(_ASCII_PUNCTUATION_TABLE))
    return " ".join(text.split())


HONORIFICS = parse_word_set("mr mrs ms mx dr prof rev capt sgt lt col gov sen")
_NONFINAL_ABBREVIATIONS = HONORIFICS | parse_word_set("mt vs e.g i.e")
_AMBIGUOUS_ABBREVIATIONS = parse_word_set(
    "etc jr sr inc ltd co ave blvd rd dept oz lb lbs ft feb aug sept oct nov dec"
)
_SINGLE_LETTER_PREDECESSORS = parse_word_set("a an the plan letter vitamin")
_COMMON_SENTENCE_STARTERS = parse_word_set("""
    i he she it we they you there this that the a an my his her its our their
    but then when after now finally luckily unfortunately suddenly however everyone
""")
_FINAL_PUNCTUATION = re.compile(r"""[.!?]["')\]]*$""")
_DOTTED_ABBREVIATION = re.compile(r"(?:[^\W\d]{1,2}\.)+[^\W\d]")
_QUOTATION = re.compile(r'(?<![\w.!?])"[^"\s][^"]*"')
_SPEECH_TAG = re.compile(
    r"(?:[\w']+ |m(?:r|rs|s)\. ){0,2}(?:said|says|ask(?:ed|s)|repl(?:ied|ies)|cried|cries|thought|told"
    r"|(?:shout|yell|scream|whisper|exclaim|call|answer|mutter|wonder|demand)(?:ed|s))\b",
    re.IGNORECASE,
)


def _is_sentence_end(previous_word: str, word: str, next_words: Sequence[str], is_cased: bool) -> bool:
    """Returns whether `word`, which ends in final punctuation, is the last word of its sentence."""
    next_word = next_words[0].lstrip("\"'([")
    is_continuation = is_cased and next_word[:1].islower()
    if word.endswith(('!"', '?"', "!'", "?'")):
        return next_words[0][0] in "\"'" or not (is_continuation or _SPEECH_TAG.match(" ".join(next_words)))
    if word.endswith(("...", ")", "]")):
        return next_word[:1].isupper() or word.endswith((".)", ".]"))
    if not word.endswith("."):
        return True

    stem = word[:-1].lstrip("\"'([").lower()
    is_next_starter = (
        not is_continuation and next_word.lower().partition("'")[0].rstrip(",") in _COMMON_SENTENCE_STARTERS
    )
    if stem in _NONFINAL_ABBREVIATIONS:
        return False
    if stem in _AMBIGUOUS_ABBREVIATIONS or stem in ("a.m", "p.m"):
        return is_next_starter or next_word[:1].isupper()
    if len(stem) == 1 and stem.isalpha():  # "J. Smith", unlike "got an A." and "so did I."
        return is_next_starter or stem == "i" or previous_word.lower() in _SINGLE_LETTER_PREDECESSORS
    if stem == "st" or _DOTTED_ABBREVIATION.fullmatch(stem):  # Case is ambiguous: "St. Louis", "U.S. Army".
        return is_next_starter
    return True


def find_sentence_starts(text: str) -> list[int]:
    """Returns the offset of each sentence in normalized `text`, including sentences inside quotations."""
    words = text.split(" ")
    is_cased = text != text.lower()
    starts = [0]
    offset = 0
    for i, word in enumerate(words[:-1]):
        offset += len(word) + 1
        if word.isalpha() or not (words[i + 1] and _FINAL_PUNCTUATION.search(word)):
            continue
        if _is_sentence_end(words[i - 1] if i else "", word, words[i + 1 : i + 4], is_cased):
            starts.append(offset)
    return starts


def split_sentences(text: str) -> list[str]:
    """Splits text into sentences.

    A double-quoted quotation is never split, and keeps a following speech tag such as "he said".

    Args:
        text: Output of `normalize_text`, cased or lowercase.

    Returns:
        Sentences such that `" ".join(sentences) == text`.
    """
    if not text:
        return []
    quoted_offsets = {
        offset for match in _QUOTATION.finditer(text) for offset in range(match.start() + 1, match.end())
    }
    starts = [start for start in find_sentence_starts(text) if start not in quoted_offsets]
    return [text[start : end - 1] for start, end in pairwise([*starts, len(text) + 1])]


_TOKEN_PATTERNS: dict[Task, re.Pattern[str]] = {
    "story": re.compile(r"\w+(?=n't)|n't|'(?:s|d|m|re|ve|ll)\b|\w+|[^\w\s]"),
    "ending": re.compile(r"[\w']+|[^\w\s]"),
}


def tokenize_text(text: str, task: Task) -> list[str]:
    """Returns the lowercase tokens on which each benchmark's published scores are computed.

    Args:
        text: Normalized text.
        task: "story" splits contractions ("did", "n't"); "ending" does not.
    """
    return _TOKEN_PATTERNS[task].findall(text.lower())


def tokenize_with_combining_marks(text: str, task: Task) -> list[str]:
    """Tokenizes like `tokenize_text`, but keeps combining marks (e.g. Hindi vowel signs) in their words."""
    if text.isascii():
        return tokenize_text(text, task)
    lowercased = text.replace("İ", "i").lower()
    masked = "".join("x" if unicodedata.category(char)[0] == "M" else char for char in lowercased)
    return [lowercased[match.start() : match.end()] for match in _TOKEN_PATTERNS[task].finditer(masked)]


_NO_SPACE_BEFORE = parse_word_set(". , ! ? ; : % ) ] } - / — n't 's 'd 'm 're 've 'll")
_NO_SPACE_AFTER = parse_word_set("( [ { $ £ € # - / —")
_ELISION_PREFIXES = parse_word_set("o d l s y ma")  # o'clock, d'oeuvres, s'mores, y'all, ma'am


def _is_infix_punctuation(
    previous_token: str, punctuation: str, next_token: str, second_next_token: str
) -> bool:
    """Returns whether `punctuation` is inside a number or word: 3.50, 1,000, 7:30, a.m., m&m, o'clock."""
    if previous_token.isdigit() and next_token[:1].isdigit():
        is_thousands_separator = punctuation == "," and len(previous_token) <= 3 and len(next_token) == 3
        return is_thousands_separator or punctuation in ".:'"
    next_token = next_token.removesuffix("'s")
    is_between_letters = previous_token.isalpha() and next_token.isalpha()
    if punctuation == ".":
        return is_between_letters and (
            (len(previous_token) == len(next_token) == 1 and second_next_token == ".")
            or next_token in ("com", "org")
        )
    if punctuation == "&":
        return is_between_letters and len(previous_token) <= 2 and len(next_token) == 1
    return punctuation == "'" and is_between_letters and previous_token in _ELISION_PREFIXES


def detokenize_words(tokens: Sequence[str]) -> str:
    """Joins the `tokens` of either task into lowercase text with conventional punctuation spacing."""
    padded = ["", *tokens, "", ""]
    last_apostrophe_index = max((i for i, token in enumerate(tokens) if token == "'"), default=-1)
    is_quote_open = {'"': False, "'": False}
    pieces = []
    previous_joins_right = True
    for i, token in enumerate(tokens):
        previous_token, _, next_token, second_next_token = padded[i : i + 4]
        joins_left = token in _NO_SPACE_BEFORE
        joins_right = token in _NO_SPACE_AFTER
        if token in (".", ",", ":", "&", "'") and _is_infix_punctuation(
            previous_token, token, next_token, second_next_token
        ):
            joins_left = joins_right = True
        elif token in is_quote_open:
            # Quotes alternate. An apostrophe opens one only if another follows and it is not a possessive.
            is_possessive = previous_token.endswith("s") and is_content_word(previous_token)
            can_open = token == '"' or (i < last_apostrophe_index and not is_possessive)
            joins_right = is_quote_open[token] = can_open and bool(next_token) and not is_quote_open[token]
            joins_left = not joins_right
        elif "'" in (token[:1], token[-1:]) and not joins_left:  # "ending" tokens keep their single quotes.
            is_quote_open["'"] = not token.endswith("'")
        pieces.append(token if previous_joins_right or joins_left else " " + token)
        previous_joins_right = joins_right
    return "".join(pieces)
