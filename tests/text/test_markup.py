"""Tests that user text stays text in Markdown, LaTeX and CSV."""

import csv
import io

import pytest
from markdown_it import MarkdownIt

from storygen_jax.text.markup import escape_latex, format_csv, format_markdown_table


@pytest.mark.parametrize(
    "text", ["a|b", "__a_b__ c_d_", "\\|", "*a* _b_ `c` ~~d~~", "<b>x</b> &amp;", "![a](b)", "a\n# b"]
)
def test_markdown_cell_renders_as_its_text(text):
    tokens = MarkdownIt("gfm-like", {"linkify": False}).parse(format_markdown_table(["name"], [[text]]))
    _, cell = (token.children for token in tokens if token.type == "inline")
    assert [(child.type, child.content) for child in cell] == [("text", " ".join(text.split()))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\input{a_b}", r"\textbackslash{}input\{a\_b\}"),
        ("50% & $1 #2", r"50\% \& \$1 \#2"),
        ("[1] *--a\n\nb", "{[}1{]} {*}-{}-a b"),
        ("^^5c\x1b", r"\textasciicircum{}\textasciicircum{}5c\textbackslash{}x1b"),
    ],
)
def test_latex_special_characters_are_escaped(text, expected):
    assert escape_latex(text) == expected


def test_csv_escapes_formulas_but_not_negative_numbers():
    text = format_csv([["=1+1", "\t@a", 'a,"b"\n', -1.5]])
    assert list(csv.reader(io.StringIO(text))) == [["'=1+1", "'\t@a", 'a,"b"\n', "-1.5"]]
