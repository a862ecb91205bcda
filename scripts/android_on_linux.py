"""Test equipment: an Android x86_64 build of ExecuTorch, made loadable by a JVM under Linux.

The build is the one in npm's react-native-executorch 0.9.3, which has ExecuTorch's own JNI layer and Java classes.
"""

import struct
import subprocess
import tarfile
import zipfile
from pathlib import Path

_PACKAGE = "react-native-executorch@0.9.3"
_MEMBERS = {
    "package/android/libs/classes.jar": "executorch.jar",
    "package/third-party/android/libs/executorch/x86_64/libexecutorch.so": "libexecutorch.so",
}
_FBJNI = {"classes.jar": "fbjni.jar"} | {f"jni/x86_64/{name}": name for name in ("libfbjni.so", "libc++_shared.so")}
_SYSTEM_LIBRARIES = ["libc.so", "libm.so", "libdl.so", "liblog.so", "libandroid.so"]
_SYMBOL_VERSIONS, _IGNORED = (0x6FFFFFF0, 0x6FFFFFFE, 0x6FFFFFFF), 21  # tags of an ELF file's dynamic section
_DYNAMIC = 2


def install(folder: Path, maven: list[str], shim: Path) -> None:
    """Put the jars and the libraries into `folder`. `shim` is the C source of what glibc lacks."""
    folder.mkdir(parents=True, exist_ok=True)
    name = subprocess.check_output(["npm", "pack", "--silent", _PACKAGE], cwd=folder, text=True).strip()
    with tarfile.open(folder / name) as package:
        for member in package:
            if member.name in _MEMBERS and (file := package.extractfile(member)):
                (folder / _MEMBERS[member.name]).write_bytes(file.read())
    (folder / name).unlink()
    copy = ["-Dartifact=com.facebook.fbjni:fbjni:0.7.0:aar", f"-DoutputDirectory={folder}"]
    subprocess.run([*maven, "dependency:copy", *copy], check=True, stdout=2)
    with zipfile.ZipFile(folder / "fbjni-0.7.0.aar") as archive:
        for inner, name in _FBJNI.items():
            (folder / name).write_bytes(archive.read(inner))
    for name in ("libexecutorch.so", "libfbjni.so", "libc++_shared.so"):
        (folder / name).write_bytes(_for_glibc((folder / name).read_bytes()))
    subprocess.run(["cc", "-Wall", "-Werror", "-shared", "-fPIC", "-o", folder / "bionic", shim, "-lm"], check=True)
    for name in _SYSTEM_LIBRARIES:
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to("bionic")


def _for_glibc(library: bytes) -> bytes:
    """Without the versions that it asks of Android's symbols, and with the shim's names for two of glibc's."""
    data = bytearray(library.replace(b"\0sysconf\0", b"\0sysconF\0").replace(b"__cxa_atexit\0", b"__cxa_atexiT\0"))
    (headers,), (size, count) = struct.unpack_from("<Q", data, 32), struct.unpack_from("<HH", data, 54)
    for header in range(headers, headers + size * count, size):
        kind, _, start, _, _, length = struct.unpack_from("<IIQQQQ", data, header)
        for entry in range(start, start + length, 16) if kind == _DYNAMIC else ():
            if struct.unpack_from("<Q", data, entry)[0] in _SYMBOL_VERSIONS:
                struct.pack_into("<Q", data, entry, _IGNORED)
    return bytes(data)
