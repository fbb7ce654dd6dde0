def forget_pass(bundle: object, runner: object) -> None:
    """`note_gpu_results` replaces this."""
