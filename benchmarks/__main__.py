"""Runs the training, evaluation and end-to-end benchmarks, which need no dataset."""

import typer

from benchmarks import jobs, training, untrained


def main(repeats: int = 3, timeout: float = 60) -> None:
    """Time each training step REPEATS times, and stop AutoAttack after TIMEOUT seconds."""
    training.main(repeats=repeats)
    untrained.main(timeout=timeout)
    jobs.main()


if __name__ == "__main__":
    typer.run(main)
