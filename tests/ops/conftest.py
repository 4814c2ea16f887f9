import pytest
import torch

# Every test that takes `device` runs once for each back end.
BACKENDS = {"numba": "cpu"}


@pytest.fixture(scope="session", params=BACKENDS)
def device(request):
    return torch.device(BACKENDS[request.param])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
