"""Writes one corpus in every supported format and variant. The property tests and the fuzzer share it."""

import csv
import gzip
import io
import json
import textwrap

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from storygen_jax.data.story import StoryRecord

NAMES = ["Ann", "Zoë", "Omar", "Mr. Lee", "O'Neil", "Renée"]
VERBS = ["found", "didn't like", "painted", "lost", "paid $3.50 for", "saw, at last,", "sold; then missed"]
NOUNS = ["kite", "story", "title", "café", "drum", "red boat", "old map", "text"]
TITLE_NAMES = ["title", "Title", "STORY TITLE", "storytitle", "prompt"]
STORY_NAMES = ["story", "TEXT", " Story ", "story_text", "body", "completion"]


def make_corpus(rng):
    def make_sentence():
        sentence = f"{rng.choice(NAMES)} {rng.choice(VERBS)} the {rng.choice(NOUNS)}{rng.choice('...!?')}"
        return f'She said, "{sentence}"' if rng.random() < 0.1 and sentence[-1] == "." else sentence

    titles = [f"{prefix} {noun.title()}" for prefix in ("The", "My Best", "Rain, Then") for noun in NOUNS]
    return [
        StoryRecord(title, tuple(make_sentence() for _ in range(rng.randint(4, 7))))
        for title in rng.sample(titles, rng.randint(4, 8))
    ]


def get_text(story):
    return " ".join(story.sentences)


def encode_text(text, rng):
    text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))


def make_records(stories, rng):
    title_name, story_name = rng.choice(TITLE_NAMES), rng.choice(STORY_NAMES)
    names = rng.sample([title_name, story_name, "pages", "author"], 4)
    rows = [
        {title_name: story.title, story_name: get_text(story), "pages": 12 + index, "author": "Kim"}
        for index, story in enumerate(stories)
    ]
    return [{name: row[name] for name in names} for row in rows]


def make_grid(records, rng, has_header=True):
    preamble = rng.choice([[], [["My stories"]], [["Story list"], []], [["Exported 2024", ""], []]])
    grid = [*preamble, list(records[0])] if has_header else []
    for record in records:
        grid += [list(record.values()), *rng.choice([[], [], [[]], [[""] * len(record)]])]
    return grid


def format_delimited(records, rng, has_header=True):
    output = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(output, delimiter=rng.choice(",;\t|"), quoting=quoting, lineterminator="\n")
    writer.writerows(make_grid(records, rng, has_header))
    return output.getvalue()


def format_sentence_rows(stories, rng):
    records = [
        {"story_id": f"s{story_index}", "title": story.title, "sentence_no": index, "sentence": sentence}
        for story_index, story in enumerate(stories)
        for index, sentence in enumerate(story.sentences)
    ]
    removed_name = rng.choice(["story_id", "sentence_no", ""])
    if removed_name != "sentence_no" and rng.random() < 0.5:
        records.sort(key=lambda record: -record["sentence_no"] if record["sentence_no"] else -99)
    return format_delimited([{k: v for k, v in row.items() if k != removed_name} for row in records], rng)


def format_sentence_columns(stories, rng):
    records = [
        {"title": story.title} | {f"Sentence {i + 1}": (*story.sentences, "", "", "")[i] for i in range(7)}
        for story in stories
    ]
    return format_delimited(records, rng)


def format_endings(stories, rng):
    name = rng.choice(["story", "context"])
    records = [
        {"title": s.title, name: " ".join(s.sentences[:-1]), "Ending": s.sentences[-1]} for s in stories
    ]
    return format_delimited(records, rng)


def format_json(stories, rng):
    records = make_records(stories, rng)
    names = list(records[0])
    rows = [list(record.values()) for record in records]
    document = rng.choice(
        [
            records,
            [names, *rows],
            {"version": "1", "data": records},
            {"stories": records},
            {"rows": [{"row_idx": index, "row": record} for index, record in enumerate(records)]},
            {"schema": {"fields": [{"name": name} for name in names]}, "data": records},
            {"columns": names, "index": list(range(len(rows))), "data": rows},
            dict(enumerate(records)),
            {name: dict(enumerate(record[name] for record in records)) for name in names},
            {name: [record[name] for record in records] for name in names},
            {story.title: get_text(story) for story in stories},
        ]
    )
    return json.dumps(document, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)


def format_text(stories, rng, template, width=None):
    width = width or rng.choice([50, 72, 10_000])
    blocks = [
        template.format(number=number, title=story.title, text=textwrap.fill(get_text(story), width))
        for number, story in enumerate(stories, 1)
    ]
    return rng.choice(["", "\n"]) + "".join(blocks)


def format_workbook(stories, rng):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on this workbook, which are not a story."])
    sheet = workbook.create_sheet("Data")
    for row in make_grid(make_records(stories, rng), rng):
        sheet.append(row)
    workbook.save(output := io.BytesIO())
    return output.getvalue()


def format_parquet(stories, rng):
    pq.write_table(pa.Table.from_pylist(make_records(stories, rng)), output := io.BytesIO())
    return output.getvalue()


def make_text_formatter(template, width=None):
    return lambda stories, rng: format_text(stories, rng, template, width)


# The names of the formats that have no titles start with "untitled".
FORMATTERS = {
    "table.csv": lambda stories, rng: format_delimited(make_records(stories, rng), rng),
    "table.txt": lambda stories, rng: format_delimited(make_records(stories, rng), rng),
    "no_header.csv": lambda stories, rng: format_delimited(
        [{1: story.title, 2: get_text(story)} for story in stories], rng, has_header=False
    ),
    "sentence_rows.csv": format_sentence_rows,
    "sentence_columns.tsv": format_sentence_columns,
    "endings.csv": format_endings,
    "layouts.json": format_json,
    "lines.jsonl": lambda stories, rng: "\n\n".join(map(json.dumps, make_records(stories, rng))),
    "book.xlsx": format_workbook,
    "table.parquet": format_parquet,
    "headings.md": make_text_formatter("## {title}\n\n![cover](1.png)\n{text}\n\n"),
    "underlined.md": make_text_formatter("{title}\n=====\n\n{text}\n\n"),
    "bold.md": make_text_formatter("**{title}**\n\n{text}\n\n---\n\n"),
    "title_paragraphs.txt": make_text_formatter("{title}\n\n{text}\n\n\n"),
    "title_lines.txt": make_text_formatter("{title}\n{text}\n\n"),
    "alternating.txt": make_text_formatter("{title}\n{text}\n", 10_000),
    "labels.txt": make_text_formatter("Title: {title}\nStory: {text}\n\n"),
    "numbered_titles.txt": make_text_formatter("{number}. {title}\n{text}\n\n"),
    "end_markers.txt": make_text_formatter("{title}\n{text}\n<|endoftext|>\n"),
    "plan_and_write.txt": lambda stories, rng: "".join(
        f"{story.title} <EOT> kite # wind <EOL> </s> {' </s> '.join(story.sentences)}\n" for story in stories
    ),
    "untitled_lines.txt": lambda stories, rng: rng.choice(["", "\n"]).join(
        get_text(story) + rng.choice(["\n", "\n\n"]) for story in stories
    ),
    "untitled_paragraphs.txt": make_text_formatter("{text}\n\n", 50),
    "untitled_numbered.txt": make_text_formatter("{number}) {text}\n"),
    "untitled_markers.txt": make_text_formatter("{text}<|endoftext|>"),
    "untitled_rules.txt": make_text_formatter("{text}\n* * *\n"),
    "untitled_column.csv": lambda stories, rng: format_delimited(
        [{"text": get_text(s)} for s in stories], rng
    ),
    "untitled_strings.json": lambda stories, rng: json.dumps(list(map(get_text, stories))),
    "untitled_lists.json": lambda stories, rng: json.dumps([story.sentences for story in stories]),
}


def write_corpus(stories, name, directory, rng):
    """Writes `stories` in the format `name`, in a variant that `rng` selects, and returns the path."""
    content = FORMATTERS[name](stories, rng)
    content = encode_text(content, rng) if isinstance(content, str) else content
    is_compressed = rng.random() < 0.2
    path = directory / (rng.choice([name, name.upper()]) + ".gz" * is_compressed)
    path.write_bytes(gzip.compress(content) if is_compressed else content)
    return path
