"""Packs the executables, with the manual and the licences, and lists the packages' checksums."""

import argparse
import hashlib
from pathlib import Path
from typing import Any

from . import archives, notices
from .notices import ROOT

LINUX, WINDOWS = "x86_64-unknown-linux-gnu", "x86_64-pc-windows-gnu"


def manual() -> dict[str, bytes]:
    """The program's messages refer to these pages."""
    pages = notices.output("git", "ls-files", "README.md", "bench/README.md", "docs").splitlines()
    return {page: (ROOT / page).read_bytes() for page in pages}


def about() -> dict[str, Any]:
    return next(crate for crate in notices.crates(LINUX) if crate["name"] == "cuesta")


def in_folder(name: str, files: archives.Files) -> archives.Files:
    return {f"{name}/{path}": data for path, data in {**files, **manual()}.items()}


def for_linux(path: Path) -> dict[str, bytes]:
    crate, executable, licences = about(), path.read_bytes(), notices.files(LINUX)
    name = f"cuesta-{crate['version']}-linux-x86_64"
    platform = archives.platform_tag(notices.output("objdump", "-p", str(path)))
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    headers = f"Summary: {crate['description']}\nDescription-Content-Type: text/markdown\n\n{readme}"
    wheel_name, wheel = archives.wheel(crate["version"], platform, executable, licences, headers)
    return {f"{name}.tar.gz": archives.tar(in_folder(name, {"cuesta": executable, **licences})), wheel_name: wheel}


def for_windows(path: Path) -> dict[str, bytes]:
    name = f"cuesta-{about()['version']}-windows-x86_64"
    return {f"{name}.zip": archives.zipped(in_folder(name, {"cuesta.exe": path.read_bytes(), **notices.files(WINDOWS)}))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--linux", type=Path, help="the executable for Linux")
    parser.add_argument("--windows", type=Path, help="the executable for Windows")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    packages = for_linux(arguments.linux) if arguments.linux else {}
    packages |= for_windows(arguments.windows) if arguments.windows else {}
    arguments.folder.mkdir(parents=True, exist_ok=True)
    sums = ""
    for name, contents in packages.items():
        (arguments.folder / name).write_bytes(contents)
        sums += f"{hashlib.sha256(contents).hexdigest()}  {name}\n"
        print(f"{len(contents) / 1e6:6.1f} MB  {arguments.folder / name}")
    (arguments.folder / "SHA256SUMS").write_text(sums)


if __name__ == "__main__":
    main()
