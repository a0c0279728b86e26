"""Where a Hugging Face model's files come from: a folder, the hub's cache, or the hub."""

from contextlib import suppress
from pathlib import Path


class MissingFileError(Exception):
    """Its text is the file's name."""


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, name: str) -> Path | None:
        """None if the model has no such file."""
        return path if (path := self.root / name).is_file() else None

    def fetch(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise MissingFileError(name)


class Cached(Folder):
    """The hub's local cache. It holds only files that were requested, so the hub may have more."""

    def __init__(self, repo: str, revision: str) -> None:
        # The layout is documented. The library's own look-up would import its HTTP client too.
        from huggingface_hub.constants import HF_HUB_CACHE

        cache = Path(HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
        reference = cache / "refs" / revision
        self.commit = reference.read_text().strip() if reference.is_file() else revision
        self.absent = cache / ".no_exist" / self.commit  # marks the files that the hub lacks
        self.unknown: list[str] = []
        super().__init__(cache / "snapshots" / self.commit)

    def find(self, name: str) -> Path | None:
        if not ((path := super().find(name)) or (self.absent / name).exists()):
            self.unknown.append(name)
        return path


class Remote(Folder):
    """The hub itself. Files are downloaded into the local cache."""

    def __init__(self, repo: str, revision: str) -> None:
        self._repo, self._revision = repo, revision
        self._refusal: Exception | None = None

    def find(self, name: str) -> Path | None:
        """Only a 404 shows that there is no such file."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

        cached = Cached(self._repo, self._revision)
        is_pinned = cached.commit == self._revision
        if is_pinned and ((path := cached.find(name)) or not cached.unknown):
            return path
        try:
            # This fails at once where a download would retry for half a minute.
            get_hf_file_metadata(hf_hub_url(self._repo, name, revision=self._revision))
            path = Path(hf_hub_download(self._repo, name, revision=self._revision))
        except Exception as error:  # the HTTP client, and so its errors, change between releases
            if getattr(getattr(error, "response", None), "status_code", None) != 404:
                raise MissingFileError(name) from error
            self._refusal = self._refusal or error
            if is_pinned and cached.root.is_dir():
                _touch(cached.absent / name)
            return None
        # The other files must be of the same commit, even if the branch moves meanwhile.
        self._revision = path.parents[name.count("/")].name
        return path

    def fetch(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise MissingFileError(name) from self._refusal


def _touch(path: Path) -> None:
    with suppress(OSError):  # with a read-only cache, we just ask the hub at every start
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
