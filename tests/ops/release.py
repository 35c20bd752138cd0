"""A release as an operator gets it: a binary, and a source tree with its packaging and manual."""

import re
from dataclasses import dataclass
from pathlib import Path

from rig import ROOT, Rig, expect, run

# The one that scripts/build-previous builds.
PREVIOUS_COMMIT = "48e19f9"


@dataclass(frozen=True)
class Release:
    binary: Path
    tree: Path
    version: str

    def commands(self, page: str, heading: str) -> list[str]:
        """The shell blocks of a page of the manual, from a heading to the next of any depth."""
        found: list[str] = []
        text, current = next((self.tree / "docs").rglob(page)).read_text(), ""
        for block, title in re.findall(r"^```sh\n(.*?)^```|^#+ ([^\n]*)", text, re.M | re.S):
            current = title or current
            if block and current == heading:
                found.append(block)
        expect(found, f"{page} of {self.version} has no commands under {heading!r}")
        return found


def version_of(binary: Path) -> str:
    return run(binary, "--version").split()[1]


def releases(rig: Rig) -> tuple[Release, Release]:
    """The release to install first, and this one. They are the same without `--previous`."""
    this = Release(rig.cairn, ROOT, version_of(rig.cairn))
    if not rig.previous:
        return this, this
    archive, tree = rig.dir / "previous.tar", rig.dir / "previous"
    tree.mkdir()
    run("git", "-C", ROOT, "archive", f"--output={archive}", PREVIOUS_COMMIT)
    run("tar", "-xf", archive, "-C", tree)
    previous = Release(rig.previous, tree, version_of(rig.previous))
    is_its_tree = f'\nversion = "{previous.version}"\n' in (tree / "Cargo.toml").read_text()
    expect(is_its_tree, f"--previous is {previous.version}, which {PREVIOUS_COMMIT} is not")
    return previous, this
