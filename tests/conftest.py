import os
import signal
import tempfile

# A background job inherits "ignore", under which the tests of Ctrl-C would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Before Plait is imported: tests must neither read nor fill the user's own cache.
_cache = tempfile.TemporaryDirectory(prefix="plait-tests-")
os.environ["PLAIT_CACHE_DIR"] = os.environ.get("PLAIT_TEST_CACHE_DIR") or _cache.name
