def pytest_configure(config):
    config.addinivalue_line("markers", "slow: too slow for CI, which selects with -m 'not slow'")
