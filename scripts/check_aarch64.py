"""Runs the portable checks on generated AArch64 code under qemu-user, and compares with the host.

    python -m scripts.check_aarch64

For Debian 12 on x86-64, with qemu-user installed. Debian's arm64 Python and the aarch64 wheels are
unpacked into build/aarch64, and nothing is installed.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path("build/aarch64").resolve()
DEBIAN = "libc6 libgcc-s1 libstdc++6 zlib1g libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5 libcrypt1"
DEBIAN += " python3.11-minimal libpython3.11-minimal libpython3.11-stdlib"
CHECKS = ["-c", "import tests.engine.portable_checks as checks; checks.main()"]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def unpack_python():
    (lists := ROOT / "lists" / "partial").mkdir(parents=True, exist_ok=True)
    settings = (
        "APT::Architecture=arm64",
        "APT::Architectures=arm64",
        f"Dir::State::Lists={lists.parent}",
        f"Dir::Cache={ROOT}",
    )
    apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
    run(*apt, "update")
    run(*apt, "download", *DEBIAN.split(), cwd=ROOT)
    for package in ROOT.glob("*.deb"):
        run("dpkg", "--extract", package, ROOT)
    platforms = [
        f"--platform=manylinux{tag}_aarch64" for tag in ("2014", "_2_27", "_2_28", "_2_34")
    ]
    wheels = [
        "--python-version=3.11",
        "--only-binary=:all:",
        *platforms,
        "numpy",
        "llvmlite",
        "ml_dtypes",
    ]
    run(sys.executable, "-m", "pip", "install", "--quiet", f"--target={ROOT / 'site'}", *wheels)


if not (ROOT / "site").exists():
    unpack_python()
paths = {
    "PYTHONPATH": f"src:.:{ROOT / 'site'}",
    "PYTHONHOME": str(ROOT / "usr"),
    "OPENBLAS_CORETYPE": "ARMV8",
}
qemu = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", ROOT, ROOT / "usr/bin/python3.11"]
arm, here = (
    run(*qemu, *CHECKS, env=os.environ | paths).split(),
    run(sys.executable, *CHECKS).split(),
)
print(*arm, "and", *here)
sys.exit(arm != ["NEON", here[1]])
