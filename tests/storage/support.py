import errno
import os


def unsupported(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def visible(files):
    return {name: content for name, content in files.items() if not name.startswith(".")}
