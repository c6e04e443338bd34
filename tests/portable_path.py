"""The fields of a config that make any GPU run what a consumer card would."""

PORTABLE = {"portable": 1, "max_shared_bytes": 83 << 10}
