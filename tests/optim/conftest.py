import pytest


@pytest.fixture(params=[False, True], ids=["eager", "traced"])
def traced(request):
    return request.param
