"""Video through PyAV. A frame's number counts from 0 in the order of showing, whichever frames are taken."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from acclimate.data.raw import Deep, Frames, file_version
from acclimate.support import progress
from acclimate.support.errors import require

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".ogv"),
    *(".mpg", ".mpeg", ".mts", ".m2ts", ".wmv", ".flv", ".mxf"),
)
# By content FFmpeg would also open playlists, which name other files and addresses.
CONTAINERS = "mov,avi,matroska,mpeg,mpegvideo,mpegts,asf,flv,ogg,mxf"
INDEXED = ("mov", "matroska")  # in which a frame can be sought by its time
WIDEST = 4.0  # the largest pixel aspect ratio that is applied
FAR = 250  # frames, beyond which seeking is quicker than decoding on


class Timeline(NamedTuple):
    seconds: np.ndarray  # of each frame, from the first
    stamps: np.ndarray | None  # in the stream's own units, if frames can be found by them


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def frame_numbers(path: Path, every: float | None) -> list[int]:
    """Return all frame numbers, or that of the first frame at or after each multiple of `every` seconds."""
    seconds = _timeline(path, file_version(path)).seconds
    if every is None:
        return list(range(len(seconds)))
    periods = np.floor((seconds + 1e-3) / every)  # Matroska rounds times to milliseconds
    return np.unique(periods, return_index=True)[1].tolist()


@contextmanager
def frames_of(path: Path, check: Callable[[int, int], None]) -> Iterator[Frames]:
    """Yield the frame count and a function from ascending numbers to upright frames. `check` may refuse their size."""
    seconds, stamps = _timeline(path, file_version(path))
    with _opened(path) as (container, stream):
        check(stream.codec_context.width, stream.codec_context.height)
        frames = container.decode(stream)
        reached = -1
        frame = None

        def image(number: int, where: str) -> Deep:
            nonlocal frames, reached, frame
            if stamps is not None and number - reached > FAR:
                container.seek(int(stamps[number]), stream=stream)
                frames = container.decode(stream)
            while reached < number and (frame := next(frames, None)) is not None:
                reached = reached + 1 if stamps is None else int(np.searchsorted(stamps, frame.pts))
            if reached != number:
                raise ValueError("the frame is damaged or missing")
            return _values(frame, float(stream.sample_aspect_ratio or 1), where)

        yield len(seconds), image


def _values(frame: Any, pixel_width: float, where: str) -> Deep:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    frame = frame.reformat(width=max(1, round(frame.width * min(pixel_width, WIDEST))))
    bits = frame.format.components[0].bits
    declared = None
    if bits <= 8:
        values = frame.to_ndarray(format="rgb24")
    elif frame.format.name.startswith("gray"):  # as thermal cameras record
        values = frame.to_ndarray(format=f"gray{bits}le")[..., None]
        declared = (0, 2**bits - 1) if bits < 16 else None
    else:
        values = frame.to_ndarray(format="rgb48le")
        declared = (0, 2**16 - 1)
    upright = values if matrix is None else _displayed(values, np.frombuffer(matrix, np.int32))
    return Deep(upright.transpose(2, 0, 1)[None], where, declared=declared, basis="the video's bit depth")


def _displayed(values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Rotate and flip a frame by FFmpeg's display matrix, which takes (x, y) to (a·x + c·y, b·x + d·y)."""
    a, b, _, c, d = matrix[:5].tolist()
    if abs(b) > abs(a):
        values, a, d = values.swapaxes(0, 1), c, b
    return values[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


@functools.lru_cache(16)
def _timeline(path: Path, version: object) -> Timeline:
    """Return the frames' times, read from the packets without decoding."""
    with _opened(path) as (container, stream):
        stamps = [packet.pts for packet in container.demux(stream) if packet.size and not packet.is_discard]
        if not stamps:
            raise ValueError("it has no frames")
        if None in stamps:
            return Timeline(np.arange(len(stamps)) / float(stream.guessed_rate), None)
        indexed = container.format.name.startswith(INDEXED)
        ordered = np.unique(stamps) if indexed else np.sort(stamps)
        if not indexed and len(ordered) < stream.frames and container.size < _promised_bytes(path):
            progress.note(f"Note: {path} is cut short, and holds {len(ordered):,} of its {stream.frames:,} frames.")
        return Timeline((ordered - ordered[0]) * float(stream.time_base), ordered if indexed else None)


def _promised_bytes(path: Path) -> int:
    """Return the size in an AVI's header, or 0. Only that shows truncation, as its count includes dropped frames."""
    with path.open("rb") as file:
        start = file.read(8)
    return int.from_bytes(start[4:], "little") if start.startswith(b"RIFF") else 0


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    av = require("av", "video", path)
    with av.open(str(path.absolute()), container_options={"format_whitelist": CONTAINERS}) as container:
        if not container.streams.video:
            raise ValueError("it has no video stream")
        yield container, container.streams.best("video")
