from tests.joint import CATEGORICAL, GAUSSIAN, KINDS, MIXED, Truth, punch  # noqa: F401  # MOVED
