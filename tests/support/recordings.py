"""Reads a recording as its documentation describes it, without our code."""

import io
import json
import random

from PIL import Image


def lines_in(folder):
    """Each with its photo's `path` and `content`, oldest first. Every photo must have one line."""
    lines = [
        json.loads(text) | {"path": file.with_name(json.loads(text)["file"])}
        for file in folder.glob("*/*/*.answers.jsonl")
        for text in file.read_bytes().splitlines()
    ]
    photos = [file for file in folder.glob("*/*/*") if file.suffix != ".jsonl"]
    assert sorted(photos) == sorted(line["path"] for line in lines)
    lines = [line | {"content": line["path"].read_bytes()} for line in lines]
    return sorted(lines, key=lambda line: line["time"])


def download(seaweed, prefix, folder):
    for entry in seaweed.bucket.list(prefix).collect():
        file = folder / entry["path"].removeprefix(f"{prefix}/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(seaweed.bucket.get(entry["path"]).bytes())
    return folder


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.glob("*/*/*"))


def heavy_photo(size):
    """A tiny PNG with so many bytes after its end. It costs nothing to decode."""
    Image.new("RGB", (8, 8), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue() + random.randbytes(size)
