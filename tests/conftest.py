import os
import tempfile

# Before Plait is imported: tests must neither read nor fill the user's own cache.
_cache = tempfile.TemporaryDirectory(prefix="plait-tests-")
os.environ["PLAIT_CACHE_DIR"] = os.environ.get("PLAIT_TEST_CACHE_DIR") or _cache.name
