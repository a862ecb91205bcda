"""Lint, build and test the Swift package of runners/ios, as far as that goes without Apple's SDK.

python scripts/app_ios.py

It uses the `swift` on PATH. Without one it unpacks Debian 13's into build/ios, which needs root on Debian 12 or later.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "ios"
TOOLCHAIN = BUILD / "toolchain"
WORK = BUILD / "work"  # all that Swift reads or writes
PACKAGE, VECTORS = WORK / "Etkit", WORK / "vectors"

_PRODUCTS = f"--scratch-path={WORK / 'products'}"
_SUITE = "trixie"
_PACKAGES = ["swiftlang", "libc6-dev", "libstdc++-14-dev"]
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_UNUSED = ["*lldb*", "clangd", "docc", "sourcekit-lsp", "libsourcekit*", "swift_static", "embedded", "./usr/share"]

# The mounts belong to a namespace of their own, and so end with the command.
_INSIDE = """
root=$1 work=$2; shift 2
mount --rbind /proc "$root/proc"; mount --rbind /dev "$root/dev"; mount --bind "$work" "$root$work"
HOME=/tmp TMPDIR=/tmp PATH=/usr/libexec/swift/bin:/usr/bin exec unshare --root="$root" --wd="$(pwd -P)" "$@"
"""


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _mirror() -> str:
    """The one that this system has its own packages from."""
    release = platform.freedesktop_os_release().get("VERSION_CODENAME")
    targets = _output("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)")
    for suite, _, address in (line.partition(" ") for line in targets.splitlines()):
        if suite == release:
            return address
    sys.exit("apt names no mirror of Debian.\nInstall Swift 6, and put `swift` on PATH.")


def _download(folder: Path) -> list[Path]:
    """The packages and all that they need. apt gets a state of its own, so the system's stays as it is."""
    (folder / "sources.list").write_text(f"deb [signed-by={_KEYRING} target=Packages] {_mirror()} {_SUITE} main\n")
    (folder / "status").touch()
    for name in ("lists", "archives"):
        (folder / name / "partial").mkdir(parents=True)
    settings = {
        "Dir::Etc::SourceList": folder / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": folder / "lists",
        "Dir::State::status": folder / "status",
        "Dir::Cache": folder,
        "Dir::Cache::Archives": folder / "archives",
        "Acquire::Retries": 3,
    }
    folder.chmod(0o755)  # apt downloads as another user
    apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in settings.items())]
    _output(*apt, "update", "--error-on=any")
    _output(*apt, "install", "--download-only", "--no-install-recommends", *_PACKAGES)
    return sorted((folder / "archives").glob("*.deb"))


def _unpack(package: Path) -> None:
    with subprocess.Popen(["dpkg-deb", "--fsys-tarfile", package], stdout=subprocess.PIPE) as archive:
        options = ["--keep-directory-symlink", *(f"--exclude={name}" for name in _UNUSED)]
        subprocess.run(["tar", "-x", "-C", TOOLCHAIN, *options], stdin=archive.stdout, check=True)
    if archive.returncode:
        raise subprocess.CalledProcessError(archive.returncode, archive.args)


def _install() -> None:
    """A compiler needs no configured system, so unpacking does the job of debootstrap in less time."""
    if not (shutil.which("apt-get") and os.geteuid() == 0):
        sys.exit("There is no `swift` on PATH.\nInstall Swift 6, or run this as root on Debian.")
    if (TOOLCHAIN / "complete").exists():
        return
    print(f"Unpacking Swift into {TOOLCHAIN}, once.", flush=True)
    shutil.rmtree(TOOLCHAIN, ignore_errors=True)
    for name in ("proc", "dev", "tmp"):
        (TOOLCHAIN / name).mkdir(parents=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (TOOLCHAIN / "usr" / name).mkdir(parents=True)
        (TOOLCHAIN / name).symlink_to(f"usr/{name}")
    with tempfile.TemporaryDirectory() as scratch:
        for package in _download(Path(scratch)):
            _unpack(package)
    (TOOLCHAIN / "complete").touch()


def _swift() -> Callable[..., None]:
    """A function that runs `swift` with its arguments, in PACKAGE."""
    start: list[str | Path] = ["swift"]
    if not shutil.which("swift"):
        _install()
        (TOOLCHAIN / WORK.relative_to("/")).mkdir(parents=True, exist_ok=True)
        start = ["unshare", "--mount", "sh", "-ec", _INSIDE, "sh", TOOLCHAIN, WORK, "swift"]

    def run(*arguments: str | Path) -> None:
        environment = os.environ | {"ETKIT_VECTORS": str(VECTORS)}
        if subprocess.run([*start, *arguments], cwd=PACKAGE, env=environment).returncode:
            sys.exit(f"`swift {arguments[0]}` failed. Its paths are those of a copy of runners/ios.")

    return run


def _write_vectors() -> None:
    """Those of every language, and a bundle for each task that they leave out."""
    import app_vectors  # these take seconds, in which Swift can already be unpacked
    import standin_tasks
    from sentence_transformers.sentence_transformer.modules import Pooling

    import etkit

    shutil.rmtree(VECTORS, ignore_errors=True)
    app_vectors.write(VECTORS)
    with tempfile.TemporaryDirectory() as scratch:
        whisper = standin_tasks.recognizer(Path(scratch, "whisper"))
        embedder = standin_tasks.embedder(
            Path(scratch, "embedder"),
            "bert",
            [Pooling(64)],
            prompts={"query": "Find: ", "document": "Text: "},
            default_prompt_name="document",
        )
        for source in (whisper, embedder):
            etkit.export(model=source, output=VECTORS / source.name, quantize="none", check=False)


def _build() -> Callable[..., None]:
    """From a copy, since the wheel ships runners/ whole and Swift writes beside a package's files."""
    shutil.rmtree(PACKAGE, ignore_errors=True)
    shutil.copytree(ROOT / "runners" / "ios", PACKAGE)
    swift = _swift()
    swift("format", "lint", "--strict", "--recursive", ".")
    swift("build", "--build-tests", _PRODUCTS)
    return swift


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    with ThreadPoolExecutor() as pool:
        building = pool.submit(_build)
        _write_vectors()
        swift = building.result()
    swift("test", "--skip-build", _PRODUCTS)


if __name__ == "__main__":
    main()
