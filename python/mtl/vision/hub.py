"""A workaround for timeouts that the Hugging Face Hub client cannot handle."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from huggingface_hub import constants

_MAX_TIMEOUT_SECONDS = 86_400
_TIMEOUT_NAMES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
_TIMEOUT_LOCK = threading.RLock()


@contextmanager
def limit_hub_timeouts() -> Iterator[None]:
    """Limit the timeouts of the Hub client to one day inside the block, and then restore them.

    The client's transport, httpcore2, passes the connect timeout to `selectors`, which raises
    OverflowError above 2³¹ - 1 milliseconds (24.8 days). The client copies the environment
    variables in `_TIMEOUT_NAMES` to `constants` on import, and they take precedence over its
    timeout arguments, so `constants` is the only place where they can be overridden.
    """
    # The lock stops one thread from restoring the values while another thread downloads.
    with _TIMEOUT_LOCK, ExitStack() as cleanup:
        for name in _TIMEOUT_NAMES:
            timeout = getattr(constants, name, 0)
            if timeout > _MAX_TIMEOUT_SECONDS:
                setattr(constants, name, _MAX_TIMEOUT_SECONDS)
                cleanup.callback(setattr, constants, name, timeout)
        yield
