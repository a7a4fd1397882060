"""Seeded random tables, written by the standard library in random dialects, must come back."""

import csv
import gzip
import io
import random

import pytest

from parerm._files import delimited
from parerm._files.blocks import Syntax

WORDS = ["red", "Zürich", "a,b", "c;d", "e\tf", "g|h", 'say "hi"', "two\nlines", "x,\n1,2\ny", "€ü"]
NAMES = ["age", "Größe", "price, net", "a;b", "unit cost", 'the "x"', "y", "z1", "long\nname"]


def random_table(rng):
    """The first column has a fraction that shows the decimal mark, and no row is blank."""
    n_rows = rng.choice([2, 5, 30, 250])
    makers = {
        "fraction": lambda: round(rng.gauss(0, 10 ** rng.randint(0, 6)), rng.randint(1, 4)),
        "whole": lambda: rng.randint(-(10**7), 10**7),
        "word": lambda: rng.choice(WORDS),
        "boolean": lambda: rng.random() < 0.5,
    }
    first, *others = rng.sample(NAMES, rng.randint(2, 6))
    table = {first: [0.25, *(makers["fraction"]() for _ in range(n_rows - 1))]}
    for name in others:
        make, gaps = makers[rng.choice(list(makers))], rng.choice([0, 0.2])
        table[name] = [None if i and rng.random() < gaps else make() for i in range(n_rows)]
    order = rng.sample(list(table), len(table))
    return {name: table[name] for name in order}


def random_file(rng, table):
    delimiter, newline = rng.choice(",;\t|"), rng.choice(["\n", "\r\n"])
    decimal, thousands = rng.choice([(".", ""), (",", ""), (".", ","), (",", "."), (",", " ")])
    missing, pad = rng.choice(["", "NA", "n/a", "NULL", "#N/A"]), rng.choice(["", "", " "])
    spell = rng.choice([str, lambda value: str(value).upper(), lambda value: str(value).lower()])

    def cell(value):
        if value is None or isinstance(value, str):
            return f"{pad}{value or missing}{pad}"
        if isinstance(value, bool):
            return spell(value)
        return pad + f"{value:,}".translate({ord("."): decimal, ord(","): thousands})

    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    blanks = [[], [""] * len(table)]
    if rng.random() < 0.2:
        text.write(f"sep={delimiter}{newline}")
    if rng.random() < 0.4:
        writer.writerow(["Report, spring; final", *rng.choice(blanks)[1:]])
        writer.writerows(rng.choice([[], [rng.choice(blanks)]]))
    writer.writerow(map(cell, table))
    blank_share = rng.choice([0, 0.1])
    for row in zip(*table.values(), strict=True):
        writer.writerow(map(cell, row))
        if rng.random() < blank_share:
            writer.writerow(rng.choice(blanks))
    content = text.getvalue().removesuffix(rng.choice(["", newline]))
    data = content.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "cp1252", "utf-16"]))
    return gzip.compress(data) if rng.random() < 0.2 else data


@pytest.mark.parametrize(
    "seed", [*range(150), 312, 654, 672, 1278, 2067, 2827, 2879, 2960, 3531, 5204]
)
def test_any_dialect_gives_the_table(write, load, monkeypatch, seed):
    rng = random.Random(seed)
    table = random_table(rng)
    content = random_file(rng, table)
    monkeypatch.setattr(delimited, "PIECE_BYTES", len(content) // rng.randint(1, 4))
    assert load(write(content)) == table


@pytest.mark.parametrize("seed", range(60))
def test_damage_gives_a_table_or_an_error_that_names_the_file(write, load, seed):
    rng = random.Random(seed)
    content = bytearray(random_file(rng, random_table(rng)))
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(content))
        content[at : at + rng.randint(0, 2)] = rng.choices(
            b'",;\n\r\0\xff a1.', k=rng.randint(0, 2)
        )
    try:
        outcome = load(write(bytes(content)))
    except ValueError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert outcome.startswith("data.csv")
        assert outcome.isprintable()
    else:
        assert len({len(values) for values in outcome.values()}) == 1


@pytest.mark.parametrize("seed", range(20))
def test_the_border_found_from_any_offset_is_the_start_of_a_row(seed):
    rng = random.Random(seed)
    starts, text = set(), io.StringIO()
    writer = csv.writer(text, lineterminator=rng.choice(["\n", "\r\n"]))
    for _ in range(30):
        writer.writerow("".join(rng.choices('a",\n', k=rng.randint(0, 5))) for _ in range(3))
        starts.add(text.tell())
    last_ordinary = text.tell()
    writer.writerows([["a,b", 1, 2], [1, 2, 3]])
    data = text.getvalue().encode()
    starts.add(data.rindex(b"1,2,3"))
    found = [at + Syntax(b",").first_row_start(data[at:]) for at in range(last_ordinary)]
    assert set(found) <= starts
    assert found == sorted(found)
