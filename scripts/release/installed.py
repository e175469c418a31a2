"""Installs cuesta in each way that the README offers, in a temporary folder, and asks each copy a question."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from .notices import ROOT

QUESTION, ANSWER = "What is the capital of France?", "Paris"
# A download, or a build of every kernel.
DEADLINE_SECONDS = 2 * 3600


def run(folder: Path, *command: str | Path, **variables: str | Path) -> str:
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    return subprocess.check_output(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, text=True, timeout=DEADLINE_SECONDS
    )


def package(target: Path, ending: str) -> Path:
    names = (target / "packages/SHA256SUMS").read_text().split()
    for name in names:
        if name.endswith(ending):
            return target / "packages" / name
    raise SystemExit(f"error: no package ends in {ending}; run scripts/package linux")


def from_archive(target: Path, folder: Path) -> Path:
    run(folder, "tar", "xzf", package(target, ".tar.gz"))
    return next(folder.glob("*/cuesta"))


def with_pipx(target: Path, folder: Path) -> Path:
    places = {"PIPX_HOME": folder / "pipx", "PIPX_BIN_DIR": folder / "bin", "PIPX_MAN_DIR": folder / "man"}
    run(folder, sys.executable, "-m", "pipx", "install", package(target, ".whl"), **places)
    return folder / "bin/cuesta"


def with_uv(target: Path, folder: Path) -> Path:
    places = {"UV_TOOL_DIR": folder / "uv", "UV_TOOL_BIN_DIR": folder / "bin", "UV_CACHE_DIR": folder / "cache"}
    run(folder, sys.executable, "-m", "uv", "tool", "install", "--offline", package(target, ".whl"), **places)
    return folder / "bin/cuesta"


def from_git(target: Path, folder: Path) -> Path:
    # The dependencies and the kernels are compiled already. Our own crates must go, or cargo would take the checkout's
    # builds for those of its copy, whose files' dates it ignores.
    build = folder / "target"
    shutil.copytree(target / "release", build / "release")
    (build / "kernels").symlink_to(target / "kernels")
    run(ROOT, "cargo", "clean", "--release", "--workspace", CARGO_TARGET_DIR=build)
    install = ["cargo", "install", "--locked", "--git", ROOT.as_uri(), "cuesta", "--root", str(folder)]
    # Cargo builds in a copy of its own, which has no .tools.
    nvrtc = os.environ.get("CUESTA_NVRTC") or ROOT / ".tools/nvrtc/nvidia/cuda_nvrtc"
    run(folder, *install, CARGO_TARGET_DIR=build, CUESTA_NVRTC=nvrtc)
    return folder / "bin/cuesta"


WAYS: dict[str, Callable[[Path, Path], Path]] = {
    "archive": from_archive,
    "pipx": with_pipx,
    "uv": with_uv,
    "git": from_git,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, help="cargo's target folder")
    parser.add_argument("ways", nargs="*", help=f"among {', '.join(WAYS)} (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.ways) - set(WAYS):
        parser.error(f"{unknown.pop()} is not among {', '.join(WAYS)}")
    run(arguments.target / "packages", "sha256sum", "--check", "SHA256SUMS")
    # Where the clients' tests keep the starter model too.
    home = os.environ.get("CUESTA_HOME") or arguments.target / "client-models"
    for way in arguments.ways or WAYS:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            cuesta = WAYS[way](arguments.target, folder)
            question = ["run", "starter", "--prompt", QUESTION, "--temperature", "0", "--max-tokens", "16"]
            answer = run(folder, cuesta, *question, CUESTA_HOME=Path(home).resolve()).strip()
            version = run(folder, cuesta, "--version").strip()
            print(f"{way}: {version}: {answer}", flush=True)
            if "GPU targets: none" in version:
                raise SystemExit("error: it has no GPU target")
            if ANSWER not in answer:
                raise SystemExit(f"error: the answer lacks {ANSWER}")


if __name__ == "__main__":
    main()
