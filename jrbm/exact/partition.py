def __getattr__(name: str) -> object:  # MOVED
    if name.startswith("__"):
        raise AttributeError(name)
    module = "jrbm.core" if name == "log_partition" else "jrbm.exact.moments"
    return getattr(__import__("importlib").import_module(module), name)
