import os
import platform
from unittest import mock

import dask
import pytest
from distributed import get_client

from parerm._engine.connection import connected


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_workers_that_are_started_here_reuse_their_memory():
    def page_faults():
        import resource

        import numpy as np

        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(100):
            np.ones(250_000)  # 490 pages
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    # Dask leaves its settings in the environment of any process that has started workers.
    clean = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    with mock.patch.dict(os.environ, clean, clear=True), connected(1, None):
        assert get_client().submit(page_faults).result() < 10 * 490


@pytest.mark.parametrize("is_in_config", [False, True])
def test_the_users_own_memory_settings_are_kept(is_in_config):
    def settings():
        return {name: value for name, value in os.environ.items() if name.startswith("MALLOC_")}

    own = {"MALLOC_TRIM_THRESHOLD_": "0"}
    clean = {name: value for name, value in os.environ.items() if name not in settings()}
    with (
        mock.patch.dict(os.environ, clean if is_in_config else clean | own, clear=True),
        dask.config.set({"distributed.nanny.pre-spawn-environ": own} if is_in_config else {}),
    ):
        before = settings()
        with connected(1, None):
            assert get_client().submit(settings).result() == own
        assert settings() == before
