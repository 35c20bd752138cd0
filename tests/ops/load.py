"""Verified I/O through QEMU's NBD client, for as long as an operator's procedure takes."""

import os
import random
import select
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from rig import DIES_WITH_US, PATIENCE_S, Host, Rig, expect

VOLUME_BYTES = 1 << 30
BLOCKS, BLOCK_BYTES = 128, 16 << 10
PROMPT = b"qemu-io> "
# As docs/guide/upgrading.md has it.
RECONNECTING = "reconnect-delay=600"


class Load:
    """Within `with`, it writes blocks of a volume and reads others, and knows what each holds."""

    def __init__(self, rig: Rig, host: Host, options: str, *flags: str) -> None:
        """`options` are those of QEMU's `nbd` driver, and `flags` are for qemu-io."""
        command = [*DIES_WITH_US, *host.enter, "qemu-io", *flags]
        self.qemu = subprocess.Popen(
            [*command, "--image-opts", f"driver=nbd,{options}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
        )
        rig.callback(self.qemu.wait)
        rig.callback(self.qemu.kill)
        self.patterns = [0] * BLOCKS
        self.requests, self.longest_s = 0, 0.0
        self.stopping, self.pool = threading.Event(), ThreadPoolExecutor(1)
        self.reply()
        for block in range(BLOCKS):
            self.write(block)

    def __enter__(self) -> "Load":
        self.running = self.pool.submit(self.work)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.stopping.set()
        if failure:
            self.qemu.kill()
        else:
            self.running.result()
            self.verify()

    def report(self, step: str) -> None:
        """Says how the I/O has fared since the last report, or raises its failure."""
        # A request that the step has held up belongs to it.
        awaited = self.requests + 2
        while self.requests < awaited and not self.running.done():
            time.sleep(0.02)
        if self.running.done():
            self.running.result()
        print(
            f"{step}: the longest of {self.requests} I/Os took {self.longest_s:.2f} s", flush=True
        )
        self.requests, self.longest_s = 0, 0.0

    def verify(self) -> None:
        for block in range(BLOCKS):
            self.request("read", block)

    def work(self) -> None:
        while not self.stopping.wait(0.02):
            self.write(random.randrange(BLOCKS))
            self.request("read", random.randrange(BLOCKS))

    def write(self, block: int) -> None:
        self.patterns[block] = (self.patterns[block] + random.randrange(1, 256)) % 256
        self.request("write", block)

    def request(self, verb: str, block: int) -> None:
        assert self.qemu.stdin
        offset, began = block * (VOLUME_BYTES // BLOCKS), time.monotonic()
        line = f"{verb} -q -P {self.patterns[block]} {offset} {BLOCK_BYTES}"
        self.qemu.stdin.write(f"{line}\n".encode())
        # With -q it speaks only of errors and of wrong data.
        said = self.reply()
        expect(not said, f"qemu-io: {line}: {said}")
        self.longest_s = max(self.longest_s, time.monotonic() - began)
        self.requests += 1

    def reply(self) -> str:
        assert self.qemu.stdout
        said = b""
        while not said.endswith(PROMPT):
            expect(select.select([self.qemu.stdout], [], [], PATIENCE_S)[0], "an I/O hangs")
            more = os.read(self.qemu.stdout.fileno(), 4096)
            expect(more, f"qemu-io has ended: {said!r}")
            said += more
        return said.removesuffix(PROMPT).decode()
