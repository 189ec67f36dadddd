"""A fork waits for a load in another thread, whatever locks that load takes next."""

import pytest

from tests.engine.samples import run_python

SCRIPT = """
import faulthandler, os, threading
from engine.storage import container
from tests.engine.samples import dense

container._THREADED_BYTES = 0  # The weights are then checked by a pool of threads.
data, loading, forking = dense(512).SerializeToString(), threading.Event(), threading.Event()
x = np.ones((1, 512), np.float32)
engine.load(data)(x=x)
executable = engine.compile(data)

def load():
    with executable.compiler.reading():
        loading.set()
        forking.wait()
        threading.Event().wait(0.2)  # The fork's hooks go as far as they can.
        import logging
        logging.getLogger("a library that the compiler uses")
        engine.load(data)(x=x)

os.register_at_fork(before=forking.set)
faulthandler.dump_traceback_later(60, exit=True)
thread = threading.Thread(target=load)
thread.start()
loading.wait()
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
if (child := os.fork()) == 0:
    os._exit(int(engine.load(data)(x=x)["y"].shape != x.shape))
thread.join()
print(os.waitpid(child, 0)[1])
"""


@pytest.mark.needs("fork")
def test_a_fork_during_a_load_finishes_in_parent_and_child():
    assert run_python(SCRIPT) == "0"
