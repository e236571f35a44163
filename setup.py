"""Maps the three source roots onto packages. Nothing is compiled at install time."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["gears_engine*"]),
        *find_packages("kernels"),
        *find_packages("bench"),
        "gears_kernels.csrc",
    ],
    package_dir={
        "gears_engine": "gears_engine",
        "gears_kernels": "kernels/gears_kernels",
        "gears_kernels.csrc": "csrc",
        "gears_bench": "bench/gears_bench",
    },
    package_data={
        "": ["py.typed", "*.html", "*.css", "*.js", "assets/*", "configs/*/*.json"],
        "gears_engine.mini": ["weights/*.json", "weights/*.safetensors", "weights/*/*"],
        "gears_kernels.csrc": ["*.cu", "*.cuh"],
    },
)
