from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="graphadv",
    version="0.4.0",
    description="Fused kernels and a thin trainer for adversarial training of GNNs",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires="==3.14.*",  # PyG 2.8 cannot build a layer on 3.15
    packages=find_packages(include=["graphadv", "graphadv.*"]) + find_packages("kernels"),
    package_dir={"graphadv": "graphadv", "graphadv_kernels": "kernels/graphadv_kernels"},
    package_data={"graphadv": ["py.typed"], "graphadv_kernels": ["py.typed"]},
    install_requires=[
        "torch>=2.11,<2.16",  # PyG 2.8 cannot be imported without TorchScript
        "triton>=3.6; sys_platform == 'linux' and platform_machine in 'x86_64 aarch64'",
        "numba>=0.63",
        "numpy>=2.3.2",
        "torch-geometric>=2.8",
        "tqdm>=4.60",
        "psutil>=5.9.4",
        "scipy>=1.16.1",
        "polars>=1.28.1",
        "ftfy>=6.1.1",
        "python-dateutil>=2.8.2",
        "matplotlib>=3.10.5",
    ],
    extras_require={
        "ogb": ["ogb>=1.3.6"],
        "asv": ["asv>=0.6"],
        "test": ["mypy", "onnxruntime", "onnxscript", "pytest", "pytest-xdist", "ruff", "types-psutil", "types-tqdm"],
    },
    entry_points={"console_scripts": ["graphadv = graphadv.cli:main"]},
)
