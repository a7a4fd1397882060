import re

import pytest

from examples import check_coverage, compare_methods, finer_theory


def test_compare_methods(capsys, tmp_path):
    compare_methods.main(f"--rows 6000 --shards 3 --plot {tmp_path}/f.png".split())
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    shuffled, ordered = (float(row[8]) for row in rows if row[:1] == ["average"])
    assert shuffled < 0.5 < 2 < ordered
    assert [float(row[8]) <= 0.01 for row in rows if row[:1] in (["refine"], ["admm"])] == [
        True
    ] * 4
    assert (tmp_path / "f.png").exists()


def test_check_coverage(capsys, tmp_path):
    check_coverage.main(f"--rows 2000 --replicates 60 --shards 2 --plot {tmp_path}/f.png".split())
    output = capsys.readouterr().out
    model, sandwich = map(float, re.findall(r"^area +\S+ +(\S+)$", output, re.MULTILINE))
    assert model < 0.8 < 0.88 < sandwich
    assert "sharding is not the cause" in output
    assert "The largest K at which plain averaging held: 2." in output
    assert (tmp_path / "f.png").exists()


def test_finer_theory(capsys):
    flags = "--rows 1000 --pairs 40 --capacity-rows 500 --terms 5 --fits 60"
    finer_theory.main(flags.split())
    shift, gap, bound = map(float, re.findall(r": ([\d.]+)", capsys.readouterr().out))
    assert shift == pytest.approx(1, abs=0.07)
    assert 0.25 * bound < gap < 0.6 * bound
