import asyncio

import pytest

from pixrelay.errors import BadInputError
from pixrelay.serving.split import WINDOW, in_parts


def test_parts_that_never_wait_still_let_other_work_run():
    async def scenario():
        done = []

        async def run(start, stop):
            done.append(start)
            return start

        request = asyncio.create_task(in_parts(1000, 1, run))
        while not done:  # noqa: ASYNC110
            await asyncio.sleep(0)
        return len(done), await request

    done_meanwhile, results = asyncio.run(scenario())
    assert done_meanwhile <= 2 * WINDOW
    assert results == list(range(1000))


def test_no_part_outlasts_one_that_fails():
    running = set()

    async def run(start, _):
        running.add(start)
        try:
            await asyncio.sleep(0 if start == 1 else 60)
            raise BadInputError("the second")
        finally:
            running.remove(start)

    async def scenario():
        with pytest.raises(BadInputError, match="the second"):
            await in_parts(2, 1, run)
        assert not running

    asyncio.run(scenario())
