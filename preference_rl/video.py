"""Frames to video."""

from collections.abc import Iterable
from typing import Any

import av
import numpy as np

STEPS_A_SECOND = 15  # an Atari shows 60 frames, and a step is four
CODECS = {
    "webm": ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "lag-in-frames": "0", "crf": "12", "b": "0"}),
    "mp4": ("libx264", {"preset": "veryfast", "crf": "18"}),
}


def encode(frames: Iterable[np.ndarray], file: Any, kind: str = "webm") -> None:
    """Write RGB frames to a binary file."""
    with av.open(file, "w", kind) as container:
        stream: Any = container.add_stream(CODECS[kind][0], STEPS_A_SECOND, CODECS[kind][1])
        stream.gop_size, stream.thread_count = 2 * STEPS_A_SECOND, 1  # a key frame every two seconds, for seeking
        for t, frame in enumerate(frames):
            if t == 0:
                stream.height, stream.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
