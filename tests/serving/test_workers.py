import asyncio
import sys
import threading

import pytest

from pixrelay.serving.workers import Workers


def test_a_cancelled_job_is_skipped_and_an_error_reaches_only_its_caller():
    async def scenario():
        workers, go, ran = Workers(1, "test"), threading.Event(), []
        running = workers.run(go.wait)
        waiting = workers.run(lambda: ran.append("cancelled"))
        failing, last = workers.run(lambda: 1 / 0), workers.run(lambda: "answer")
        exiting = workers.run(sys.exit)
        running.cancel()
        waiting.cancel()
        go.set()
        with pytest.raises(ZeroDivisionError):
            await failing
        with pytest.raises(RuntimeError, match="SystemExit"):
            await exiting
        return await last, ran

    assert asyncio.run(scenario()) == ("answer", [])


def test_a_result_does_not_wait_for_a_slow_job_beside_it():
    async def scenario():
        workers, go = Workers(2, "test"), threading.Event()
        slow, quick = workers.run(go.wait, 2), workers.run(lambda: "answer", 2)
        answer = await quick
        go.set()
        return answer, await slow

    assert asyncio.run(scenario()) == ("answer", True)
