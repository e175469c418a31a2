"""Tar files, zips and wheels from files in memory. The same files always give the same bytes."""

import base64
import gzip
import hashlib
import io
import re
import tarfile
import zipfile
from collections.abc import Mapping

Files = Mapping[str, bytes]
EXECUTABLES = ("cuesta", "cuesta.exe")
# The start of 1980, which is as early as a zip goes.
TIME = 315532800
# What every manylinux system has, of the libraries that a Rust program may need.
MANYLINUX_LIBRARIES = {"ld-linux-x86-64", "libc", "libdl", "libgcc_s", "libm", "libpthread", "librt"}


def mode(name: str) -> int:
    return 0o755 if name.rpartition("/")[2] in EXECUTABLES else 0o644


def tar(files: Files) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, contents in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode, entry.mtime = len(contents), mode(name), TIME
            archive.addfile(entry, io.BytesIO(contents))
    return gzip.compress(buffer.getvalue(), compresslevel=6, mtime=TIME)


def zipped(files: Files) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, contents in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100000 | mode(name)) << 16
            archive.writestr(entry, contents, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def platform_tag(headers: str) -> str:
    """The oldest systems that run an executable, from what `objdump -p` says that it needs."""
    if extra := set(re.findall(r"NEEDED\s+(\S+?)\.so", headers)) - MANYLINUX_LIBRARIES:
        raise SystemExit(f"error: the executable needs {', '.join(sorted(extra))}, which not every Linux has")
    minors = [int(minor) for minor in re.findall(r"\bGLIBC_2\.(\d+)", headers)]
    # Packed relocations are asked for by a name that has no number.
    return f"manylinux_2_{max(minors + [36] * ('GLIBC_ABI_DT_RELR' in headers))}_x86_64"


def check_stands_alone(headers: str) -> None:
    """Refuses a Windows executable that needs one of MinGW's own libraries, which Wine may find and a user lacks."""
    if extra := re.findall(r"DLL Name: (lib\S+)", headers):
        raise SystemExit(f"error: the executable needs {', '.join(extra)}; link with MinGW's win32 threads")


def checksums(packages: Files) -> str:
    """As `sha256sum` prints them."""
    return "".join(f"{hashlib.sha256(contents).hexdigest()}  {name}\n" for name, contents in sorted(packages.items()))


def wheel(version: str, platform: str, executable: bytes, licences: Files, headers: str) -> tuple[str, bytes]:
    """Its name and bytes. It has no Python: installers put its one script on the path. `headers` ends the metadata."""
    stem, tag = f"cuesta-{version.replace('-', '')}", f"py3-none-{platform}"
    about = f"{stem}.dist-info"
    metadata = ["Metadata-Version: 2.4", "Name: cuesta", f"Version: {stem.partition('-')[2]}"]
    metadata += [f"License-File: {name}" for name in licences]
    files = {
        f"{stem}.data/scripts/cuesta": executable,
        **{f"{about}/licenses/{name}": text for name, text in licences.items()},
        f"{about}/METADATA": "\n".join([*metadata, headers]).encode(),
        f"{about}/WHEEL": f"Wheel-Version: 1.0\nGenerator: cuesta\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
    }

    def line(name: str, contents: bytes) -> str:
        digest = base64.urlsafe_b64encode(hashlib.sha256(contents).digest()).decode().rstrip("=")
        return f"{name},sha256={digest},{len(contents)}\n"

    record = "".join(line(*file) for file in files.items()) + f"{about}/RECORD,,\n"
    return f"{stem}-{tag}.whl", zipped({**files, f"{about}/RECORD": record.encode()})
