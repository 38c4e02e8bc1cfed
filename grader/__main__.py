"""`python -m grader` is `tirx-lab`, for where that is not on PATH."""

from grader.cli import main

if __name__ == "__main__":
    main(prog_name="tirx-lab")
