"""Builds the CPU kernel. Everything else is declared in pyproject.toml."""

from pathlib import Path

import jaxlib
from setuptools import Extension, setup

kernel = Extension(
    "fnopt.optim._native",
    sources=["fnopt/optim/kernel/module.cc"],
    depends=sorted(map(str, Path("fnopt/optim/kernel").glob("*.h"))),
    extra_compile_args=[
        "-std=c++17",
        "-O3",
        "-g0",
        "-fvisibility=hidden",
        # Neither changes a result. Without them, sqrt and ?: keep the loops from vectorizing.
        "-fno-math-errno",
        "-fno-trapping-math",
        # Every instruction set, and a loop's vector body and scalar tail, round alike.
        "-ffp-contract=off",
        # A loop's tail stays a plain loop. Vector and unrolled copies of it double the build time.
        "--param=vect-epilogues-nomask=0",
        "--param=max-completely-peel-times=4",
        f"-isystem{Path(jaxlib.__file__).parent / 'include'}",
    ],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    optional=True,  # Without a compiler, fnopt installs and steps in XLA.
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
