"""The fuzzer's bounds, as an assertion. They take MoE's own arguments, x and routes."""

from moefuse.fuzz._bounds import Bounds


class Expected(Bounds):
    def check(self, got):
        mismatch = self.mismatch(got)
        assert mismatch is None, mismatch
