"""A mask whose caller has gone is not finished."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pixrelay.errors import DeadlineError
from pixrelay.imaging.geometry import Placement
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import offload_if
from pixrelay.protocol.request import Reply
from pixrelay.tasks.segmentation import Segmentation


def test_a_large_mask_ends_with_its_caller():
    maps = np.random.default_rng(0).random((1, 5, 16, 16), np.float32)
    info = ModelInfo("m", task="segmentation", scores="softmax")
    reply = Reply(info, {"out": maps}, placements={0: Placement.of_tensor(6000, 6000)})
    has_begun, has_left, outcomes = threading.Event(), threading.Event(), []

    def work():
        has_begun.set()
        has_left.wait(30)
        with pytest.raises(DeadlineError) as caught:
            Segmentation({}).answers(reply)
        outcomes.append(caught.traceback[-2].name)

    async def leave_early():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        caller = asyncio.create_task(offload_if(True, work))
        await asyncio.to_thread(has_begun.wait, 30)
        caller.cancel()
        await asyncio.wait([caller])
        has_left.set()

    asyncio.run(leave_early())
    assert outcomes == ["classes_in_photo"]
