"""Fails or interleaves the file operations of this process, one at a time."""

import contextlib
import errno
import os

import pytest

OPERATIONS = ("open", "write", "fsync", "link", "rename", "unlink", "mkdir", "rmdir", "listdir")


class Killed(BaseException):
    pass


@contextlib.contextmanager
def before_each_operation(hook, hard_links=True):
    def wrap(name, real):
        def operation(*args, **kwargs):
            hook(name, real, args)
            if name == "link" and not hard_links:
                raise OSError(errno.EPERM, "no hard links")
            return real(*args, **kwargs)

        return operation

    with pytest.MonkeyPatch.context() as patch:
        for name in OPERATIONS:
            patch.setattr(os, name, wrap(name, getattr(os, name)))
        # What is checked here is the order of operations, which does not need the disk's time.
        patch.setattr(os, "fsync", wrap("fsync", lambda descriptor: None))
        yield


class Fault:
    """Fails the operation with this number. After a kill, none runs any more, not even to tidy up."""

    def __init__(self, at, kill):
        self.left, self.kill = at, kill

    def __call__(self, name, real, args):
        self.left -= 1
        if self.left == -1 and name == "write":
            real(args[0], args[1][: len(args[1]) // 2])
        if self.kill and self.left < 0:
            raise Killed
        if self.left == -1:
            raise OSError(errno.EIO, "injected")

    @property
    def struck(self):
        return self.left < 0
