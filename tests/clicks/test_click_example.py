import re

import pytest

from examples import click_logs


def test_the_query_is_calibrated_on_the_last_day(capsys):
    click_logs.main(["--rows", "40000"])
    figures = re.findall(r"^  .*: +(\S+)$", capsys.readouterr().out, re.MULTILINE)
    observed, predicted, auc, gap = map(float, figures)
    assert predicted == pytest.approx(observed, rel=0.3)
    assert auc > 0.6
    assert gap < 1e-12
