"""Packs the two executables, with the manual and the licences, and lists the packages' checksums."""

import argparse
import hashlib
from pathlib import Path

from . import archives, notices
from .notices import ROOT

LINUX, WINDOWS = "x86_64-unknown-linux-gnu", "x86_64-pc-windows-gnu"


def manual() -> dict[str, bytes]:
    """The program's messages refer to these pages."""
    pages = notices.output("git", "ls-files", "README.md", "bench/README.md", "docs").splitlines()
    return {page: (ROOT / page).read_bytes() for page in pages}


def build(linux: Path, windows: Path) -> dict[str, bytes]:
    crate = next(crate for crate in notices.crates(LINUX) if crate["name"] == "cuesta")
    version, licences = crate["version"], notices.files(LINUX)

    def in_folder(system: str, files: archives.Files) -> archives.Files:
        return {f"cuesta-{version}-{system}-x86_64/{name}": data for name, data in {**files, **manual()}.items()}

    for_linux = in_folder("linux", {"cuesta": linux.read_bytes(), **licences})
    for_windows = in_folder("windows", {"cuesta.exe": windows.read_bytes(), **notices.files(WINDOWS)})
    platform = archives.platform_tag(notices.output("objdump", "-p", str(linux)))
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    headers = f"Summary: {crate['description']}\nDescription-Content-Type: text/markdown\n\n{readme}"
    wheel_name, wheel = archives.wheel(version, platform, linux.read_bytes(), licences, headers)
    return {
        f"cuesta-{version}-linux-x86_64.tar.gz": archives.tar(for_linux),
        f"cuesta-{version}-windows-x86_64.zip": archives.zipped(for_windows),
        wheel_name: wheel,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("linux", type=Path)
    parser.add_argument("windows", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    packages = build(arguments.linux, arguments.windows)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    sums = ""
    for name, contents in packages.items():
        (arguments.folder / name).write_bytes(contents)
        sums += f"{hashlib.sha256(contents).hexdigest()}  {name}\n"
        print(f"{len(contents) / 1e6:6.1f} MB  {arguments.folder / name}")
    (arguments.folder / "SHA256SUMS").write_text(sums)


if __name__ == "__main__":
    main()
