"""Packs the executables, with the manual and the licences, and lists the packages' checksums."""

import argparse
from pathlib import Path
from typing import Any

from . import archives, notices
from .notices import ROOT

LINUX, WINDOWS = "x86_64-unknown-linux-gnu", "x86_64-pc-windows-gnu"


def manual() -> dict[str, bytes]:
    """The program's messages refer to these pages."""
    pages = notices.output("git", "ls-files", "README.md", "CHANGELOG.md", "bench/README.md", "docs").splitlines()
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
    service = {file: (ROOT / file).read_bytes() for file in ("packaging/cuesta.service", "packaging/Containerfile")}
    archive = archives.tar(in_folder(name, {"cuesta": executable, **licences, **service}))
    return {f"{name}.tar.gz": archive, wheel_name: wheel}


def for_windows(path: Path) -> dict[str, bytes]:
    archives.check_stands_alone(notices.output("x86_64-w64-mingw32-objdump", "-p", str(path)))
    name = f"cuesta-{about()['version']}-windows-x86_64"
    files = {"cuesta.exe": path.read_bytes(), **notices.files(WINDOWS)}
    return {f"{name}.zip": archives.zipped(in_folder(name, files))}


def store(folder: Path, packages: archives.Files) -> None:
    """Replaces the earlier packages of these kinds. The checksums also cover those of the other system."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in packages.items():
        for earlier in folder.glob(f"cuesta-*{Path(name).suffix}"):
            earlier.unlink()
        (folder / name).write_bytes(contents)
        print(f"{len(contents) / 1e6:6.1f} MB  {folder / name}")
    present = {path.name: path.read_bytes() for path in folder.glob("cuesta-*") if path.is_file()}
    (folder / "SHA256SUMS").write_text(archives.checksums(present))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--linux", type=Path, help="the executable for Linux")
    parser.add_argument("--windows", type=Path, help="the executable for Windows")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    packages = for_linux(arguments.linux) if arguments.linux else {}
    packages |= for_windows(arguments.windows) if arguments.windows else {}
    store(arguments.folder, packages)


if __name__ == "__main__":
    main()
