import gzip

import pytest

from storygen_jax.data import files
from storygen_jax.data.files import read_lines, stream_lines
from storygen_jax.data.json_rows import parse_json_values
from storygen_jax.data.tables import TableRow, read_table
from storygen_jax.errors import StorygenError


@pytest.fixture
def write_file(tmp_path):
    def write_file(text, name="file.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_file


def read_json(path):
    return parse_json_values(path.read_text(), path)


def read_pet_table(path):
    return list(read_table(path, "name|pet", "name and pet"))


@pytest.mark.parametrize("text", ["a \n\nb\n", "a \n\nb", "\ufeffa \r\n\r\nb\r\n", "a \r\rb\r"])
def test_read_lines_numbers_lines_and_strips_only_newlines(write_file, text):
    assert list(read_lines(write_file(text))) == [(1, "a "), (2, ""), (3, "b")]


def test_unicode_separators_do_not_misalign_lines(write_file):
    assert list(read_lines(write_file("a\u2028b\x0cc\x85d\n"))) == [(1, "a\u2028b\x0cc\x85d")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["Zoë’s café", "“—½", "ñ"])
def test_common_encodings_need_no_option(write_file, text, encoding):
    assert list(read_lines(write_file(f"{text}\n", encoding=encoding))) == [(1, text)]


def test_explicit_encoding_applies_unless_file_has_byte_order_mark(write_file):
    for encoding in ("cp1251", "utf-8-sig", "utf-16"):
        assert list(read_lines(write_file("кот", encoding=encoding), "CP1251")) == [(1, "кот")]
    assert list(read_lines(write_file("café", encoding="utf-16-le"), "utf-16-le")) == [(1, "café")]
    with pytest.raises(StorygenError, match=r"not utf-8 text.*--encoding"):
        list(read_lines(write_file("café au lait", encoding="cp1252"), "utf-8"))


def test_stray_carriage_return_does_not_end_line(write_file):
    assert list(read_lines(write_file("a\rb\nc\n"))) == [(1, "a\rb"), (2, "c")]


def test_decoding_error_reports_line_number_beyond_first_buffer(write_file):
    with pytest.raises(StorygenError, match="line 5001: "):
        list(stream_lines(write_file("plain text\n" * 5000 + "café\nmore\n", encoding="cp1252")))


def test_invalid_path_or_encoding_raises_descriptive_error(write_file, tmp_path):
    with pytest.raises(StorygenError, match=r"absent\.txt: No such file"):
        list(read_lines(tmp_path / "absent.txt"))
    with pytest.raises(StorygenError, match="is a directory"):
        list(read_lines(tmp_path))
    for encoding in ("klingon", "hex"):
        with pytest.raises(StorygenError, match=f"Unknown --encoding '{encoding}'"):
            list(read_lines(write_file("a"), encoding))


def test_line_and_file_size_limits_are_enforced(write_file, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_CHARS", 4)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 20)
    with pytest.raises(StorygenError, match="line 2: longer than 4"):
        list(read_lines(write_file("four\nseven\n")))
    with pytest.raises(StorygenError, match="larger than 20"):
        list(read_lines(write_file("a\n" * 11)))
    compressed_path = write_file("", "file.txt.gz")
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    compressed_path.write_bytes(gzip.compress(b"a\n" * 501))
    with pytest.raises(StorygenError, match="larger than 1,000"):
        list(read_lines(compressed_path))


@pytest.mark.parametrize(
    "text",
    [
        'name,pet\nNA,"cat, grey"\n',
        "\ufeffname;pet\r\nNA;cat, grey\r\n",
        "name\tpet\nNA\tcat, grey\n",
        ' PET ,Name \n"cat, grey",NA\n',
        '"name", "pet"\n"NA", "cat, grey"\n',
        "sep=;\nName\nMy pets, 2024\n\nname;pet\n\n;\n  \nNA;cat, grey\n;\n",
        ',name,"age, in years",pet,\n0,NA,3,"cat, grey",\n',
        "name;pet\nNA;cat, grey\n\ufeffname;pet\n",
    ],
)
def test_table_format_variants_parse_to_same_cells(write_file, text):
    assert [row.cells for row in read_pet_table(write_file(text))] == [{"name": "NA", "pet": "cat, grey"}]


def test_multiline_row_reports_first_line_number(write_file):
    rows = read_pet_table(write_file('Pets\nname,pet\nAnn,"cat\nand dog"\n\nBo,fish\n'))
    assert [(row.line, row.cells["pet"]) for row in rows] == [(3, "cat\nand dog"), (6, "fish")]


@pytest.mark.parametrize(
    ("text", "cell_count"),
    [("name,pet\nAnn,cat, grey", 3), ("name,pet\nAnn", 1), ("name,pet\nA,B,", 3), ("name,pet,\nA,B,C", 3)],
)
def test_row_with_wrong_cell_count_is_flagged(write_file, text, cell_count):
    assert read_pet_table(write_file(text)) == [
        TableRow(2, {}, f"has {cell_count} cell(s) where the header names 2")
    ]


@pytest.mark.parametrize("cell", ['"Sit," she said.', '"""Sit,"" she said."'])
def test_quotation_marks_are_preserved_in_quoted_and_unquoted_tsv(write_file, cell):
    assert (
        read_pet_table(write_file(f"name\tpet\nAnn\t{cell}\n", "file.tsv"))[0].cells["pet"]
        == '"Sit," she said.'
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row. Expected name and pet"),
        ("Ann,cat\n", "no header row"),
        ("name,pet,Pet\nA,B,C\n", "line 1: more than one column is named pet"),
        ('name,pet\nAnn,cat\nBo,"dog\nCy,fish\n', "line 3: can't read this row"),
    ],
)
def test_malformed_table_is_rejected(write_file, text, message):
    with pytest.raises(StorygenError, match=message):
        read_pet_table(write_file(text))


@pytest.mark.parametrize("text", ['\n{"a": 1.50}\n\n{"a": NaN}\n', '[\n{"a": 1.50},\n\n{"a":\nnull}\n]\n'])
def test_read_json_yields_values_with_line_numbers(write_file, text):
    assert list(read_json(write_file(text))) == [(2, {"a": "1.50"}), (4, {"a": None})]


@pytest.mark.parametrize("text", ['{"a": 1}\n{"a": oops}\n', '[{"a": 1},\n{"a": 2}', "{}\n" + "[" * 100_000])
def test_invalid_json_error_reports_line_number(write_file, text):
    with pytest.raises(StorygenError, match="line 2: "):
        list(read_json(write_file(text)))
