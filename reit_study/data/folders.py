"""Image files, in a folder for each class."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from reit_study.data.classes import loosely
from reit_study.data.images import has_more_pages
from reit_study.data.parts import HOW_TO_NAME_SPLITS, Part, Rows, counted, some, split_named, warn
from reit_study.data.tree import File, Folder

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
IMAGE_SUFFIXES |= {".ppm", ".pgm", ".avif", ".heic"}  # one that Pillow cannot read is named
IMAGE_SUFFIXES |= {".jpe", ".jp2", ".pbm", ".pnm", ".tga", ".heif"}
# Any other file among a class's images may be one in a format that is not read.
NO_IMAGE_SUFFIXES = {".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml"}
NO_IMAGE_SUFFIXES |= {".db", ".ini", ".log", ".html", ".py", ".ipynb", ".xmp", ".aae", ".cat"}


@dataclass
class ClassFolders(Part):
    folder: Folder

    def read(self, known: Collection[str]) -> Rows:
        classes = _class_folders(self.folder, known)
        if not classes:
            return Rows([file.path for file in self.files], [None] * len(self.files))
        for name, folder in _unwrapped(self.folder, known).folders.items():
            if name not in classes and not known:
                self._report_empty(folder)
        if nested := [name for name, folder in classes.items() if len(_with_images(folder)) > 1]:
            warn(
                f"The subfolders of {some(nested)} are not classes: each joins the one above it. "
                "If they are meant to be, give that folder as the data."
            )
        unread = [
            file.path
            for folder in classes.values()
            for file in folder.all_files()
            if file.suffix not in IMAGE_SUFFIXES and file.suffix not in NO_IMAGE_SUFFIXES
        ]
        if unread:
            count = counted(len(unread), "file")
            warn(f"Left out {count} with no image extension, such as {unread[0]}.")
        if stacks := [file.path for file in self.files if has_more_pages(file.path)]:
            count = counted(len(stacks), "file")
            warn(f"Left out all but the first page or frame of {count}, such as {stacks[0]}.")
        class_of = {file: name for name, folder in classes.items() for file in _images(folder)}
        return Rows([file.path for file in self.files], [class_of.get(file) for file in self.files])

    def _report_empty(self, folder: Folder) -> None:
        """A folder of notes or code is no class. An empty one is a class without its images."""
        if self.split in ("train", None) and not any(folder.all_files()):
            raise ValueError(f"The class {folder.path} has no images. Add some, or remove it.")
        warn(f"{folder.path} has no images, so it is not a class.")


def has_class_folders(tree: Folder) -> bool:
    return any(_images(folder) for folder in tree.folders.values())


def whole_folder(tree: Folder, name: str, split: str | None) -> ClassFolders:
    return ClassFolders(name, split, _images(tree), tree)


def folder_parts(tree: Folder) -> list[Part]:
    """The top folders are splits if one has a split's name and class folders, or else classes."""
    top = _unwrapped(tree, ())
    way = top.path.relative_to(tree.path)
    folders = _with_images(top)
    splits = {name: split_named(name) for name in folders}
    if any(splits[name] and _class_folders(folder, ()) for name, folder in folders.items()):
        return [
            whole_folder(folder, (way / folder.path.name).as_posix(), splits[name])
            for name, folder in folders.items()
        ]

    if parts := _splits_inside_classes(top, way):
        return parts

    has_train = any(re.fullmatch(r"train(ing)?", name, re.IGNORECASE) for name in folders)
    if folders and (all(splits.values()) or (has_train and len({*splits.values()} - {None}) > 1)):
        raise ValueError(
            f"In {top.path}, {some(folders)} look like splits, but have no folder for each class. "
            f"Labels in a table or in file names are not read. {HOW_TO_NAME_SPLITS}"
        )
    inner = [set(_with_images(_unwrapped(folder, ()))) for folder in folders.values()]
    if inner and len(shared := set.intersection(*inner)) > 1:
        raise ValueError(
            f"In {top.path}, {some(folders)} share the subfolders {some(sorted(shared))}, so they "
            f"look like splits and not classes. {HOW_TO_NAME_SPLITS}"
        )
    return [whole_folder(tree, ".", split_named(*way.parts))]


def _splits_inside_classes(top: Folder, way: Path) -> list[Part]:
    """CLASS/SPLIT/..., turned into SPLIT/CLASS/..."""
    turned: dict[str, Folder] = {}
    for name, folder in _with_images(top).items():
        children = _with_images(folder)
        if not children or not all(map(split_named, children)):
            return []
        for split, child in children.items():
            if _class_folders(child, ()):  # several data sets, and not several classes
                return []
            turned.setdefault(split.lower(), Folder(top.path)).add(name, child)
    if len(turned) < 2:
        return []
    return [
        whole_folder(folder, (way / "*" / name).as_posix(), split_named(name))
        for name, folder in turned.items()
    ]


def _images(folder: Folder) -> list[File]:
    return [file for file in folder.all_files() if file.suffix in IMAGE_SUFFIXES]


def _with_images(parent: Folder) -> dict[str, Folder]:
    return {
        name: folder
        for name, folder in parent.folders.items()
        if any(file.suffix in IMAGE_SUFFIXES for file in folder.all_files())
    }


def _unwrapped(folder: Folder, known: Collection[str]) -> Folder:
    """Step into a single subfolder that is not a class, as unpacking an archive leaves one."""
    classes = set(map(loosely, known))
    while len(children := _with_images(folder)) == 1:
        [(name, child)] = children.items()
        if loosely(name) in classes:
            break
        folder = child
    return folder


def _class_folders(folder: Folder, known: Collection[str]) -> dict[str, Folder]:
    return _with_images(_unwrapped(folder, known))
