"""Making a small rollout come back in several groups of minibatches."""

from spillway.client import prefetch


def limit_groups(monkeypatch, nbytes):
    for limit in ("_DECODED_AT_ONCE", "_DECODED_AT_ONCE_ON_SHARED_CORES"):
        monkeypatch.setattr(prefetch, limit, nbytes)
