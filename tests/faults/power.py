"""A loss of power, as what is left of a folder when only its synced parts are sure to last.

synced_files.cc records those. Of the rest, chance decides for each file and each folder.
"""

import contextlib
import shutil

_LUCK = 0.3  # That something reached the disk without being synced.


def _key(path):
    status = path.lstat()
    return f"{status.st_dev}-{status.st_ino}"


def _entries(folder):
    return [(_key(path), "d" if path.is_dir() else "f", path.name) for path in folder.iterdir()]


def contents(folder):
    """By name: a file's bytes, or a folder's contents."""
    return {p.name: contents(p) if p.is_dir() else p.read_bytes() for p in folder.iterdir()}


def empty(folder):
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)  # Someone may be writing there.
        else:
            path.unlink(missing_ok=True)


class Synced:
    def __init__(self, path):
        self.path = path
        path.mkdir()

    def survivors(self, folder, dice):
        """As `contents`. Nobody may be writing."""
        live = {_key(path): path for path in (folder, *folder.rglob("*"))}

        def left(key, kind):
            lucky = key in live and dice.random() < _LUCK
            if kind == "f":
                return live[key].read_bytes() if lucky else self._bytes(key)
            entries = _entries(live[key]) if lucky else self._listed(key)
            return {name: left(inner, its_kind) for inner, its_kind, name in entries}

        return left(_key(folder), "d")

    def put(self, folder, tree):
        """Replaces the folder's contents, and syncs them."""
        empty(folder)
        for name, content in tree.items():
            path = folder / name
            if isinstance(content, dict):
                path.mkdir(mode=0o700)
                self.put(path, content)
            else:
                path.touch(mode=0o600)
                path.write_bytes(content)
                (self.path / _key(path)).write_bytes(content)
        lines = (" ".join(entry) + "\n" for entry in _entries(folder))
        (self.path / _key(folder)).write_text("".join(lines))

    def forget_what_has_gone(self, folders):
        recorded = {path.name for path in self.path.glob("[0-9]*")}
        with contextlib.suppress(OSError):  # They are changing, so it is left for the next time.
            paths = [path for folder in folders for path in (folder, *folder.rglob("*"))]
            wanted = {_key(path) for path in paths}
            waiting = [_key(path) for path in paths if path.is_dir()]
            while waiting:
                entries = [one for one in self._listed(waiting.pop()) if one[0] not in wanted]
                wanted.update(key for key, _, _ in entries)
                waiting += [key for key, kind, _ in entries if kind == "d"]
            for key in recorded - wanted:
                (self.path / key).unlink()

    def _bytes(self, key):
        return (self.path / key).read_bytes() if (self.path / key).exists() else b""

    def _listed(self, key):
        return [line.split(" ", 2) for line in self._bytes(key).decode().splitlines()]
