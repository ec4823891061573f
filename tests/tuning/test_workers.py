"""A worker process exits when its parent does."""

import multiprocessing
import os
import threading

from coshkeras.tuning import workers


def test_worker_exits_only_when_the_parent_pipe_closes(monkeypatch):
    exit_codes = []
    monkeypatch.setattr(os, "_exit", exit_codes.append)
    reader, writer = multiprocessing.Pipe(duplex=False)
    thread = threading.Thread(target=workers._exit_with_parent, args=(reader,), daemon=True)
    thread.start()
    thread.join(timeout=0.05)
    assert exit_codes == []
    writer.close()
    thread.join(timeout=30)
    assert exit_codes == [1]
