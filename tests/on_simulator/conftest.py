def pytest_collection_modifyitems(items):
    """The longest file starts first. In its alphabetical place, it would keep one worker busy long after the others."""
    items.sort(key=lambda item: item.path.name != "test_simulator.py")
