"""How many cores this process may use."""


def usable_cores() -> int:
    """The least of the machine's cores, the process's CPU affinity, and the container's CPU quota."""
    import loky  # type: ignore[import-untyped]  # Imported here, so that loading a bundle does not wait for it.

    return loky.cpu_count()
