"""The compiled loops. All else is in pyproject.toml."""

import sysconfig

from setuptools import Extension, setup

# Free-threaded Python has no stable ABI, so there the loops are built for one version.
IS_STABLE = not sysconfig.get_config_var("Py_GIL_DISABLED")


def extension(name: str, headers: list[str], flags: list[str]) -> Extension:
    return Extension(
        f"parerm._kernels._{name}",
        sources=[f"parerm/_kernels/{name}.c"],
        depends=[f"parerm/_kernels/{header}.h" for header in headers],
        extra_compile_args=["-O3", "-g0", "-Wno-psabi", *flags],
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if IS_STABLE else [],
        py_limited_api=IS_STABLE,
        # Without a compiler the install goes on, and fits use NumPy.
        optional=True,
    )


loops = extension(
    "loops",
    ["loops", "in_place", "grams", "factors", "expansion", "targets"],
    ["-ffp-contract=fast", "-fno-math-errno"],
)
setup(
    ext_modules=[loops, extension("levels", [], [])],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if IS_STABLE else {},
)
