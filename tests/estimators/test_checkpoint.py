"""A stopped fit goes on from its checkpoint, and every fit logs its rounds."""

import logging
import signal
import subprocess
import sys
from contextlib import contextmanager

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import parerm
from parerm import GLM, GLMCV, LogisticRegression
from parerm._solvers import route
from parerm.losses import NegativeBinomial
from tests.support import click_log

LOG = click_log(24_000)
LOG = LOG.assign(count=np.random.default_rng(0).negative_binomial(2, 0.5 - 0.3 * LOG.click))
WIDE, DENSE = "click ~ user + ad + campaign + price", "click ~ advertiser + slot + price"


@contextmanager
def ctrl_c(at_round):
    class Interrupter(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith(f"Round {at_round}:"):
                raise KeyboardInterrupt

    logger, handler = logging.getLogger("parerm"), Interrupter()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


@pytest.mark.parametrize(
    "model",
    [
        GLM("binomial", formula=DENSE, tol=1e-8),
        GLM("binomial", formula=WIDE, alpha=1e-3, cache=False),
        GLM("binomial", formula=WIDE, alpha=1e-4),
        GLM("binomial", formula=WIDE, alpha=3e-4, l1_ratio=1.0),
        GLM("binomial", formula=DENSE, alpha=1e-3, l1_ratio=1.0, tol=1e-6),
        GLM("binomial", formula=WIDE, alpha=1e-4, method="admm"),
        GLM("binomial", formula="click ~ slot", method="admm", admm_rho=0.05, cov_type=None),
        GLM("multinomial", formula="slot ~ user + ad", alpha=1e-4),
        GLM("poisson", formula="count ~ price | campaign + slot", cov_type="HC0", tol=1e-6),
        GLM(NegativeBinomial("estimate"), formula="count ~ price + click", tol=1e-6),
        GLMCV("binomial", formula=WIDE, alphas=[1e-3, 1e-4], cv=2),
        GLMCV("binomial", formula=DENSE, alphas=3, cv=2, l1_ratio=1.0, tol=1e-5),
    ],
    ids=lambda model: " ".join(repr(model).split()),
)
def test_a_fit_goes_on_after_ctrl_c(tmp_path, model):
    path = tmp_path / "fit.checkpoint"
    whole = clone(model).set_params(n_shards=2, checkpoint=path).fit(LOG)
    assert not list(tmp_path.iterdir())
    with ctrl_c(whole.report_.rounds - 1):
        clone(whole).fit(LOG)
    resumed = clone(whole).fit(LOG)
    assert resumed.report_.converged
    assert resumed.report_.rounds < whole.report_.rounds
    assert_allclose(resumed.coef_, whole.coef_, atol=2e-3)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_the_command_goes_on_after_it_was_killed(tmp_path):
    LOG.to_parquet(rows := tmp_path / "log.parquet")
    path, saved = tmp_path / "fit.checkpoint", tmp_path / "model.json"
    flags = ["--family", "binomial", "--formula", WIDE, "--alpha", "1e-4", "--checkpoint", path]
    command = ["fit", rows, *flags, "--output", saved]
    waiting = """if True:
        import logging, runpy, sys
        def wait(record):
            if record.getMessage().startswith("Round 14:"):
                print(flush=True), sys.stdin.read()
        logging.getLogger("parerm").setLevel("INFO")
        logging.getLogger("parerm").addFilter(wait)
        runpy.run_module("parerm", run_name="__main__")
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", waiting, *command], **pipes) as driver:
        driver.stdout.readline()
        driver.kill()
    assert driver.returncode == -signal.SIGKILL
    subprocess.run([sys.executable, "-m", "parerm", *command], check=True, capture_output=True)
    resumed, whole = parerm.load(saved), GLM("binomial", formula=WIDE, alpha=1e-4).fit(LOG)
    assert resumed.report_.route.startswith("checkpoint start")
    assert resumed.n_iter_ < whole.n_iter_
    assert_allclose(resumed.coef_, whole.coef_, atol=1e-3)
    assert resumed.checkpoint is None
    assert not path.exists()


@pytest.fixture
def stopped(tmp_path):
    """A fit that ran out of updates, and so has left its checkpoint."""
    model = LogisticRegression(formula=WIDE, max_iter=5, checkpoint=tmp_path / "fit.checkpoint")
    with pytest.warns(ConvergenceWarning):
        return model.fit(LOG).set_params(max_iter=100)


def test_the_rows_may_come_in_another_order_and_other_shards(stopped):
    stopped.set_params(n_shards=3, random_state=None).fit(LOG[::-1])
    assert stopped.report_.route.startswith("checkpoint start")


def test_other_rows_and_settings_are_refused(stopped):
    before, swapped = stopped.checkpoint.read_bytes(), LOG.click.to_numpy().copy()
    swapped[[swapped.argmin(), swapped.argmax()]] = True, False
    nudged = LOG.price.mask(LOG.index == 7, LOG.price[7] + 0.01)
    for rows in (LOG[1:], LOG.assign(click=swapped), LOG.assign(price=nudged)):
        with pytest.raises(ValueError, match=r"fit\.checkpoint is of a fit with other rows"):
            clone(stopped).fit(rows)
    with pytest.raises(ValueError, match="other rows"):
        clone(stopped).fit(LOG, sample_weight=np.full(len(LOG), 2.0))
    with pytest.raises(ValueError, match="other terms"):
        clone(stopped).fit(LOG.assign(user=LOG.user.str.upper()))
    for change, name in [({"C": 2.0}, "penalty"), ({"fit_intercept": False}, "fit_intercept")]:
        with pytest.raises(ValueError, match=f'other settings \\("{name}"'):
            clone(stopped).set_params(**change).fit(LOG)
    assert stopped.checkpoint.read_bytes() == before


def test_a_damaged_or_foreign_file_is_left_alone(stopped, tmp_path):
    whole = stopped.checkpoint.read_bytes()
    flipped = whole[:-100] + bytes([whole[-100] ^ 1]) + whole[-99:]
    damaged = dict.fromkeys([whole[:-9], whole[:20], flipped], "is damaged")
    for content, fault in (damaged | dict.fromkeys([b"", b"a,b\n"], "is no checkpoint")).items():
        stopped.checkpoint.write_bytes(content)
        with pytest.raises(ValueError, match=rf"fit\.checkpoint {fault}"):
            stopped.fit(LOG)
        assert stopped.checkpoint.read_bytes() == content
    with pytest.raises(ValueError, match="is no checkpoint"):
        stopped.set_params(checkpoint=tmp_path).fit(LOG)
    with pytest.raises(FileNotFoundError, match="its folder does not exist"):
        stopped.set_params(checkpoint=tmp_path / "absent" / "fit").fit(LOG)
    with pytest.raises(TypeError, match="checkpoint must be the path of a file"):
        stopped.set_params(checkpoint=True).fit(LOG)


def test_many_models_cannot_share_a_checkpoint(tmp_path):
    model = GLM(formula="count ~ price", checkpoint=tmp_path / "fit")
    with pytest.raises(ValueError, match="the file holds one fit"):
        parerm.fit_many(model, LOG, by="slot")


def test_each_round_logs_one_line(caplog):
    model = LogisticRegression(formula=WIDE, n_shards=2).fit(LOG)
    assert not caplog.records
    with caplog.at_level(logging.INFO, "parerm"):
        model.fit(LOG)
    rounds = [message.split(":")[0] for message in caplog.messages]
    assert rounds == [f"Round {k + 1}" for k in range(model.report_.rounds)]
    assert "distance" in caplog.messages[-1]


def test_a_wide_fit_on_a_cluster_is_one_span_and_gives_the_same_bits(client, monkeypatch):
    monkeypatch.setattr(route, "_FEWEST_SAVED_TERMS", 0)

    def spans(dask_scheduler):
        known = dask_scheduler.extensions["spans"].spans
        return {key: (span.name, len(span.groups)) for key, span in known.items()}

    before = client.run_on_scheduler(spans)
    model = LogisticRegression(formula=WIDE, n_shards=4).fit(LOG)
    after = client.run_on_scheduler(spans)
    ((name, n_groups),) = (
        span for key, span in after.items() if span != before.get(key) and span[0] != ("default",)
    )
    assert name == ("parerm fit",)
    assert n_groups >= model.report_.rounds
    with dask.config.set(scheduler="threads"):
        assert_array_equal(clone(model).fit(LOG).coef_, model.coef_)
