"""A `--plugin` file and the files that it imports, packed for a machine that may not have them."""

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from advbench.base.digests import digest
from advbench.base.sources import files_behind, text_of
from advbench.base.storage import cache_folder, write_bytes
from advbench.plugins.user_files import neighbours_imported


@dataclass(frozen=True)
class Parcel:
    """`texts` holds the files under the plugin's folder as the driver runs them, by their paths within that folder."""

    path: Path
    texts: dict[str, bytes]

    @classmethod
    def of(cls, module: ModuleType) -> "Parcel":
        path = Path(str(module.__file__)).resolve()
        files = files_behind(module) | neighbours_imported(path.parent)
        near = [each for each in sorted(files) if each.is_relative_to(path.parent)]
        return cls(path, {each.relative_to(path.parent).as_posix(): text_of(each) for each in near})

    def unpacked(self) -> Path:
        """The plugin's own path if the same code lies there, since it may read files beside it. Otherwise a copy's."""
        if self._lies_in(self.path.parent):
            return self.path
        folder = cache_folder() / "plugins" / digest({name: text.hex() for name, text in self.texts.items()})
        if not self._lies_in(folder):
            for name, text in self.texts.items():
                write_bytes(folder / name, text)
        return folder / self.path.name

    def _lies_in(self, folder: Path) -> bool:
        return all(
            (folder / name).is_file() and (folder / name).read_bytes() == text for name, text in self.texts.items()
        )
