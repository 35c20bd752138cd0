"""The procedure of docs/guide/upgrading.md, with the commands that a page gives for each step."""

import json
from abc import ABC, abstractmethod
from typing import Any

from load import Load
from release import Release

from rig import eventually, expect, refusal, run

# The guide and the Helm page have the same headings.
BACK_UP = "1. Back up the masters"
DAEMONS = "2. Upgrade the daemons"
EXPORTS = "3. Upgrade the exports"
CHECK = "4. Check"
FINISH = "5. Finish"
STEP_BACK = "Stepping back"


class Installation(ABC):
    """A cluster that a page of the manual has set up with the release `first`."""

    def __init__(self, first: Release, this: Release) -> None:
        self.first, self.this = first, this

    @abstractmethod
    def follow(self, heading: str) -> None:
        """Runs the commands that this release's page has under a heading."""

    @abstractmethod
    def admin(self, release: Release) -> list[str]:
        """The command line of a release, with an admin's credential."""

    def upgrade_status(self) -> Any:
        return json.loads(run(*self.admin(self.this), "upgrade", "status", "--json"))

    def await_release(self, release: Release, names: set[str]) -> None:
        def all_run_it() -> None:
            nodes = self.upgrade_status()["nodes"]
            those = {it["name"] for it in nodes if it["heard"] and it["release"] == release.version}
            expect(names <= those, f"{names - those} do not run {release.version}: {nodes}")

        eventually(all_run_it)

    def expect_finish_refused(self, *words: str) -> None:
        said = refusal(*self.admin(self.this), "upgrade", "finish")
        expect(all(word in said for word in words), f"the refusal lacks one of {words}: {said}")

    def finish(self, load: Load) -> None:
        def is_ready() -> None:
            obstacles = self.upgrade_status()["obstacles"]
            expect(not obstacles, str(obstacles))

        eventually(is_ready)
        self.follow(CHECK)
        before = self.upgrade_status()
        is_unfinished = before["level"] < before["level_max"]
        expect(is_unfinished == (self.first != self.this), f"before the finish: {before}")
        self.follow(FINISH)
        after = self.upgrade_status()
        expect(after["level"] == before["level_max"], f"after the finish: {after}")
        load.report("finish")

    def expect_old_command_line_refused(self) -> None:
        said = refusal(*self.admin(self.first), "status")
        expect(f"release {self.first.version} supports only" in said, said)
