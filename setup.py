"""The compiled loops. All else is in pyproject.toml."""

from setuptools import Extension, setup

loops = Extension(
    "parerm._kernels._loops",
    sources=["parerm/_kernels/loops.c"],
    depends=[
        f"parerm/_kernels/{name}.h"
        for name in ("loops", "in_place", "grams", "factors", "expansion")
    ],
    extra_compile_args=["-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    # Without a compiler the install goes on, and fits use NumPy.
    optional=True,
)
levels = Extension(
    "parerm._kernels._levels",
    sources=["parerm/_kernels/levels.c"],
    extra_compile_args=["-O3", "-g0", "-Wno-psabi"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[loops, levels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
