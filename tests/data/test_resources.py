"""Tests the readers of IE+GA's triples and SKELETON's compressions."""

import gzip

import numpy as np
import pytest

from storygen_jax.config.schema import DataSettings
from storygen_jax.data.graph import read_graph
from storygen_jax.data.skeletons import read_compressions
from storygen_jax.errors import StorygenError
from storygen_jax.text.casing import Casing
from storygen_jax.text.codec import Codec
from storygen_jax.text.vocabulary import WordVocabulary
from storygen_jax.tokens import DROP, KEEP

VOCABULARY = WordVocabulary(["dog", "dogs", "pet", "bark", "the", *(f"w{i}" for i in range(12))])
DOG, DOGS, PET, BARK = range(5, 9)
TOKEN_COUNTS = 100 - np.arange(VOCABULARY.size)
ASSERTIONS = "".join(
    f'/a/[{relation}/,{head}/,{tail}/]\t{relation}\t{head}\t{tail}\t{{"weight": 1.0}}\n'
    for head, relation, tail in [
        ("/c/en/dog/n/wn/animal", "/r/IsA", "/c/en/pet"),
        ("/c/en/dog", "/r/CapableOf", "/c/en/bark/v"),
        ("/c/en/dog/a", "/r/RelatedTo", "/c/en/the"),
        ("/c/da/dog", "/r/Synonym", "/c/en/the"),
        ("/c/en/hot_dog", "/r/RelatedTo", "/c/en/the"),
        ("/c/en/dog", "/r/IsA", "/c/en/mammal"),
    ]
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("triples.txt", b"dog /r/IsA pet\ndog /r/CapableOf bark\ndog /r/IsA pet\n"),
        ("triples.csv", b'\xef\xbb\xbfHead;Relation;Tail\r\n"Dog";IsA;pet\r\n;;\r\ndog;CapableOf;bark\r\n'),
        ("table.csv", b"My own graph\n\ntail,weight,head,relation\npet,1,dog,IsA\nbark,2,dog,CapableOf\n"),
        ("triples.tsv", b"dog\tIsA\tpet\n\nhot dog\tIsA\tpet\ndog\tCapableOf\tbark"),
        ("assertions.csv", ASSERTIONS.encode()),
        ("assertions.csv.gz", gzip.compress(ASSERTIONS.encode(), mtime=0)),
    ],
)
def test_all_triple_formats_yield_same_graph_for_words_sharing_a_stem(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    graph = read_graph(tmp_path / name, VOCABULARY, TOKEN_COUNTS, "utf-8")
    assert graph == ((DOG, 0, BARK), (DOG, 1, PET), (DOGS, 0, BARK), (DOGS, 1, PET))


def test_graph_keeps_ten_least_frequent_tails_per_word(tmp_path):
    (tmp_path / "many.txt").write_text("".join(f"pet IsA w{i}\n" for i in range(12)))
    graph = read_graph(tmp_path / "many.txt", VOCABULARY, TOKEN_COUNTS, "utf-8")
    assert {VOCABULARY.get_token_name(tail) for *_, tail in graph} == {f"w{i}" for i in range(2, 12)}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("short.txt", b"dog IsA pet\ndog pet\n", "line 2: expected a head"),
        ("foreign.txt", b"chien IsA animal\n", "no triple"),
        ("cut.gz", gzip.compress(ASSERTIONS.encode(), mtime=0)[:40], "Can't read"),
    ],
)
def test_invalid_triple_file_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StorygenError, match=message):
        read_graph(tmp_path / name, VOCABULARY, TOKEN_COUNTS, "utf-8")


def test_read_compressions_yields_keep_and_drop_tags(tmp_path):
    path = tmp_path / "pairs.csv"
    codec = Codec(DataSettings(), VOCABULARY, Casing())
    path.write_text("Compression,Sentence\nDogs bark.,The pet dogs bark.\npet,The pet\n")
    assert read_compressions(path, codec, "utf-8")["tags"].get_row(0).tolist() == [
        DROP,
        DROP,
        KEEP,
        KEEP,
        DROP,
        DROP,
    ]
    path.write_text("sentence,compression\nThe dogs bark.,Bark dogs\n")
    with pytest.raises(StorygenError, match="line 2: the compression must be a subsequence of the sentence"):
        read_compressions(path, codec, "utf-8")
