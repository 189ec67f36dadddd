import pytest


class FakeSource:
    """Addresses with no memory behind them. Blocks touch, which tempts a pool to merge them."""

    alignment = 256

    def __init__(self, capacity=1 << 60):
        self.capacity = capacity
        self.blocks = {}
        self.allocations = self.frees = self.peak = 0
        self.failures = 0  # How many of the next requests are refused.
        self._top = 1 << 20

    @property
    def used(self):
        return sum(self.blocks.values())

    def allocate(self, nbytes):
        assert nbytes > 0
        if self.failures or self.used + nbytes > self.capacity:
            self.failures = max(self.failures - 1, 0)
            raise MemoryError
        address = self._top
        self._top += nbytes + -nbytes % self.alignment
        self.blocks[address] = nbytes
        self.allocations += 1
        self.peak = max(self.peak, self.used)
        return address

    def free(self, address, nbytes):
        assert self.blocks.pop(address) == nbytes
        self.frees += 1


@pytest.fixture
def make_source():
    return FakeSource


@pytest.fixture
def source():
    return FakeSource()


@pytest.fixture(params=["naive", "exact", "pooled"])
def name(request):
    return request.param
